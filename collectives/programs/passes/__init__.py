"""Rewrites. Each is a pure function of a computation, and gives the same on every rank."""
