"""Benchmarks: read cases from YAML or HLO, time them beside contenders, and keep the results."""
