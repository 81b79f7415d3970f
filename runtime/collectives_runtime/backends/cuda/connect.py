"""The GPU back ends of a group: our kernels and peer memory, and NCCL for the rest."""

import warnings
from collections.abc import Callable
from functools import partial

from collectives_runtime.algorithms.launch_dimensions import kernel_obstacle
from collectives_runtime.backends.checked import Checked
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.monitor import DeviceMonitor
from collectives_runtime.backends.cuda.kernels.alone import AloneOnDevice
from collectives_runtime.backends.cuda.kernels.backend import KernelBackend
from collectives_runtime.backends.cuda.kernels.compiler import native_launchers
from collectives_runtime.backends.cuda.kernels.workspace import PeerMemory
from collectives_runtime.backends.cuda.nccl.backend import NcclBackend
from collectives_runtime.backends.cuda.transfers.backend import PeerBackend
from collectives_runtime.backends.host.carrier import HostLibrary
from collectives_runtime.backends.host.connect import require_shared_memory
from collectives_runtime.backends.host.segments import NoSegment
from collectives_runtime.backends.interface import Backend, Unavailable, sharing
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.dispatcher import native_dispatcher

from .device import discovery
from .nccl import communicator as nccl


def connect(
    open_library: Callable[..., HostLibrary], job: WorldInfo, bootstrap: Bootstrap
) -> list[Backend]:
    """`open_library(bootstrap)` is collective."""
    memory, health = job.memory, bootstrap.health
    assert isinstance(memory, DeviceMemory)
    with memory.streams.scope(()):
        health.monitor = monitor = DeviceMonitor(memory, health)
        memory.load_local_kernels()
        memory.synchronize()
        if len(health.members) == 1:
            return [AloneOnDevice(memory, monitor, health)]
        native_dispatcher(), native_launchers()  # now, so that no call waits for the compiler
        nccl.configure(job.placements)
        on_hosts = open_library(bootstrap)
        library = NcclBackend(memory, monitor, bootstrap, on_hosts, checks_counts=job.check)
        backends = [*_on_peer_memory(job, memory, monitor, library, bootstrap), library]
    # Our kernels too, because a peer may be in an NCCL call.
    return [Checked(backend, bootstrap) for backend in backends] if job.check else backends


def _on_peer_memory(
    job: WorldInfo,
    memory: DeviceMemory,
    monitor: DeviceMonitor,
    library: NcclBackend,
    bootstrap: Bootstrap,
) -> list[Backend]:
    """On PCIe, where peer access can hang, neither touches a peer before a call asks for it."""
    health, share = bootstrap.health, sharing(bootstrap)
    topology = job.topology_for(health.members)

    def warn(message: str) -> None:
        if health.position == 0:
            warnings.warn(message, stacklevel=1)

    def unavailable(reason: str) -> list[Backend]:
        return [Unavailable(b.name, b.algorithms, reason) for b in (KernelBackend, PeerBackend)]

    if obstacle := kernel_obstacle(health.members, topology):
        return unavailable(obstacle)
    if obstacle := next(filter(None, share(discovery.why_no_peer_access())), None):
        return unavailable(obstacle)
    kernels = KernelBackend(
        memory, partial(PeerMemory, memory, monitor, health, share, topology), health
    )
    if topology.link != "pcie":
        kernels.open()
        if kernels.obstacle:
            warn(f"group {list(health.members)} falls back to NCCL, because {kernels.obstacle}")
            return unavailable(kernels.obstacle)
    if topology.ranks_per_gpu > 1 and not discovery.has_mps(memory.device):
        warn(
            "ranks share a GPU without MPS, so they take turns on it and each call needs "
            "milliseconds; `collectives run` starts MPS for you"
        )
    try:
        require_shared_memory(job, bootstrap)
        transfers = PeerBackend(memory, monitor, bootstrap, library.post_together, topology.link)
    except NoSegment as error:
        return [kernels, unavailable(str(error))[1]]
    return [kernels, transfers]
