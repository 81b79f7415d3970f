"""The host back ends of a group: shared memory within a host, and MPI or Gloo for the rest."""

from collections.abc import Callable
from functools import partial

from collectives_runtime.backends.interface import Backend, Unavailable, compare_calls
from collectives_runtime.backends.local import LocalBackend
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.order import Order
from collectives_runtime.ops.calls import Call

from .carrier import HostLibrary
from .library import LibraryBackend
from .links import SharedLinks
from .shared_memory import SharedMemoryBackend, no_shared_memory


def connect(
    open_library: Callable[..., HostLibrary], job: WorldInfo, bootstrap: Bootstrap
) -> tuple[Order, list[Backend]]:
    if len(bootstrap.health.members) == 1:
        return Order(bootstrap), [LocalBackend(job.memory)]
    order, library, members = Order(bootstrap), open_library(bootstrap), bootstrap.health.members
    shared: Backend
    if job.topology_for(members).host_count(members) > 1:
        reason = no_shared_memory("its ranks are on several hosts")
        shared = Unavailable(SharedMemoryBackend.name, SharedMemoryBackend.algorithms, reason)
    else:
        shared = SharedMemoryBackend(bootstrap, SharedLinks(bootstrap, order.lanes, library))

    def comparing(call: Call) -> Callable[[], object]:
        if isinstance(shared, SharedMemoryBackend):
            return partial(shared.compare, call)
        return compare_calls(bootstrap, call)

    return order, [shared, LibraryBackend(library, bootstrap.health, job.memory, comparing)]
