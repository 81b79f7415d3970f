"""Benchmarks of a training step under each kind of parallelism."""
