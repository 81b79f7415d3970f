"""Which operands the native dispatcher takes, and that it leaves all others to the slow path."""

import contextlib
import gc
import itertools
import sys
from unittest import mock

import numpy as np
import pytest

import collectives as cc
from collectives.api.for_torch import GroupForTorch
from collectives_runtime.execution.plan import SlowPath
from collectives_runtime.groups.planner import Planner
from collectives_runtime.ops.specs import check_call
from tests.support.emulator import EmulatedGroup, on_device
from tests.support.trials import download, upload


@contextlib.contextmanager
def slow_path():
    """Counts the calls that the dispatcher declines."""
    locate = SlowPath._locate
    with mock.patch.object(SlowPath, "_locate", autospec=True, side_effect=locate) as located:
        yield located


def transports_of(world):
    if world.backend == "simulated":
        pytest.skip("the simulated back end has no native code")
    return ["auto", "pull", "nccl"] if world.backend == "cuda" else ["auto"]


def as_kind(world, kind, values):
    array = upload(world, values)
    return pytest.importorskip("torch").from_dlpack(array) if kind == "tensor" else array


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.parametrize("form", ["new result", "out", "in place", "windows"])
def test_fit_operands_are_dispatched(world, kind, form):
    for algorithm in transports_of(world):
        for call, length in (("all_reduce", 4), ("all_gather", 8), ("reduce_scatter", 2)):
            run = getattr(world, call)
            name = "two-shot" if (call, algorithm) == ("all_reduce", "pull") else algorithm
            values = np.arange(8, dtype=np.float32)
            expected = download(run(upload(world, values[:4]), algorithm=name))
            buffer, other = as_kind(world, kind, values), as_kind(world, kind, 0 * values)
            x, out = buffer[:4], other[:length]
            if form == "new result":
                out = None
            elif form == "in place" and call == "all_reduce":
                out = x
            elif form == "windows":
                x = cc.dynamic_slice(buffer, (np.array(-3),), (4,))
                out = cc.dynamic_slice(other, (0,), (length,))
            with slow_path() as declined:
                result = run(x, out=out, algorithm=name)
            assert not declined.called
            result = other[:length] if form == "windows" else result
            assert type(result) is type(buffer)
            assert result.tolist() == expected.tolist()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_every_window_is_dispatched(world, kind):
    transports_of(world)
    values = np.arange(24, dtype=np.int32).reshape(3, 2, 4)
    buffer = as_kind(world, kind, values)
    for sizes in itertools.product(range(1, 4), range(1, 3), range(1, 5)):
        world.all_reduce(upload(world, np.zeros(sizes, np.int32)))
        view = values[min(1, 3 - sizes[0]) :][: sizes[0], : sizes[1], 4 - sizes[2] :]
        with slow_path() as declined:
            total = world.all_reduce(cc.dynamic_slice(buffer, (1, -5, 99), sizes))
        assert total.tolist() == (2 * view).tolist()
        assert not declined.called


@pytest.mark.ranks(2)
def test_a_call_keeps_no_reference(world):
    transports_of(world)
    x, out = upload(world, np.ones(4, np.float32)), upload(world, np.ones(4, np.float32))
    window, gaps = cc.dynamic_slice(x, (0,), (4,)), x[::2]

    def counts():
        for _ in range(5):
            world.all_reduce(window, out=out), world.all_reduce(x), world.all_reduce(x, out=x)
            world.all_reduce(gaps, out=gaps, async_op=True).wait()
            world.all_to_all(gaps, send_counts=[1, 1], recv_counts=[1, 1], out=gaps)
        world.synchronize()
        gc.collect()
        return [sys.getrefcount(held) for held in (x, out, window, gaps, x.dtype)]

    # Another thread may hold one for a moment, but a leak grows every time.
    assert any([counts() == counts() for _ in range(3)])  # noqa: C419


@pytest.fixture
def lonely():
    """An emulated rank whose kernel gives up at once: its group, plan and launch."""
    group = EmulatedGroup(2, timeout=1e-3)
    plan = group.plan(check_call("all_reduce", (4,), "float32", 2), "one-shot", 0)
    return group, plan, group.launches[0][0]


