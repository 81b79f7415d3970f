"""Process groups of torch.distributed over a job's ranks, which no PyTorch launcher started."""

import importlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.job import Job
from collectives.torch_plugin import NAME, register
from collectives_runtime.arguments import default_timeout
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.replica_groups import Groups

#: PyTorch's name for a back end, by the name that `algorithm` gives it.
TORCH_BACKENDS = {f"dist-{name}": name for name in (NAME, "gloo", "nccl")}
#: PyTorch's back end whose calls return at once, and move no data.
FAKE = "fake"
#: The `algorithm` of a step with no communication, which no back end can beat.
ALONE = "alone"
_TIMEOUT = timedelta(seconds=default_timeout())
_LOOPBACK = "127.0.0.1"


def default_process_group(job: Job) -> Any:
    """Return PyTorch's world, on Gloo. Every rank makes the first call."""

    def start() -> Any:
        distributed = torch_tensors(job).torch.distributed
        if not all(job.gather(distributed.is_available())):
            raise ArgumentError("this PyTorch was built without torch.distributed")
        return job.cleanup.enter_context(_started(job, distributed))

    return job.once("torch world", start)


def process_group(job: Job, backend: str, groups: Groups = (), **second_world: bool) -> Any:
    """Return this rank's group on `backend`. Every rank calls, and they all agree on errors.

    `groups` hold every rank; none means the world. With options of `Job.second_world`, our back end
    runs on that.
    """

    def start() -> Any:
        if backend == "nccl" and job.world.backend != "cuda":
            raise ArgumentError("NCCL needs GPUs")
        default_process_group(job)
        distributed = torch_tensors(job).torch.distributed
        register()
        if backend == FAKE:
            importlib.import_module("torch.testing._internal.distributed.fake_pg")
        if not all(job.gather(distributed.is_backend_available(backend))):
            raise ArgumentError(f"this PyTorch has no {backend!r} back end")
        # Ours runs on the job's own world, and so follows the run's `backend` and `tuned`.
        # NCCL takes ranks that share a GPU by the variables that this world has set.
        options = None
        if backend == NAME:
            world = job.second_world(**second_world) if second_world else job.world
            options = world.split(groups) if groups else world
        members = [list(group) for group in groups or [range(job.world.size)]]
        own, _ = distributed.new_subgroups_by_enumeration(members, _TIMEOUT, backend, options)
        return own

    return job.once(("torch group", backend, groups, *second_world.items()), start)


@contextmanager
def _started(job: Job, distributed: Any) -> Iterator[Any]:
    world = job.world
    on_one_host = len(set(world.hosts)) == 1
    if on_one_host:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = _store(job, distributed, on_one_host)
    distributed.init_process_group(
        "gloo", store=store, rank=world.rank, world_size=world.size, timeout=_TIMEOUT
    )
    yield distributed.group.WORLD
    # Not after an error, when peers may be gone and each of these would wait for them.
    job.device.synchronize()
    job.barrier()
    distributed.destroy_process_group()
    job.barrier()  # Rank 0's store must outlive every rank's use of it.


def _store(job: Job, distributed: Any, on_one_host: bool) -> Any:
    host = _LOOPBACK if on_one_host else job.world.hosts[0]
    if job.world.rank:
        return distributed.TCPStore(host, job.gather(0)[0], timeout=_TIMEOUT)
    # On a socket of its own making, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK if on_one_host else "", 0))
    store = distributed.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    job.gather(store.port)
    return store
