"""Fuses an all-reduce with the arithmetic on its rows, which becomes the runtime's epilogue."""

from collectives.programs.epilogues.fuse import fuse_all_reduces

__all__ = ["fuse_all_reduces"]
