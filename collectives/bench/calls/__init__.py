"""Benchmarks of single calls: collectives, and messages between ranks."""
