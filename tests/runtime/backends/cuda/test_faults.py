"""Faults on the GPU, where a call has returned before it can fail."""

import threading
import time

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import error_from, wait_for_failure
from tests.support.gpu import cupy_of, second_world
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


@pytest.mark.ranks(2)
def test_the_deadline_report_shows_an_nccl_mismatch(world):
    x = cupy_of(world).asarray(np.ones(4, np.float32))
    with second_world(world) as doomed:
        doomed.broadcast(x, algorithm="nccl")
        hurry(doomed)
        doomed.broadcast(x, root=1 - world.rank, algorithm="nccl")
        error = error_from(doomed.synchronize)
    assert isinstance(error, cc.CollectiveTimeout)
    assert "root=0" in str(error) and "root=1" in str(error)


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
        doomed.broadcast(x, root=1 - world.rank, algorithm="nccl")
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
