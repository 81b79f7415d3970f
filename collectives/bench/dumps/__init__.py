"""Benchmarks of the collectives in an HLO dump."""
