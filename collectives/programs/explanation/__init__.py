"""What a program was compiled into, as data and as text."""

from collectives.programs.explanation.report import explain
from collectives.programs.explanation.text import render

__all__ = ["explain", "render"]
