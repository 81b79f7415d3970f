"""The GPU's own clock names a rank whose GPU is late, though its host is not."""

import json
import os

import pytest

from tests.support.inspection import hung_job, inspect, line_of, site_at
from tests.support.jobs import run_job

pytestmark = pytest.mark.gpu

SLOW = """
    import json
    import collectives as cc
    from tests.support.gpu import captured, occupy_stream, own_stream

    world = cc.init(backend="cuda")
    small, large = (world.xp.ones(size, "float32") for size in (256, 1 << 22))

    for x in small, large:  # or the rank that compiles a kernel is late there, too
        world.all_reduce(x, out=x, op="max"), world.all_reduce(x, out=x, op="min")

    def step(late, seconds=0.02):
        occupy_stream(0.001 + seconds * (world.rank == late))

    def calls():
        step(1); world.all_reduce(small, out=small, op="max")  # one-shot
        step(0); world.all_reduce(large, out=large, op="max")  # two-shot
        step(1, 0.12); world.all_reduce(large, out=large, op="max")  # outlasts the stream's wait
        step(1); world.all_reduce(large, out=large, algorithm="nccl", op="max")  # nccl
        # Right before a late rank's work, a message would make the two a pipeline.
        step(0); world.recv(small, 0) if world.rank else world.send(small, 1)  # message
        step(-1); world.all_reduce(small, out=small, op="min")  # balanced

    def replayed():
        step(0); world.all_reduce(small, out=small, op="max")  # replayed one-shot
        step(1); world.broadcast(large, out=large, root=0)  # replayed pull
        step(0); world.all_reduce(small, out=small, algorithm="nccl")  # replayed nccl
        step(-1); world.all_reduce(small, out=small, op="min")  # replayed balanced

    with own_stream(world.xp) as stream:
        for _ in range(10):
            calls()
        graph = captured(stream, replayed)
        for _ in range(9):
            graph.launch(stream)
    del graph
    if world.rank == 1:
        last = [call.seconds for call in world.recent_calls(4)]
        counter = world.counters()["all_reduce", "nccl"]
        print(json.dumps([last, counter.calls, counter.finished, counter.seconds]))
"""
HANG = """
    import pathlib, sys
    import collectives as cc
    from tests.support.gpu import captured, own_stream

    world = cc.init(backend="cuda", timeout=20)
    x = world.xp.ones(256, "float32")

    def step():
        world.all_reduce(x, out=x, algorithm=sys.argv[1])  # hangs

    with own_stream(world.xp) as stream:
        run = captured(stream, step).launch if sys.argv[2] == "graph" else lambda stream: step()
        for count in range(5):
            if count == 3 and world.rank == 1:
                pathlib.Path(sys.argv[3]).read_text()
            run(stream)
        stream.synchronize()
    del run
"""


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    done = run_job(SLOW, 2, gpus=True, env={"COLLECTIVES_RECORD_DIR": str(folder)}).check()
    return inspect(folder), done.stdout


@pytest.mark.parametrize(
    ("mark", "late"),
    [
        *{"one-shot": 1, "two-shot": 0, "nccl": 1, "balanced": None}.items(),
        *{"replayed one-shot": 0, "replayed pull": 1, "replayed nccl": 0}.items(),
        ("replayed balanced", None),
    ],
)
def test_the_late_rank_is_named(slow, mark, late):
    site = site_at(slow[0], SLOW, mark)
    assert (site["late_rank"], site["calls"]) == (late, 10)
    assert late is None or site["wait_s"] > 0.08


def test_a_wait_that_starts_in_the_stream_and_ends_in_the_kernel_is_counted_once(slow):
    site = site_at(slow[0], SLOW, "outlasts the stream's wait")
    assert (site["late_rank"], site["wait_s"]) == (1, pytest.approx(0.6, rel=0.2))
    assert site["transfer_s"] < 0.05


def test_a_late_sender_is_named(slow):
    assert site_at(slow[0], SLOW, "message", "recv")["late_rank"] == 0


def test_a_rank_reads_the_times_of_replays(slow):
    (waited, was_late, *_), issued, finished, seconds = json.loads(slow[1])
    assert waited > 0.015 > was_late
    assert (issued, finished) == (12, 20)
    assert seconds > 0.15


@pytest.mark.parametrize("how", ["eager", "graph"])
@pytest.mark.parametrize("algorithm", ["one-shot", "nccl"])
def test_a_hang_is_named(tmp_path, algorithm, how):
    """The job then goes on: under MPS, a kernel that was killed can fail the next job's start."""
    os.mkfifo(gate := tmp_path / "gate")
    with hung_job(HANG, 2, tmp_path, algorithm, how, str(gate), gpus=True) as (launcher, report):
        assert launcher.poll() is None
        gate.write_text("")
        assert launcher.wait(60) == 0
    waiter, late = (rank["last_call"] for rank in report["ranks"])
    assert report["awaited_ranks"] == [1]
    assert (waiter["finished"], late["finished"]) == (False, True)
    assert waiter["source"].endswith(f":{line_of(HANG, 'hangs')}")
