"""The host back ends of a group: shared memory within a host, and MPI or Gloo for the rest."""

from collections.abc import Callable

from collectives_runtime.backends.interface import Backend, Unavailable, compare_calls, sharing
from collectives_runtime.backends.local import LocalBackend
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.dispatcher import native_dispatcher
from collectives_runtime.execution.order import Order
from collectives_runtime.ops.calls import Call

from .carrier import HostLibrary
from .compiler import unusable_reason
from .library import LibraryBackend
from .segments import NoSegment
from .shared_memory import SharedMemoryBackend


def connect(
    open_library: Callable[..., HostLibrary], job: WorldInfo, bootstrap: Bootstrap
) -> tuple[Order, list[Backend]]:
    if len(bootstrap.health.members) == 1:
        return Order(bootstrap), [LocalBackend(job.memory)]
    native_dispatcher()  # now, so that no call waits for the compiler
    library, shared = open_library(bootstrap), _share_memory(job, bootstrap)

    def comparing(call: Call) -> Callable[[], object]:
        if isinstance(shared, SharedMemoryBackend):
            return shared.comparing(call)
        return compare_calls(bootstrap, call)

    return Order(bootstrap), [
        shared,
        LibraryBackend(library, bootstrap.health, job.memory, comparing),
    ]


def require_shared_memory(job: WorldInfo, bootstrap: Bootstrap) -> None:
    """Collective. Raises NoSegment on all ranks or none."""
    members = bootstrap.health.members
    if job.topology_for(members).host_count(members) > 1:
        raise NoSegment("its ranks are on several hosts")
    for rank, problem in zip(members, sharing(bootstrap)(unusable_reason()), strict=True):
        if problem:
            raise NoSegment(f"on rank {rank}, {problem}")


def _share_memory(job: WorldInfo, bootstrap: Bootstrap) -> Backend:
    try:
        require_shared_memory(job, bootstrap)
        return SharedMemoryBackend(bootstrap)
    except NoSegment as error:
        reason = f"this group has no shared memory ({error})"
        return Unavailable(SharedMemoryBackend.name, SharedMemoryBackend.algorithms, reason)
