"""The description of a run: its hardware, its libraries and how fast each rank copies."""

import os
import platform
import shlex
import statistics
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import collectives as cc
from collectives.bench.harness.cores import ranks_outnumber_cores
from collectives.bench.harness.job import Job
from collectives.bench.results.caveats import TUNED
from collectives_runtime.bootstrap.mpi.startup import load_mpi

_COPY_BYTES = {"cuda": 1 << 30, "host": 16 << 20}
_COPIES = 5
_STRAGGLER_SHARE = 0.6
_LOOPBACK = (
    "NCCL runs over loopback here, so it is no speed baseline, and only its host time gives a "
    "ratio. From 2.30 it has a real transport for ranks that share a GPU."
)


def describe_run(job: Job) -> dict[str, Any]:
    """Measure and describe the machine. Sets the job's memory limit, where it has one."""
    world, on_gpu = job.world, job.world.backend == "cuda"
    bandwidths = job.gather(_copy_bandwidth(job))
    bandwidth = statistics.median(bandwidths)
    if job.shares_gpu and world.topology.link == "shared":
        job.memory_limit = bandwidth
    if ranks_outnumber_cores(job):
        notes = ["Ranks outnumber cores, so times include waiting for a core."]
    else:
        notes = straggler_notes(bandwidths, world.hosts)
    if job.shares_gpu:
        sharing = world.topology.ranks_per_gpu
        notes.append(f"{sharing} ranks share a GPU. These figures say nothing about NVLink.")
    if job.nccl_uses_loopback:
        notes.append(_LOOPBACK)
    if job.communicator.profile:
        notes.append(TUNED)
    modules = {"numpy": sys.modules["numpy"], "mpi4py": sys.modules["mpi4py"], "collectives": cc}
    modules[world.xp.__name__] = world.xp
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(["collectives", *sys.argv[1:]]),
        "ranks": world.size,
        "backend": world.backend,
        "device": world.device_name or f"{platform.machine()} CPU, {os.cpu_count()} cores",
        "hosts": list(dict.fromkeys(world.hosts)),
        "link": world.topology.link if on_gpu else None,
        "ranks_per_gpu": world.topology.ranks_per_gpu if on_gpu else None,
        "shared_gpu": job.shares_gpu,
        "mpi": "{} {}.{}.{}".format(load_mpi().get_vendor()[0], *load_mpi().get_vendor()[1]),
        "versions": {name: module.__version__ for name, module in modules.items()},
        "copy_bandwidth": bandwidth / 1e9,
        "copy_bandwidth_by_rank": [round(each / 1e9, 2) for each in bandwidths],
        "notes": notes,
    }


def straggler_notes(bandwidths: list[float], hosts: Sequence[str]) -> list[str]:
    """Name slow ranks from their work alone: in a collective, all ranks wait for the slowest."""
    typical = statistics.median_high(bandwidths)
    return [
        f"Straggler: rank {rank} on {hosts[rank]} copies its own memory at {each / 1e9:.3g} GB/s, "
        f"{each / typical:.0%} of the typical rank's speed."
        for rank, each in enumerate(bandwidths)
        if each < _STRAGGLER_SHARE * typical
    ]


def _copy_bandwidth(job: Job) -> float:
    """Return bytes read plus written a second. Ranks that may share a GPU take turns."""
    world, device = job.world, job.device
    nbytes = min(_COPY_BYTES[world.backend], job.free_bytes_per_rank()[0] // 4)
    target, source = job.copy_buffers(nbytes)
    copy = partial(device.xp.copyto, target, source)
    turns = max(map(world.hosts.count, set(world.hosts))) if job.shares_gpu else 1
    my_turn = world.hosts[: world.rank].count(world.hosts[world.rank]) % turns
    for turn in range(turns):
        device.synchronize()
        job.barrier()
        if turn == my_turn:
            copy()
            seconds = min(device.seconds(copy) for _ in range(_COPIES))
    return 2 * nbytes / seconds
