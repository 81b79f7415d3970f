"""NCCL does in one call every reduction that it can."""

from unittest import mock

import numpy as np
import pytest

from collectives_runtime.backends.messages import Folding
from collectives_runtime.ops.numerics import reduce_in_order
from tests.support.gpu import cupy_of
from tests.support.trials import download, upload

pytestmark = pytest.mark.ranks(2, 3, 4)


@pytest.mark.parametrize("length", [12, 1_200_000])
@pytest.mark.parametrize(
    ("dtype", "op", "first"),
    [
        ("bfloat16", "avg", 2.0**100),
        ("float16", "avg", 60_000),
        ("float32", "max", np.nan),
        ("bfloat16", "min", np.nan),
        ("int16", "min", -30_000),
    ],
)
def test_averages_and_extremes_are_not_folded_by_us(world, dtype, op, first, length):
    cupy_of(world)
    inputs = np.random.default_rng(0).integers(-3, 4, (world.size, length)) * 12
    inputs = inputs.astype(dtype)
    inputs[0 if op != "avg" else slice(None), 0] = first
    x, wanted = upload(world, inputs[world.rank]), reduce_in_order(inputs, op).astype(float)
    with mock.patch.object(Folding, "__call__", side_effect=AssertionError):
        for _ in range(2):
            total = world.all_reduce(x, op=op, algorithm="nccl")
            piece = world.reduce_scatter(x, op=op, algorithm="nccl")
    np.testing.assert_array_equal(download(total).astype(float), wanted)
    np.testing.assert_array_equal(
        download(piece).astype(float), np.split(wanted, world.size)[world.rank]
    )
