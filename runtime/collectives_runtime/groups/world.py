"""From a started process to the world's communicator, on a back end that all ranks agree on."""

import socket
import threading
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from collectives_runtime.algorithms.profiles import read_profiles
from collectives_runtime.algorithms.topology import Placement, Topology, rank_on_host
from collectives_runtime.backends import simulated
from collectives_runtime.backends.cuda.device import discovery
from collectives_runtime.backends.host import connect as host
from collectives_runtime.backends.host.carrier import HostLibrary
from collectives_runtime.backends.interface import AGREED, Connect
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.bootstrap.launchers import (
    is_torchrun,
    is_under_mpi_launcher,
    launcher_local_rank,
    launcher_size,
    widest_place,
)
from collectives_runtime.bootstrap.mpi.startup import MpiUnavailable, load_mpi
from collectives_runtime.bootstrap.store import startup as store_startup
from collectives_runtime.bootstrap.store.bootstrap import StoreBootstrap
from collectives_runtime.bootstrap.threads import Cluster, RankThread, ThreadBootstrap
from collectives_runtime.errors import ArgumentError, CollectiveError
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.neighbours import this_process
from collectives_runtime.faults.record import JobPlace, Record
from collectives_runtime.faults.wording import headline, name_ranks
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.interface import Memory
from collectives_runtime.ops.calls import fingerprint_of

from .communicator import Communicator

BACKENDS = ("auto", "cuda", "host", "simulated")


class _NoCuda(Exception):
    """All ranks raise this together, so they can close their world."""


def simulated_worlds(size: int, timeout: float) -> tuple[Cluster, list[Communicator]]:
    cluster = Cluster(size)
    job = WorldInfo("simulated", HostMemory(), (Placement(socket.gethostname()),) * size)
    healths = (Health(tuple(range(size)), rank, timeout, cluster) for rank in range(size))
    bootstraps = [ThreadBootstrap(cluster, health) for health in healths]
    for rank, bootstrap in enumerate(bootstraps):
        bootstrap.health.recorder.keep_in(Record(JobPlace("", rank, size)), range(size), world=0)
    return cluster, [Communicator(job, bootstrap, simulated.connect) for bootstrap in bootstraps]


def start_world(
    backend: str,
    timeout: float,
    *,
    comm: Any = None,
    store: Any = None,
    rank: int | None = None,
    size: int | None = None,
    device: int | None = None,
    check: bool = False,
    tuned: bool = True,
    topology: Topology | None = None,
) -> Communicator:
    if isinstance(threading.current_thread(), RankThread):
        raise ArgumentError(
            "cc.init would make each simulated rank a job of its own; "
            "use the world that the function was given"
        )
    if backend == "simulated":
        if (launcher_size() or 1) > 1:
            raise ArgumentError(
                "backend='simulated' would make each process a world of one; "
                "use 'host' under a launcher, or cc.simulate(fn, ranks) without one"
            )
        return simulated_worlds(1, timeout)[1][0]
    bootstrap = _open_bootstrap(comm, (store, rank, size), timeout)
    try:
        options = f"backend={backend!r}, check={check}, tuned={tuned}, topology={topology}"
        recorder = bootstrap.health.recorder
        recorder.record(recorder.activity("init", f"init({options})"), user_frame())
        # One rank reads, so all agree even if their disks do not.
        profiles = read_profiles() if tuned and bootstrap.health.rank == 0 else {}
        own = (
            socket.gethostname(),
            this_process(),
            profiles,
            recorder.proposal(*widest_place(bootstrap.health.rank, len(recorder.members))),
        )
        hosts, processes, files, proposals = zip(
            *bootstrap.all_gather(fingerprint_of(options), own), strict=True
        )
        bootstrap.health.channel.watch(processes)
        recorder.join_job(proposals, bootstrap.health.rank)
        placements = tuple(map(Placement, hosts))
        job = WorldInfo("host", HostMemory(), placements, check, tuned, topology, files[0])
        if backend != "host" and (cuda_job := _on_gpus(job, bootstrap, device, backend == "cuda")):
            from collectives_runtime.backends.cuda import connect as cuda

            return Communicator(cuda_job, bootstrap, cuda.connect)
        return Communicator(job, bootstrap, _on_host(bootstrap))
    except _NoCuda as refusal:
        bootstrap.health.close()
        raise CollectiveError(*refusal.args) from None
    except BaseException as error:
        bootstrap.health.interrupted(error)
        bootstrap.health.close()
        raise


