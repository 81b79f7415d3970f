"""Process groups that were asked for under another back end's name."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from collectives.torch_plugin import NAME, REPLACE, replaced_names
from collectives_runtime.errors import ArgumentError


def announce(rank_in_group: int) -> None:
    if (dist.get_rank() if dist.is_initialized() else rank_in_group) == 0:
        _announce_once()


@functools.cache
def _announce_once() -> None:
    names = " and ".join(replaced_names())
    print(f"collectives: PyTorch's {names} groups run on collectives ({REPLACE})", file=sys.stderr)


def new_process_group(helper: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """In place of PyTorch's `helper` before 2.14, where a group is ours for all devices or none."""
    call = inspect.signature(helper).bind(*arguments, **options)
    asked = call.arguments["backend"]
    config = c10d.BackendConfig(asked)
    names, replaced = set(config.get_device_backend_map().values()), set(replaced_names())
    if not names & replaced:
        return helper(*arguments, **options)
    if names - replaced - {"gloo", NAME}:  # Gloo's tensors go along with NCCL's
        raise ArgumentError(
            f"{REPLACE} can replace a part of {str(config)!r} only from PyTorch 2.14; set it to "
            "nccl,gloo"
        )
    devices = [device for device in ("cpu", "cuda") if device in config.get_device_backend_map()]
    call.arguments["backend"] = ",".join(f"{device}:{NAME}" for device in devices)
    group, store = helper(*call.args, **call.kwargs)
    if store is not None:  # this rank is a member
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = str(config)
        if names == {"gloo"}:
            group.meet_on_cpus()
        announce(group.rank())
    return group, store
