"""Epilogues for tests, and arrays for them."""

import numpy as np

from collectives_runtime.ops.calls import ArrayInfo
from collectives_runtime.ops.epilogues import Varies, run_with_numpy
from collectives_runtime.ops.fused import check_fused
from collectives_runtime.ops.numerics import reduce_in_order


def infos_of(epilogue, indices, rows):
    def shape(varies):
        return (rows,) * (Varies.BY_ROW in varies) + (epilogue.width,) * (
            Varies.BY_COLUMN in varies
        )

    return [ArrayInfo(shape(epilogue.varies[k]), epilogue.values[k].dtype) for k in indices]


def fused_call(epilogue, rows, size, op="sum"):
    sides = (infos_of(epilogue, side, rows) for side in (epilogue.inputs, epilogue.results))
    return check_fused(epilogue, *sides, size, op)


def placed(values, shift):
    """A copy that starts `shift` elements after a 16-byte boundary."""
    memory = np.zeros(values.nbytes + 16 + shift * values.itemsize, np.uint8)
    start = -memory.ctypes.data % 16 + shift * values.itemsize
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def random_arrays(infos, rng, shift=0):
    def draw(shape, dtype):
        values = np.asarray(rng.normal(0, 3, shape))
        return (
            values > 0
            if dtype.kind == "b"
            else values.astype("i8" if dtype.kind in "iu" else dtype)
        )

    return [placed(np.asarray(draw(*info)).astype(info.dtype), shift) for info in infos]


def expected_results(call, inputs_by_rank):
    total = reduce_in_order([inputs[0] for inputs in inputs_by_rank], call.options["op"])
    results = [[np.empty(*info) for info in call.results(0)] for _ in inputs_by_rank]
    for inputs, outputs in zip(inputs_by_rank, results, strict=True):
        run_with_numpy(call.spec.epilogue, [total, *inputs[1:]], outputs)
    return results