def test_a_launch_gets_the_stream_and_number(lonely):
    (_, plan, launch), x = lonely, on_device(np.ones(4, np.float32))
    result = plan(x, out=None)
    (arguments,) = launch.arguments
    assert (launch.from_python, launch.config[2], arguments.number) == (0, 5, 1)
    assert (arguments.input, arguments.output) == (x.data.ptr, result.data.ptr)


@pytest.mark.ranks(2)
def test_both_roads_leave_the_same_record(world):
    transports_of(world)
    world.all_reduce(upload(world, np.ones(4, np.float32)))
    before = sum(counter.bytes for counter in world.counters().values())
    x = upload(world, np.ones(8, np.float32))
    for operand in (x[:4], x[::2].view(type("Subclass", (type(x),), {}))):
        world.all_reduce(operand)
    dispatched, staged = (call._replace(started=0, seconds=0) for call in world.recent_calls(2))
    assert dispatched._replace(number=dispatched.number + 1) == staged
    assert staged.source.endswith("world.all_reduce(operand)")
    assert sum(counter.bytes for counter in world.counters().values()) == before + 32


@pytest.mark.parametrize("reason", ["context", "fault", "device", "overlap", "alignment"])
def test_a_launch_that_needs_more_than_a_launch_is_declined(lonely, reason):
    group, plan, launch = lonely
    memory, buffer = group.memories[0], np.ones(16, np.float32)
    memory.context += reason == "context"
    group.statuses[0].fault += reason == "fault"
    outs = {
        "overlap": buffer[1:5],
        "alignment": buffer.view(np.uint8)[33:49].view(np.float32),
    }
    out = on_device(outs.get(reason, buffer[8:12]), device=int(reason == "device"))
    plan(on_device(buffer[:4]), out=out)
    assert launch.from_python == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_lists_and_transfers_are_dispatched(world, kind):
    transports_of(world)
    kinds = [(3, "float32"), (5, "int8"), (300_000, "float32"), (2, "float32")]
    xs, peer = [as_kind(world, kind, np.ones(*array)) for array in kinds], 1 - world.rank
    world.all_reduce(xs)
    world.exchange([(xs[1][:1], peer)], [(xs[1][1:2], peer)])
    with slow_path() as declined:
        totals = world.all_reduce(world.all_reduce(xs, out=xs))
        if world.backend == "cuda":
            assert (
                world.all_gather(xs, algorithm="nccl", async_op=True).wait()[1].tolist() == [2] * 10
            )
        else:
            world.recv(xs[0], peer) if world.rank else world.send(totals[0], peer)
            world.exchange([(totals[1], peer)], [(xs[1], peer)])
            assert [xs[0][0], xs[1][0]] == [2 + 2 * world.rank, 4]
    assert not declined.called
    assert [total[-1:].tolist() for total in totals] == [[4]] * 4


@pytest.mark.ranks(2)
def test_a_repeated_call_is_not_taken_for_one_that_differs(world):
    def total(values, dtype="float32", **options):
        return download(
            world.all_reduce(upload(world, np.array(values, dtype)), **options)
        ).tolist()

    for differing, wanted in [
        (lambda: total([3, 4], op="max"), [3, 4]),
        (lambda: total([3, 4], "int32"), [6, 8]),
        (lambda: total([[3, 4]]), [[6, 8]]),
    ]:
        world.barrier()
        before = world.recent_calls(1)[0].number
        assert [total([1, 2]) for _ in range(3)] == [[2, 4]] * 3
        assert differing() == wanted
        assert world.recent_calls(1)[0].number == before + 4


