"""Collectives on NCCL."""
