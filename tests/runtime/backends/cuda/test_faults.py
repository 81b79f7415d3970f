"""Faults on the GPU, where a call has returned before it can fail."""

import threading
import time
from functools import partial

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import error_from, wait_for_failure
from tests.support.gpu import captured, cupy_of, occupy_stream, own_stream, second_world
from tests.support.jobs import run_job

DEADLINE = 1.0


def hurry(group):
    """Shorten the deadline, once NCCL has connected and the kernels are compiled."""
    group.all_reduce(group.xp.ndarray(1, "float32"), algorithm="nccl")
    group.barrier()
    group.timeout = DEADLINE


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["one-shot", "two-shot", "nccl"])
def test_a_stalled_rank_is_named(world, algorithm):
    x = cupy_of(world).asarray(np.ones(1000, np.float32))
    with second_world(world) as doomed:
        doomed.all_reduce(x, algorithm=algorithm)
        hurry(doomed)
        doomed.all_reduce(x, algorithm=algorithm)
        doomed.synchronize()
        began = time.monotonic()
        if world.rank == 1:
            wait_for_failure(doomed)
        else:
            doomed.all_reduce(x, algorithm=algorithm)
        error = error_from(doomed.synchronize)
        assert time.monotonic() - began < DEADLINE + 5
        assert isinstance(error, cc.CollectiveTimeout)
        assert error.missing_ranks == (1,)
        assert "all_reduce(float32[1000]" in str(error).partition("last called")[2]
        assert isinstance(error_from(doomed.all_reduce, x), cc.CollectiveTimeout)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "theirs",
    [(256, "int32"), (0, "float32"), (8 << 20, "float32"), None],
    ids=["equal bytes", "empty", "another protocol", "barrier"],
)
def test_mismatch_in_our_kernels(world, theirs):
    cupy = cupy_of(world)

    def disagree():
        if world.rank == 0:
            doomed.all_reduce(cupy.ndarray(256, "float32"))
        elif theirs:
            doomed.all_reduce(cupy.ndarray(*theirs))
        else:
            doomed.barrier()
        doomed.synchronize()

    with second_world(world) as doomed, pytest.raises(cc.MismatchError) as raised:
        doomed.barrier()
        disagree()
    assert 'doomed.all_reduce(cupy.ndarray(256, "float32"))' in str(raised.value)
    assert (f"{theirs[1]}[{theirs[0]}]" if theirs else "barrier()") in str(raised.value)


@pytest.mark.ranks(2)
def test_check_compares_nccl_calls(world):
    x = cupy_of(world).asarray(np.ones(4, np.int32))
    with second_world(world, check=True) as doomed:
        assert doomed.all_reduce(x, algorithm="nccl").get().tolist() == [2] * 4
        with pytest.raises(cc.MismatchError, match=r"(?s)op='sum'.*op='max'"):
            doomed.all_reduce(x, op=("sum", "max")[world.rank], algorithm="nccl")


ON_NCCL = {
    "op": lambda g, x: g.all_reduce(x, op=("sum", "prod")[g.rank], algorithm="nccl"),
    "converted": lambda g, x: g.all_reduce(x, op=("min", "max")[g.rank], algorithm="nccl"),
    "in steps": lambda g, x: g.all_reduce(x.view("i4"), op=("or", "xor")[g.rank], algorithm="nccl"),
    "root": lambda g, x: g.broadcast(x, root=1 - g.rank, algorithm="nccl"),
    "transport": lambda g, x: g.all_reduce(x, algorithm=("nccl", "auto")[g.rank]),
    "barrier": lambda g, x: g.barrier() if g.rank else g.all_reduce(x, algorithm="nccl"),
    "recv_counts": lambda g, x: g.all_to_all(
        x, send_counts=[2, 2], recv_counts=[2 + g.rank, 2], algorithm="nccl"
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ON_NCCL)
def test_mismatch_in_nccl(world, case):
    x = cupy_of(world).asarray(np.ones(4, np.float32))
    with second_world(world) as doomed:
        doomed.all_to_all(x, send_counts=[2, 2], recv_counts=[2, 2], algorithm="nccl")
        doomed.barrier()
        error = error_from(lambda: (ON_NCCL[case](doomed, x), doomed.close()))
    assert isinstance(error, cc.MismatchError) and "test_faults.py:" in str(error), error


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["one-shot", "nccl"])
@pytest.mark.parametrize("theirs", ["AAe", "BAe", "eAB"])
def test_ranks_that_replay_in_another_order_have_a_mismatch(world, algorithm, theirs):
    cupy = cupy_of(world)
    x, out = cupy.asarray(np.ones((2, 256), np.float32))
    with second_world(world) as doomed, own_stream(cupy) as stream:
        steps = {"e": lambda: doomed.all_reduce(x, out=out, algorithm=algorithm)}
        steps |= {name: partial(captured(stream, steps["e"]).launch, stream) for name in "AB"}

        def run(order):
            for name in order:
                steps[name]()
            doomed.synchronize()

        run("ABe")
        world.barrier()
        error = error_from(run, theirs if world.rank else "ABe")
        steps.clear()
    assert isinstance(error, cc.MismatchError) and "same capture" in str(error), error