@contextlib.contextmanager
def natively():
    """Around calls that must neither be planned nor be declined."""
    with (
        slow_path() as declined,
        mock.patch.object(Planner, "plan", autospec=True, side_effect=Planner.plan) as planned,
    ):
        yield
    assert not declined.called
    assert not planned.called


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.parametrize("async_op", [False, True])
def test_new_counts_need_no_new_plan(world, kind, async_op):
    transports_of(world)
    me, rng = world.rank, np.random.default_rng(0)

    def run(counts, *, knows=True, has_out=False):
        starts = np.cumsum(counts, axis=1) - counts
        xs = [np.arange(6 * sum(row)).reshape(-1, 2, 3) + 1000 * p for p, row in enumerate(counts)]
        wanted = np.concatenate([x[starts[p, me] :][: counts[p, me]] for p, x in enumerate(xs)])
        got = world.all_to_all(
            as_kind(world, kind, xs[me]),
            send_counts=counts[me].tolist(),
            recv_counts=counts[:, me] if knows else None,
            out=as_kind(world, kind, 0 * wanted) if has_out else None,
            async_op=async_op,
        )
        got = got.wait() if async_op else got
        assert (tuple(got.shape), got.tolist()) == (wanted.shape, wanted.tolist())

    for _ in range(3):
        run(np.ones((world.size, world.size), int), knows=False)
    for most, has_out in itertools.product((1, 2, 5, 9000), (False, True)):
        counts = rng.integers(0, most, (world.size, world.size))
        with natively():
            run(counts, has_out=has_out)
        if world.backend == "host":
            with natively():
                run(counts, knows=False, has_out=has_out)
        options = f"send_counts={counts[me].tolist()}, recv_counts={counts[:, me].tolist()}"
        shown = world.recent_calls(1)[0].description
        assert shown == f"all_to_all(int64[{counts[me].sum()},2,3], {options})"


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("async_op", [False, True])
def test_gathers_and_scatters_take_new_counts_without_a_new_plan(world, async_op):
    transports_of(world)
    me, root, rng = world.rank, 1, np.random.default_rng(0)
    mapped = world.empty((3 * 90_000, 2), "int64")

    def run(counts):
        def result_of(call, x, **options):
            got = call(x, counts=counts, async_op=async_op, **options)
            got = got.wait() if async_op else got
            return None if got is None else got.tolist()

        whole = np.arange(2 * sum(counts)).reshape(-1, 2)
        piece = np.split(whole, np.cumsum(counts)[:-1])[me]
        x, out, source = upload(world, piece), upload(world, 0 * piece), mapped[: len(whole)]
        source[...] = upload(world, whole)
        assert result_of(world.all_gather, x) == whole.tolist()
        assert result_of(world.gather, x, root=root) == (whole.tolist() if me == root else None)
        source = source if me == root else None
        assert result_of(world.scatter, source, root=root, out=out) == piece.tolist()

    for _ in range(3):
        run([1] * world.size)
    for most in (1, 2, 5, 90_000):
        with natively():
            run(rng.integers(0, most, world.size).tolist())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("sent", "due", "message"),
    [
        ([1, 2], [1, 2], "add up to 3"),
        ([3, -1], [3, -1], "at least 0"),
        ([True, True], [1, 1], "must be an integer"),
        ([1, 1], [2, 2], "sends itself 1 rows"),
        ([1, 1], [1, 1, 0], "3 entries for 2 ranks"),
    ],
)
def test_bad_counts_are_refused_after_good_ones(world, sent, due, message):
    x = upload(world, np.ones(2))
    for _ in range(2):
        world.all_to_all(x, send_counts=[1, 1], recv_counts=[1, 1])
    with pytest.raises(cc.ArgumentError, match=message):
        world.all_to_all(x, send_counts=sent, recv_counts=due)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_strided_and_non_blocking_collectives_are_dispatched_in_order(world, kind):
    transports_of(world)
    grid = as_kind(world, kind, np.arange(12.0).reshape(3, 4))
    for _ in range(2):
        world.all_reduce(grid[:, 3])
    with natively():
        world.all_reduce(grid[:, 0], out=grid[:, 1], async_op=True)
        world.all_reduce(grid[:, 1], out=grid[:, 2], async_op=True)
        total = world.all_reduce(grid[:, 2])
    assert grid.tolist() == [[0, 0, 0, 3], [4, 8, 16, 7], [8, 16, 32, 11]]
    assert total.tolist() == [0, 32, 64]


@pytest.mark.ranks(2)
def test_exchanges_that_alternate_are_told_apart(world):
    peer, got = 1 - world.rank, []
    xs = [upload(world, np.full(length, world.rank + length)) for length in (1, 2)]
    for x, tag in [*itertools.product(xs, (0, 7))] * 3:
        key = "exchange", [(x, peer, tag)], [(0 * x, peer, tag)]
        (out,) = GroupForTorch(world).call(key, None, None, True, None, None).wait()
        assert download(out).tolist() == [peer + x.size] * x.size
        got.append("tag=7" in world.recent_calls(1)[0].description)
    assert got == [False, True] * 6
    with pytest.raises(cc.ArgumentError, match="list of pairs"):
        world.exchange([(xs[0], peer, 0)], [(0 * xs[0], peer, 0)])