def _open_bootstrap(comm: Any, store_options: tuple[Any, Any, Any], timeout: float) -> Bootstrap:
    if any(option is not None for option in store_options):
        return StoreBootstrap.for_world(*store_startup.from_arguments(*store_options), timeout)
    if comm is None and is_torchrun():
        return StoreBootstrap.for_world(*store_startup.from_launcher(timeout), timeout)
    try:
        mpi = load_mpi(timeout)
    except MpiUnavailable:
        if comm is not None or is_under_mpi_launcher():
            raise
        cluster = Cluster(1)  # a world of one needs no MPI
        return ThreadBootstrap(cluster, Health((0,), 0, timeout, cluster))
    from collectives_runtime.bootstrap.mpi.bootstrap import MpiBootstrap

    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise ArgumentError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
    return MpiBootstrap.for_world(comm, timeout)


def _on_host(bootstrap: Bootstrap) -> Connect:
    if isinstance(bootstrap, ThreadBootstrap):
        return simulated.connect
    return partial(host.connect, _open_library)


def _open_library(bootstrap: Any) -> HostLibrary:
    if isinstance(bootstrap, StoreBootstrap):
        from collectives_runtime.backends.host.gloo import GlooLibrary

        return GlooLibrary(bootstrap)
    from collectives_runtime.backends.host.mpi import MpiLibrary

    return MpiLibrary(bootstrap)


def _on_gpus(
    job: WorldInfo, bootstrap: Bootstrap, device: int | None, required: bool
) -> WorldInfo | None:
    """`job` on the cuda back end, if every rank can use it."""
    rank, hosts = bootstrap.health.rank, [place.host for place in job.placements]
    count, problem = len(discovery.visible_gpus()), discovery.unusable_reason()
    announced = bootstrap.all_gather(AGREED, launcher_local_rank())
    if device is None:
        device = rank_on_host(rank, hosts, announced) % max(count, 1)
    elif count and device >= count:
        problem, required = f"device={device}, but only GPUs 0 to {count - 1} are visible", True
    problems, counts, demands = zip(
        *bootstrap.all_gather(AGREED, (problem, count, required)), strict=True
    )

    if not any(problems):  # only now is a context worth its seconds and its memory
        gpu = None
        try:
            gpu, memory = discovery.describe_gpu(device), _open_gpu(device)
        except (CollectiveError, RuntimeError, MemoryError) as error:
            problem = f"GPU {device} would not open ({headline(error)})"
        problems, gpus = zip(*bootstrap.all_gather(AGREED, (problem, gpu)), strict=True)
        if not any(problems):
            placements = tuple(map(Placement, hosts, gpus))
            return replace(job, backend="cuda", memory=memory, placements=placements)

    first = next(filter(None, problems))
    culprits = name_ranks([r for r, theirs in enumerate(problems) if theirs == first])
    message = f"{culprits} cannot use the cuda back end: {first}"
    if any(demands):
        raise _NoCuda(message)
    if any(counts) and rank == 0:
        warnings.warn(f"a GPU is visible, but {message}. Using the host back end.", stacklevel=4)
    return None


def _open_gpu(device: int) -> Memory:
    from collectives_runtime.backends.cuda.device.memory import device_memory

    memory = device_memory(device)
    memory.make_current()
    return memory
