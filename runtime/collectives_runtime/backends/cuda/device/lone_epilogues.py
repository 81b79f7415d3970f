"""The launch of sources/epilogue.cu, after an all-reduce that could not fuse. It needs no GPU."""

import ctypes

from collectives_runtime.algorithms.catalog import MAX_THREADS
from collectives_runtime.algorithms.rows import RowShape
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.backends.cuda.kernels.launches import local_grid
from collectives_runtime.ops.epilogues import Epilogue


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
