"""Calls with counts."""

import numpy as np
import pytest

import collectives as cc
from tests.support.reference import exact_values, reduced
from tests.support.trials import Trials, download, uneven_algorithms, upload

pytestmark = pytest.mark.ranks(1, 2, 3, 4, 8)


def some_counts(size):
    return [[(3, 0, 2, 257)[p % 4] for p in range(size)], [0] * size, [1] + [70_001] * (size - 1)]


def pieces_of(whole, counts, axis=0):
    return np.split(whole, np.cumsum(counts)[:-1], axis)


@pytest.mark.parametrize(("axis", "dtype"), [(0, "float32"), (-1, "int8")])
def test_gathers_and_scatters(world, axis, dtype):
    me, root, rng = world.rank, world.size // 2, np.random.default_rng(0)
    with Trials(world) as check:
        for counts in some_counts(world.size):
            shape = (sum(counts), 3)[:: -1 if axis else 1]
            wholes = [exact_values(rng, 3 * sum(counts), dtype).reshape(shape) for _ in counts]
            whole, piece = wholes[root], pieces_of(wholes[root], counts, axis)[me]
            total = pieces_of(reduced(wholes, "sum"), counts, axis)[me]
            for algorithm in uneven_algorithms(world):
                options = {"counts": counts, "axis": axis, "algorithm": algorithm}
                label, x, out = f"{options}", upload(world, piece), upload(world, 0 * piece)
                check.compare(
                    download(world.all_gather(x, **options)), whole, f"all_gather {label}"
                )
                gathered = world.gather(x, root=root, **options)
                if me == root:
                    check.compare(download(gathered), whole, f"gather {label}")
                check.expect((gathered is None) == (me != root), f"gather's result {label}")
                assert world.scatter(gathered, root=root, out=out, **options) is out
                check.compare(download(out), piece, f"scatter {label}")
                got = world.reduce_scatter(upload(world, wholes[me]), **options)
                check.compare(download(got), total, f"reduce_scatter {label}")


@pytest.mark.parametrize("knows", [True, False], ids=["recv_counts", "None"])
def test_all_to_all(world, knows):
    me, rng = world.rank, np.random.default_rng(0)
    with Trials(world) as check:
        for most in (1, 4, 3000):
            counts = rng.integers(0, most, (world.size, world.size))
            counts[0] *= most != 4  # a rank with nothing to send
            xs = [exact_values(rng, 5 * sum(row), "int16").reshape(-1, 5) for row in counts]
            wanted = np.concatenate(
                [pieces_of(x, row)[me] for x, row in zip(xs, counts, strict=True)]
            )
            for algorithm in uneven_algorithms(world):
                options = {
                    "send_counts": counts[me],
                    "recv_counts": counts[:, me] if knows else None,
                }
                x, out = upload(world, xs[me]), upload(world, 0 * wanted)
                got = world.all_to_all(x, algorithm=algorithm, **options)
                world.all_to_all(x, out=out, algorithm=algorithm, async_op=True, **options).wait()
                for result in (got, out):
                    check.compare(download(result), wanted, f"{most} by {algorithm}")


@pytest.mark.ranks(2)
def test_pieces_longer_than_a_workspace(world):
    counts = [2_500_003, 1]
    whole = np.arange(sum(counts), dtype=np.int32)
    with Trials(world) as check:
        for algorithm in uneven_algorithms(world):
            x = upload(world, pieces_of(whole, counts)[world.rank])
            got = world.all_gather(x, counts=counts, algorithm=algorithm)
            check.compare(download(got), whole, algorithm)


@pytest.mark.ranks(2)
def test_the_numeric_contract_holds(world):
    x = upload(world, np.float16([[2048, np.nan, 1], [1, 5, 3]][world.rank]))
    for algorithm in uneven_algorithms(world):
        for op, wanted in (("avg", [1024, np.nan, 2]), ("min", [1, np.nan, 1])):
            got = world.reduce_scatter(x, op=op, counts=[1, 2], algorithm=algorithm)
            np.testing.assert_array_equal(
                download(got), pieces_of(np.array(wanted), [1, 2])[world.rank]
            )


@pytest.mark.ranks(2)
def test_strides_windows_and_tensors(world):
    torch, buffer = pytest.importorskip("torch"), upload(world, np.arange(12) + 100 * world.rank)
    out = cc.dynamic_slice(buffer, (upload(world, np.int64(1)),), (5,))
    world.all_gather(buffer[::2][: 2 + world.rank], counts=torch.tensor([2, 3]), out=out)
    assert download(buffer)[:6].tolist() == [100 * world.rank, 0, 2, 100, 102, 104]
    got = world.all_to_all(torch.from_dlpack(buffer)[1:4], send_counts=iter([1, 2]))
    assert (type(got), got.tolist()) == (torch.Tensor, [[0, 0], [2, 100, 2, 100]][world.rank])


@pytest.mark.ranks(2)
def test_counts_that_change_neither_replan_nor_grow_a_cache(world):
    def sizes_after(steps):
        for step in steps:
            x = upload(world, np.ones(step + world.rank, np.float32))
            assert world.all_gather(x, counts=[step, step + 1]).shape == (2 * step + 1,)
            world.all_to_all(x, send_counts=[step, world.rank])
        return len(world._plans), len(world.counters())

    assert sizes_after([1]) == sizes_after(range(2, 30))
