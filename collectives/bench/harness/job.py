"""The ranks of a benchmark run, and what its cases share."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar
from unittest import mock

import numpy as np

import collectives as cc
from collectives.bench.errors import OutOfMemory
from collectives.bench.harness.devices import CudaDevice, Device, HostDevice, tile
from collectives.bench.sizes import format_size
from collectives_runtime.arguments import default_timeout
from collectives_runtime.backends.cuda.nccl.settings import uses_loopback
from collectives_runtime.bootstrap.mpi.startup import load_mpi
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.record import SWITCH_VARIABLE, own_record
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.groups.world import start_world
from collectives_runtime.ops.replica_groups import Groups

T = TypeVar("T")


class Job:
    """Figures travel by plain MPI, so that they do not depend on the code under test."""

    def __init__(
        self, communicator: Communicator, world: Any, device: Device, cleanup: ExitStack
    ) -> None:
        self.communicator = communicator
        self.world = world
        self.device = device
        self.cleanup = cleanup
        self.comm = load_mpi().COMM_WORLD
        # Bytes a second, read plus written; known when all ranks draw on one GPU's memory.
        self.memory_limit: float | None = None
        # They close after all else, such as the process groups that borrow them.
        self._worlds = cleanup.enter_context(ExitStack())
        self._kept: dict[object, Any] = {}

    @property
    def shares_gpu(self) -> bool:
        return self.world.backend == "cuda" and self.world.topology.ranks_per_gpu > 1

    @property
    def nccl_uses_loopback(self) -> bool:
        return self.world.backend == "cuda" and uses_loopback()

    def free_bytes_per_rank(self) -> tuple[int, int]:
        """Return this rank's share of the free memory of its device, and of its host."""
        hosts = self.world.hosts
        on_host = HostDevice().free_bytes() // hosts.count(hosts[self.world.rank])
        if self.world.backend != "cuda":
            return on_host, on_host
        return self.device.free_bytes() // self.world.topology.ranks_per_gpu, on_host

    def check_fits(
        self, case: str, needs: Iterable[tuple[str, int]], remedy: str = "make it smaller"
    ) -> None:
        """Collective. Each need is a shape's label, and the least bytes that it takes on a rank."""
        free = min(self.gather(self.free_bytes_per_rank()[0]))
        for label, needed in needs:
            if needed > free:
                raise OutOfMemory(
                    f"{case}: {label} needs over {format_size(needed)} on each rank, "
                    f"and {format_size(free)} is free for each; {remedy}"
                )

    def barrier(self) -> None:
        # Ours has a deadline and names a missing rank; MPI's then releases all at one moment.
        self.world.barrier()
        self.comm.Barrier()

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, on every rank."""
        self.world.barrier()
        return self.comm.allgather(value)

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """Raise the first ArgumentError of any rank on every rank, so that all give up together."""
        own = None
        try:
            yield
        except ArgumentError as error:
            own = str(error)
        if obstacle := next(filter(None, self.gather(own)), None):
            raise ArgumentError(obstacle)

    def once(self, key: object, make: Callable[[], T]) -> T:
        """Return what `make` gave when `key` was first seen, or raise its ArgumentError again."""
        if key not in self._kept:
            try:
                self._kept[key] = make()
            except ArgumentError as error:
                self._kept[key] = ArgumentError(*error.args)  # without the frames that it holds
        if isinstance(kept := self._kept[key], ArgumentError):
            raise ArgumentError(*kept.args)
        return kept

    def group(self, groups: Groups) -> Any:
        """Return this rank's group among `groups`, or None. No groups means the world."""

        def split() -> Any:
            group = self.world.split(groups)
            return None if group is None else self.cleanup.enter_context(group)

        return self.once(("group", groups), split) if groups else self.world

    def second_world(self, *, across_hosts: bool = False, is_recorded: bool = True) -> Any:
        """Collective. With `across_hosts`, it plans as if each rank had a host to itself."""

        def start() -> cc.Group:
            apart = replace(self.world.topology, hosts=tuple(range(self.world.size)))
            with mock.patch.dict(os.environ, {} if is_recorded else {SWITCH_VARIABLE: "off"}):
                world = cc.init(
                    backend=self.world.backend,
                    tuned=self.communicator.job.tuned and not across_hosts,
                    topology=apart if across_hosts else None,
                )
            return self._worlds.enter_context(world)

        return self.once(("world", across_hosts, is_recorded), start)

    def evict_cache(self) -> None:
        """Read twice the cache's size, so that nothing touched earlier is still in it."""
        self.device.xp.copyto(*self._eviction_buffers)

    @cached_property
    def _eviction_buffers(self) -> tuple[Any, Any]:
        return self.copy_buffers(2 * self.device.cache_bytes)

    def copy_buffers(self, nbytes: int) -> tuple[Any, Any]:
        """Return a target and a source of random bytes."""
        target, source = (self.device.xp.empty(nbytes, np.uint8) for _ in range(2))
        tile(
            self.device, source, np.random.default_rng(0).integers(256, size=65521, dtype=np.uint8)
        )
        return target, source


def recording_paused() -> Callable[[], AbstractContextManager[None]]:
    """Return the setting of a turn on an unrecorded world, or raise ArgumentError.

    The job's own world is recorded, and its threads would otherwise slow both sides alike.
    """
    if not (record := own_record()):
        raise ArgumentError(f"with {SWITCH_VARIABLE}=off there is nothing to compare it with")

    @contextmanager
    def paused() -> Iterator[None]:
        with mock.patch.object(record, "beat", lambda: None), ExitStack() as resuming:
            for collector in record.collectors:  # which also quiets the sampler
                collector.pause(True)
                resuming.callback(collector.pause, False)
            yield

    return paused


@contextmanager
def open_job(backend: str, *, tuned: bool, timeout: float | None = None) -> Iterator[Job]:
    communicator = start_world(backend, timeout or default_timeout(), tuned=tuned)
    with cc.Group(communicator) as world, ExitStack() as cleanup:
        device: Device = HostDevice()
        if world.backend == "cuda":
            cleanup.enter_context(world.xp.cuda.Stream(non_blocking=True))
            device = CudaDevice(world.xp)
        yield Job(communicator, world, device, cleanup)
