"""From PyTorch's request for a process group to our groups."""

from typing import Any

import torch
import torch.distributed as dist

from collectives.api.group import Group, subgroup_with_timeout
from collectives.api.world import init
from collectives_runtime.errors import ArgumentError

from .backend import CollectivesProcessGroup
from .out_operators import serve_out_operators
from .work import serve_join


def create_process_group(options: Any, given: Any) -> CollectivesProcessGroup:
    """PyTorch calls this on the new group's members alone. `given` is `pg_options`."""
    serve_out_operators()
    serve_join()
    timeout, members = options.timeout.total_seconds(), list(options.global_ranks_in_group)
    default = dist.group.WORLD
    if isinstance(given, Group):
        return CollectivesProcessGroup([given], options.store, is_borrowed=True)
    if isinstance(default, CollectivesProcessGroup):
        positions = members or range(options.group_size)
        groups = [subgroup_with_timeout(group, positions, timeout) for group in default.groups]
        return CollectivesProcessGroup(groups, options.store)

    def start(backend: str, device: int | None = None) -> Group:
        store = dist.PrefixStore(backend, options.store)
        place = {"rank": options.group_rank, "size": options.group_size}
        return init(backend=backend, timeout=timeout, store=store, device=device, **place)

    first = start("auto", _chosen_gpu())
    groups = [first, start("host")] if first.backend == "cuda" else [first]
    return CollectivesProcessGroup(groups, options.store)


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The `cc.Group` under a process group, by default the default one.

    Where the ranks have GPUs it is the one for CUDA tensors.
    """
    if process_group is None and not dist.is_initialized():
        raise ArgumentError(
            'there is no process group; call dist.init_process_group("collectives")'
        )
    found = dist.group.WORLD if process_group is None else process_group
    if not isinstance(found, CollectivesProcessGroup):
        raise ArgumentError(
            f'{found!r} is not one of this rank\'s process groups on the "collectives" back end; '
            "name that in init_process_group or new_group"
        )
    return found.groups[0]


def _chosen_gpu() -> int | None:
    """The current device reads 0 also if the script has yet to choose one."""
    if not torch.cuda.is_initialized():
        return None
    device = torch.cuda.current_device()
    return device if device or torch._C._cuda_hasPrimaryContext(device) else None
