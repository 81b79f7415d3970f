"""The checks that need a job: where ranks run, which paths they take, and whether sums are right.

Every rank runs them, and all reach the same findings.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import collectives as cc
from collectives.bench.sizes import format_size
from collectives.doctor.findings import Finding
from collectives_runtime.arguments import as_seconds
from collectives_runtime.backends.interface import Unavailable
from collectives_runtime.bootstrap.launchers import is_torchrun
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.groups.world import start_world

_SIZES = [1 << power for power in (10, 14, 17, 20, 23, 26)]
_DTYPE = "float32"
_PERIOD = 251
_LIBRARIES = {"cuda": "nccl", "host": "mpi"}
_OWN_PATHS = {
    "cuda": ("GPU kernels", "one-shot", "ranks must see each other's GPUs and share IPC"),
    "host": ("Shared memory", "shared-memory", "ranks must see each other in /proc"),
}


class _GroupUnderTest:
    """A group and its communicator, which knows more than the group shows."""

    def __init__(self, communicator: Communicator) -> None:
        self.communicator, self.group = communicator, cc.Group(communicator)

    def gather(self, value: Any) -> list[Any]:
        """Exchange values by a road other than the ones under test."""
        return self.communicator.share(value)


def check_job(timeout: float) -> Iterator[Finding]:
    ranks = _GroupUnderTest(start_world("auto", as_seconds(timeout, "timeout")))
    with ranks.group as world:
        yield _describe_ranks(ranks)
        if world.size == 1:
            yield Finding("note", "Self-test", "one rank has nobody to talk to; try -n 2")
            return
        yield _check_own_path(ranks)
        failures, paths = [], []
        for size in _SIZES:
            if not _sums_correctly(ranks, size, "auto"):
                failures.append(f"all_reduce of {format_size(size)}")
            paths.append(f"{format_size(size):>8}  {_path_of_last_all_reduce(world)}")
        tuned = "tuned" if ranks.communicator.profile else "untuned; see `collectives tune`"
        yield Finding("ok", "Paths", "\n".join([f"all_reduce of {_DTYPE} ({tuned})", *paths]))

        if not _sums_correctly(ranks, _SIZES[0], _LIBRARIES[world.backend]):
            failures.append(f"all_reduce through {_library_name(world)}")
        failures += _wrong_moves(ranks)
    if failures:
        remedy = "do not trust this machine's results; run the project's tests on it"
        yield Finding("problem", "Self-test", f"wrong results: {', '.join(failures)}", remedy)
    else:
        library = _library_name(world)
        text = f"right results from six collectives, and from all_reduce through {library}"
        yield Finding("ok", "Self-test", text)


def _library_name(world: cc.Group) -> str:
    return "NCCL" if world.backend == "cuda" else "Gloo" if is_torchrun() else "MPI"


def _describe_ranks(ranks: _GroupUnderTest) -> Finding:
    world = ranks.group
    ranks_by_place: dict[str, list[str]] = {}
    for rank, place in enumerate(ranks.communicator.job.placements):
        where = f"{place.host}, {place.gpu.uuid}" if place.gpu else place.host
        ranks_by_place.setdefault(where, []).append(str(rank))
    lines = [f"{world.size} on the {world.backend} back end"]
    lines += [f"{where}: {', '.join(there)}" for where, there in ranks_by_place.items()]
    if world.topology.ranks_per_gpu > 1:
        lines.append("Ranks share a GPU, so their timings say nothing about links between GPUs.")
    return Finding("ok", "Ranks", "\n".join(lines))


def _check_own_path(ranks: _GroupUnderTest) -> Finding:
    """Try our kernels among the ranks of each host."""
    world = ranks.group
    topic, algorithm, needs = _OWN_PATHS[world.backend]
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(world.hosts):
        by_host.setdefault(host, []).append(rank)
    if len(by_host) == world.size:
        return Finding("note", topic, "not tried, because each host has one rank")
    local = ranks
    if len(by_host) > 1:
        communicator = ranks.communicator.split(list(by_host.values()))
        assert communicator is not None
        local = _GroupUnderTest(communicator)
    obstacle, is_right = None, True
    try:
        is_right = _sums_correctly(local, _SIZES[0], algorithm)
    except cc.ArgumentError as error:
        preferred = local.communicator.backends[0]
        reason = preferred.reason if isinstance(preferred, Unavailable) else error
        obstacle = f"{world.hosts[world.rank]}: {reason}"
    if obstacle := next(filter(None, ranks.gather(obstacle)), None):
        text = f"not in use, so calls go through {_library_name(world)}\n{obstacle}"
        return Finding("warning", topic, text, needs)
    if not all(ranks.gather(is_right)):
        return Finding("problem", topic, "a wrong result", "run the project's tests here")
    return Finding("ok", topic, "in use within a host")


def _path_of_last_all_reduce(world: cc.Group) -> str:
    call = [call for call in world.recent_calls() if call.collective == "all_reduce"][-1]
    grid = f", {call.blocks} blocks of {call.threads} threads" if call.blocks else ""
    return call.algorithm + grid


def _sums_correctly(ranks: _GroupUnderTest, size: int, algorithm: str) -> bool:
    group = ranks.group
    # Small whole numbers add exactly in any order, and a misplaced piece changes the sum.
    ramp = np.resize(np.arange(_PERIOD, dtype=_DTYPE), size // np.dtype(_DTYPE).itemsize)
    total = group.all_reduce(group.xp.asarray(ramp + group.rank), algorithm=algorithm)
    return _equal_on_all(ranks, total, ramp * group.size + sum(range(group.size)))


def _wrong_moves(ranks: _GroupUnderTest) -> list[str]:
    world = ranks.group
    rank, size = world.rank, world.size
    table = np.arange(size * size, dtype=np.int32).reshape(size, size)
    ring = [(source, (source + 1) % size) for source in range(size)]
    calls: dict[str, tuple[Any, np.ndarray]] = {
        "all_gather": (world.all_gather, table.ravel()),
        "all_to_all": (world.all_to_all, table[:, rank]),
        "reduce_scatter": (world.reduce_scatter, table.sum(axis=0)[[rank]]),
        "broadcast": (partial(world.broadcast, root=size - 1), table[-1]),
        "permute": (partial(world.permute, pairs=ring), table[rank - 1]),
    }
    own = world.xp.asarray(table[rank])
    return [
        name
        for name, (call, expected) in calls.items()
        if not _equal_on_all(ranks, call(own), expected)
    ]


def _equal_on_all(ranks: _GroupUnderTest, result: Any, expected: np.ndarray) -> bool:
    ranks.group.synchronize()
    on_host = result.get() if ranks.group.backend == "cuda" else result
    return all(ranks.gather(np.array_equal(on_host, expected)))
