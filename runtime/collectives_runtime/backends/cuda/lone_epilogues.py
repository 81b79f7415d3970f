"""The launch of kernels/epilogue.cu, after an all-reduce that could not fuse. It needs no GPU."""

import ctypes

from collectives_runtime.ops.epilogues import Epilogue
from collectives_runtime.planning.algorithms import MAX_THREADS
from collectives_runtime.planning.rows import RowShape

from . import abi
from .compiler import KernelVariant
from .launches import local_grid


def epilogue_variant(epilogue: Epilogue) -> KernelVariant:
    return KernelVariant.reducing("epilogue", epilogue.dtype, "sum", epilogue=epilogue)


def epilogue_launch(
    epilogue: Epilogue, elements: int, inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> tuple[int, int, abi.EpilogueArrays, ctypes.c_uint64]:
    """Its blocks, its threads, and its arguments. A block takes whole rows."""
    shape, rows = RowShape.of(epilogue), elements // epilogue.width
    team = min(shape.team, MAX_THREADS)
    work = rows * (team if epilogue.reductions else shape.packets)
    return *local_grid(work, team), abi.EpilogueArrays(inputs, outputs), ctypes.c_uint64(rows)
