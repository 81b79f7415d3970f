"""Fusions on a GPU: Triton source, its compilation, and the thunks that launch it."""
