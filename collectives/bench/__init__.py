"""Benchmarks: read cases from YAML or HLO, time them beside peers, and keep the results."""
