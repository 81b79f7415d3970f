"""Timing expert dispatch and combine."""
