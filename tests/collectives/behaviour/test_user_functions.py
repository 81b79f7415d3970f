"""cc.call gives a user's function the addressing that collectives have."""

import numpy as np
import pytest

import collectives as cc
from tests.support.trials import WindowPlace, download, upload

pytestmark = pytest.mark.ranks(2)

VALUES = np.arange(48, dtype=np.float32)


@pytest.mark.parametrize("start", [int, np.int32], ids=["host", "device"])
@pytest.mark.parametrize("shape", [(2, 6), (3, 2)], ids=["contiguous", "strided"])
@pytest.mark.parametrize("row", [-5, 1, 2, 99])
def test_windows_of_one_buffer_in_and_out(world, start, shape, row):
    a, b, out = (WindowPlace(parent=(8, 6), starts=(start(r), start(1))) for r in (1, 4, row))
    wanted = VALUES.copy()
    out.view(wanted, shape, 0)[...] = a.view(VALUES, shape, 0) + b.view(VALUES, shape, 0)

    def add(x, y, *, out):
        assert all(array.flags.c_contiguous and array.shape == shape for array in (x, y, out))
        assert not any(world.xp.may_share_memory(array, out) for array in (x, y))
        world.xp.add(x, y, out=out)

    buffer = upload(world, VALUES)
    *inputs, target = (place.operand(world, buffer, shape) for place in (a, b, out))
    assert cc.call(add, *inputs, out=target) is target
    np.testing.assert_array_equal(download(buffer), wanted)


def test_a_function_may_update_its_output(world):
    buffer = upload(world, VALUES.reshape(8, 6))
    column = cc.dynamic_slice(buffer, (0, upload(world, np.int64(2))), (8, 1))
    cc.call(lambda out: world.xp.add(out, out, out=out), out=column)
    np.testing.assert_array_equal(download(buffer), VALUES.reshape(8, 6) * [1, 1, 2, 1, 1, 1])


def test_the_function_may_be_a_collective(world):
    buffer = upload(world, VALUES[:6])
    x = cc.dynamic_slice(buffer, (upload(world, np.int32(world.rank)),), (2,))
    cc.call(world.all_reduce, x, out=buffer[::4])
    assert download(buffer).tolist() == [1, 1, 2, 3, 3, 5]


def test_an_error_in_the_function_reaches_the_caller_unchanged(world):
    def fail(x, *, out):
        raise KeyError("mine")

    buffer = upload(world, VALUES)
    with pytest.raises(KeyError, match="mine"):
        cc.call(fail, buffer[::2], out=buffer[1::2])
    np.testing.assert_array_equal(download(buffer), VALUES)


def test_a_result_that_is_returned_and_not_written_is_refused(world):
    x, out = upload(world, np.ones(4, np.float32)), upload(world, np.zeros(4, np.float32))
    with pytest.raises(cc.ArgumentError, match="returned another array"):
        cc.call(lambda x, out: x.copy(), x, out=out)
    cc.call(lambda x, out: world.xp.add(x, x, out=out)[...], x, out=out)
    assert out.tolist() == [2] * 4
