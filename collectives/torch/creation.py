"""From PyTorch's request for a process group to our groups."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives.api.group import Group, gpu_of, subgroup_with_timeout
from collectives.api.world import init
from collectives.torch_plugin import NAME, replaced_names
from collectives_runtime.arguments import default_timeout
from collectives_runtime.errors import ArgumentError

from .backend import CollectivesBackend
from .calls import Calls
from .comm_hooks import order_comm_hooks
from .future_values import spare_futures_the_pickling
from .held_works import serve_held_works
from .out_operators import serve_out_operators
from .process_group import CollectivesProcessGroup
from .releases import IS_BEFORE_2_14
from .replacement import announce
from .signals import deferring_handlers


@deferring_handlers
def create(options: Any, given: Any, request: Mapping[str, Any]) -> Calls:
    """PyTorch calls this on the new group's members alone. `given` is `pg_options`.

    `request` holds its caller's variables, since `options` tells nothing of devices."""
    by_device = request["backend_config"].get_device_backend_map()
    devices = {device for device, name in by_device.items() if name in (NAME, *replaced_names())}
    if IS_BEFORE_2_14 and len(devices) < len(by_device):
        raise ArgumentError(
            f"a back end for each device, as in {request['backend']!r}, needs PyTorch 2.14; "
            'name "collectives" alone, which takes CPU and CUDA tensors'
        )
    for device in request["pg"]._device_types:  # under another name, we are asked again
        if ours := _calls_in(request["pg"], device):
            return ours
    if request["backend_str"] != NAME:
        announce(options.group_rank)
    serve_held_works()
    order_comm_hooks()
    spare_futures_the_pickling()
    defaults = dist.constants.default_pg_timeout, dist.constants.default_pg_nccl_timeout
    if any(request["timeout"] is default for default in defaults):  # the script gave none
        options.timeout = timedelta(seconds=default_timeout(options.timeout.total_seconds()))
    is_borrowed = isinstance(given, Group)
    groups = [given] if is_borrowed else _groups_for(devices, options, request["device_id"])
    if IS_BEFORE_2_14:
        serve_out_operators()
        return CollectivesProcessGroup(groups, options.store, is_borrowed=is_borrowed)
    backend = CollectivesBackend(groups, options.timeout, is_borrowed=is_borrowed)
    if {*by_device.values()} == {"gloo"}:
        backend.meet_on_cpus()
    return backend


def group_of(process_group: dist.ProcessGroup | None = None) -> Group:
    """The `cc.Group` under a process group, by default the default one.

    Where the ranks have GPUs it is the one for CUDA tensors.
    """
    return group_on(process_group, True)


def group_on(process_group: dist.ProcessGroup | None, is_cuda: bool) -> Group:
    """The one for that kind of device. If there is none, the other says so when it is called."""
    if process_group is None and not dist.is_initialized():
        raise ArgumentError(
            'there is no process group; call dist.init_process_group("collectives")'
        )
    found = dist.group.WORLD if process_group is None else process_group
    if not (group := _under(found, is_cuda) or _under(found, not is_cuda)):
        raise ArgumentError(
            f'{found!r} is not one of this rank\'s process groups on the "collectives" back end; '
            "name that in init_process_group or new_group"
        )
    return group


def _under(process_group: Any, is_cuda: bool) -> Group | None:
    ours = _calls_in(process_group, _DEVICES[is_cuda])
    return ours.groups[0 if is_cuda else -1] if ours else None


def _calls_in(process_group: Any, device: torch.device) -> Calls | None:
    found = process_group
    if type(found) is dist.ProcessGroup and device in found._device_types:
        found = found._get_backend(device)
        found = getattr(found, "wrapped_pg", found)  # under TORCH_DISTRIBUTED_DEBUG
    return found if isinstance(found, Calls) else None


_DEVICES = torch.device("cpu"), torch.device("cuda")


def _groups_for(devices: set[str], options: Any, device_id: torch.device | None) -> list[Group]:
    """That of the GPUs first. Where there are none, it is the only one."""
    timeout, members = options.timeout.total_seconds(), list(options.global_ranks_in_group)
    parents = [_under(dist.group.WORLD, is_cuda) for is_cuda in (False, True)]

    def made(is_cuda: bool) -> Group:
        # Without members it may join ranks of several jobs, and only its store describes it.
        if members and (parent := parents[is_cuda]):
            return subgroup_with_timeout(parent, members, timeout)
        backend, gpu = ("auto", _chosen_gpu(device_id, parents[1])) if is_cuda else ("host", None)
        store = dist.PrefixStore(backend, options.store)
        place = {"rank": options.group_rank, "size": options.group_size}
        return init(backend=backend, timeout=timeout, store=store, device=gpu, **place)

    groups = [made("cuda" in devices)]
    if groups[0].backend == "cuda" and "cpu" in devices:
        has_only_gpus = members and parents[0] and parents[0].backend == "cuda"
        groups += [] if has_only_gpus else [made(False)]
    return groups


def _chosen_gpu(device_id: torch.device | None, default: Group | None) -> int | None:
    """The current device reads 0 also if the script has yet to choose one."""
    if device_id is not None and device_id.type == "cuda":
        return device_id.index
    if default and default.backend == "cuda":
        return gpu_of(default)
    if not torch.cuda.is_initialized():
        return None
    device = torch.cuda.current_device()
    return device if device or torch._C._cuda_hasPrimaryContext(device) else None
