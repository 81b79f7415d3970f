"""The GPU back ends of a group: our kernels and peer memory, and NCCL for the rest."""

from collectives_runtime.algorithms.launch_dimensions import kernel_obstacle
from collectives_runtime.backends.interface import Backend, Unavailable
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.order import Order

from .device.memory import DeviceMemory
from .device.order import DeviceOrder
from .device.stamps import stamps_of
from .kernels.alone import AloneOnDevice
from .kernels.backend import KernelBackend
from .nccl import library, settings
from .nccl.backend import NcclBackend
from .transfers.channels import Channels
from .transfers.nccl_pair import NcclPair
from .transfers.peer_memory import PeerBackend


def connect(job: WorldInfo, bootstrap: Bootstrap) -> tuple[Order, list[Backend]]:
    memory, members = job.memory, bootstrap.health.members
    assert isinstance(memory, DeviceMemory)
    topology = job.topology_for(members)
    if not bootstrap.health.key:  # the world, so that no call waits for a compiler
        memory.kernels.load_common()
        settings.configure(job.placements, topology, library.version())
    if record := bootstrap.health.recorder.kept_in:
        bootstrap.health.recorder.timer.stamps = stamps_of(memory, record)
    order = DeviceOrder(bootstrap, memory, topology)
    backends = _backends(job, order)
    order.lanes.native.append(order)  # after the channels, whose messages it would wait for
    order.lanes.native.append(order.monitor.comparison)  # once the graphs have run
    return order, backends


def _backends(job: WorldInfo, order: DeviceOrder) -> list[Backend]:
    members, backends = order.health.members, list[Backend]()
    if len(members) == 1:
        return [AloneOnDevice(order)]
    refusals = (gpu.why_no_peer_access for rank in members if (gpu := job.placements[rank].gpu))
    obstacle = kernel_obstacle(members, order.topology) or next(filter(None, refusals), None)
    for kind in (KernelBackend, PeerBackend):
        backends.append(
            Unavailable(kind.name, kind.algorithms, obstacle) if obstacle else kind(order)
        )
    channels = Channels(order, NcclBackend.name, NcclPair)
    backends.append(NcclBackend(order, channels, checks_counts=job.check))
    return backends
