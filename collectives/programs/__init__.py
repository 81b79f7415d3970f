"""A small compiler for the communication part of a model: HLO text or Python in, thunks out."""

from collectives.programs.execution.executable import Executable, compile_program
from collectives.programs.program import Program
from collectives.programs.tracing.trace import trace

__all__ = ["Executable", "Program", "compile_program", "trace"]
