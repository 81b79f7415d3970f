"""Compiling GPU kernels on first use, and keeping the results."""
