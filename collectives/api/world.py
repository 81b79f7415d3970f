"""Joining a job."""

from types import EllipsisType
from typing import Any

from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.arguments import as_int, as_timeout, one_of
from collectives_runtime.errors import ArgumentError
from collectives_runtime.groups.world import BACKENDS, start_world

from .group import Group


def init(
    *,
    backend: str = "auto",
    timeout: float | EllipsisType | None = ...,
    comm: Any = None,
    store: Any = None,
    rank: int | None = None,
    size: int | None = None,
    device: int | None = None,
    check: bool = False,
    tuned: bool = True,
    topology: Topology | None = None,
) -> Group:
    """Join the other ranks and return the world. Without a launcher it is a world of one.

    Args:
        backend: "cuda", "host", "simulated", or "auto" for cuda if every rank can use it.
        timeout: Seconds after which any wait for another rank raises CollectiveTimeout, or
            None for no deadline. By default COLLECTIVES_TIMEOUT, or else 300.
        comm: An mpi4py communicator to use in place of all ranks.
        store: A `torch.distributed.Store` through which the ranks meet, in place of the launcher.
        rank: This process's rank among those that share `store`.
        size: How many ranks share `store`.
        device: This rank's GPU. By default, the one at its rank on the host.
        check: Compare NCCL calls between ranks before they start, which blocks the host.
            All other calls are always compared.
        tuned: Use the profile that `collectives tune` saved for this topology.
        topology: Plan as if this were the hardware, to test another machine's plans.
    """
    if not isinstance(topology, Topology | None):
        raise ArgumentError(f"topology must be a cc.Topology, not {topology!r}")
    if device is not None and backend in ("host", "simulated"):
        raise ArgumentError(f"device= names a GPU, which the {backend} back end does not use")
    if comm is not None and backend == "simulated":
        raise ArgumentError("comm= needs MPI, which simulated ranks do not use; use backend='host'")
    if any(argument is not None for argument in (store, rank, size)):
        if comm is not None:
            raise ArgumentError("give either comm=, or store= with rank= and size=, but not both")
        if backend == "simulated":
            raise ArgumentError("simulated ranks use no store=, rank= or size=; use backend='host'")
    communicator = start_world(
        one_of(backend, BACKENDS, "backend"),
        as_timeout(timeout),
        comm=comm,
        store=store,
        rank=rank,
        size=size,
        device=None if device is None else as_int(device, "device", minimum=0),
        check=bool(check),
        tuned=bool(tuned),
        topology=topology,
    )
    return Group(communicator)
