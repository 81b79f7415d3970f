"""The functional collectives with `out`, which Inductor's bucketing passes emit.

PyTorch's own kernels for them never reach a process group that is written in Python, as ours is
before 2.14. Ours take their place once one exists, and hand every other group back to them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _register_work, _resolve_process_group

from .process_group import CollectivesProcessGroup


def _all_gather(group: CollectivesProcessGroup, out: Any, x: Any, size: int) -> dist.Work:
    return group.all_gather_single(out, x)


def _reduce_scatter(
    group: CollectivesProcessGroup, out: Any, x: Any, op: str, size: int
) -> dist.Work:
    options = dist.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, op.upper())
    return group.reduce_scatter_single(out, x, options)


def _kernel(ours: Callable[..., dist.Work], theirs: Any) -> Callable[..., torch.Tensor]:
    def kernel(keys: Any, *arguments: Any, out: torch.Tensor) -> torch.Tensor:
        *operands, named = arguments
        group = _resolve_process_group(named) if isinstance(named, str) else named
        if not isinstance(group, CollectivesProcessGroup):
            return theirs.call_boxed(keys, *arguments, out=out)
        _register_work(out, ours(group, out, *operands))
        return out

    return kernel


@functools.cache
def serve_out_operators() -> torch.library.Library:
    """They are served for as long as the result lives."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    for name, ours in (
        ("all_gather_into_tensor_out", _all_gather),
        ("reduce_scatter_tensor_out", _reduce_scatter),
    ):
        for device in ("CPU", "CUDA"):
            theirs = torch.library.get_kernel(f"_c10d_functional::{name}", device)
            library.impl(name, _kernel(ours, theirs), device, with_keyset=True)
    return library
