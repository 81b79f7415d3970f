"""Benchmarks of training steps: under each kind of parallelism, and of a language model."""
