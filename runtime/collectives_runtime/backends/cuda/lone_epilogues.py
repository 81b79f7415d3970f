"""The launch of kernels/epilogue.cu, after an all-reduce that could not fuse. It needs no GPU."""

import ctypes

from collectives_runtime.arguments import ceil_div
from collectives_runtime.ops.epilogues import Epilogue
from collectives_runtime.planning.algorithms import MAX_THREADS
from collectives_runtime.planning.rows import RowShape

from . import abi
from .compiler import KernelVariant

_THREADS = 256
_MOST_BLOCKS = 1 << 16


def epilogue_variant(epilogue: Epilogue) -> KernelVariant:
    return KernelVariant.reducing("epilogue", epilogue.dtype, "sum", epilogue=epilogue)


def epilogue_launch(
    epilogue: Epilogue, elements: int, inputs: tuple[int, ...], outputs: tuple[int, ...]
) -> tuple[int, int, abi.EpilogueArrays, ctypes.c_uint64]:
    """Its blocks, its threads, and its arguments. A block takes whole rows."""
    shape, rows = RowShape.of(epilogue), elements // epilogue.width
    team = min(shape.team, MAX_THREADS)
    threads = max(1, _THREADS // team) * team
    work = rows * (team if epilogue.reductions else shape.packets)
    blocks = min(_MOST_BLOCKS, ceil_div(work, threads))
    return blocks, threads, abi.EpilogueArrays(inputs, outputs), ctypes.c_uint64(rows)
