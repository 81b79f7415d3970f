"""Benchmarks of an all-reduce with the residual add and RMSNorm that follow it."""
