"""Generated epilogues, on the GPU's own arithmetic."""

import numpy as np
import pytest

from tests.support.epilogues import every_op, expected_results, fused_call, ops_that_differ
from tests.support.gpu import cupy_of
from tests.support.trials import download, upload


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "uint64"])
def test_every_op_gives_what_numpy_does(world, dtype):
    cupy = cupy_of(world)
    epilogue, names, inputs = every_op(np.dtype(dtype))
    call = fused_call(epilogue, len(names), 2, op="max")
    (expected,), _ = expected_results(call, [inputs] * 2)
    out = cupy.ndarray(expected.shape, expected.dtype)
    world._communicator.plan(call)([upload(world, x) for x in inputs], out=[out])
    assert ops_that_differ(names, download(out), expected, np.dtype(dtype)) == []