@pytest.mark.ranks(2)
@pytest.mark.parametrize("other", ["graph", "eager"])
def test_a_call_beside_a_graph_is_an_error(world, other):
    cupy = cupy_of(world)
    x, out = cupy.asarray(np.ones((2, 256), np.float32))
    with second_world(world) as doomed, own_stream(cupy) as stream:
        call = partial(doomed.all_reduce, x, out=out, algorithm="one-shot")
        long = captured(stream, lambda: (call(), occupy_stream(0.5), call()))
        short = captured(stream, call)

        def overlap():
            for _ in range(4):  # two streams may share a queue of the GPU's, and so take turns
                doomed.synchronize()
                world.barrier()
                long.launch(stream)
                time.sleep(0.2)
                with cupy.cuda.Stream(non_blocking=True) as side:
                    short.launch(side) if other == "graph" else call()
            doomed.synchronize()

        error = error_from(overlap)
    assert "ran beside another call of its group" in str(error), error


@pytest.mark.ranks(2)
def test_nccl_is_aborted_while_the_watchdog_is_stuck_freeing_memory(world, monkeypatch):
    cupy = cupy_of(world)
    x = cupy.asarray(np.ones(4, np.float32))
    with second_world(world) as doomed:
        hurry(doomed)
        monitor = doomed._communicator.health.monitor
        abort = monitor.abort

        def collect_garbage_first():
            if threading.current_thread().name != "collectives-backstop":
                cupy.cuda.runtime.deviceSynchronize()  # as cudaFree does
            abort()

        monkeypatch.setattr(monitor, "abort", collect_garbage_first)
        if world.rank:
            wait_for_failure(doomed)
        else:
            doomed.all_reduce(x, algorithm="nccl")
        cupy.cuda.runtime.deviceSynchronize()
        assert isinstance(error_from(doomed.synchronize), cc.CollectiveTimeout)


@pytest.mark.gpu
def test_an_unobserved_failure_ends_the_job():
    source = """
        import time, collectives as cc
        world = cc.init(backend="cuda")
        world.all_reduce(world.xp.ndarray(4 + world.rank, "float32"))
        time.sleep(3600)
    """
    done = run_job(source, 2, gpus=True)
    assert done.returncode != 0
    assert "MismatchError" in done.stderr and "wrong results" in done.stderr


@pytest.mark.gpu
def test_closing_with_a_live_graph_finishes():
    source = """
        import numpy, collectives as cc
        from tests.support.gpu import captured, own_stream
        with cc.init(backend="cuda") as world, own_stream(world.xp) as stream:
            x = world.xp.asarray(numpy.ones(4, "float32"))
            work = lambda: [world.all_reduce(x, out=x, algorithm=a) for a in ("nccl", "auto")]
            graph = captured(stream, work)
            graph.launch(stream)
        world.close()
        left_open = cc.init(backend="cuda")
        print("sum", left_open.all_reduce(x, algorithm="nccl").get()[0])
    """
    assert run_job(source, 2, gpus=True).check().stdout.count("sum 32.0") == 2


@pytest.mark.ranks(3)
def test_a_peer_that_nccl_has_yet_to_connect_is_waited_for_on_the_host(world):
    x = cupy_of(world).asarray(np.ones(4, np.float32))
    with second_world(world) as doomed:
        hurry(doomed)
        if world.rank == 0:
            error = error_from(doomed.permute, x, [(0, 2)], algorithm="nccl")
        else:
            wait_for_failure(doomed)
            error = error_from(doomed.synchronize)
    # The host waits for the peer and the GPU for everyone. Either may be first to give up.
    assert error.missing_ranks in [(2,), (1, 2)]
