"""PyTorch's C++ puts our handles inside ones of its own, which pass on only some questions."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .releases import IS_BEFORE_2_14, IS_BEFORE_2_16
from .work import TorchWork, asking


def _ours_in(work: dist.Work) -> TorchWork | None:
    """Every release passes on `get_future`, so that is how we ask. It costs others' nothing."""
    if isinstance(work, TorchWork):
        return work
    found: list[TorchWork] = []
    asking.found = found
    try:
        with contextlib.suppress(RuntimeError):  # not all handles have a future
            work.get_future()
    finally:
        asking.found = None
    return found[0] if found else None


def _passed_on(name: str) -> Callable[..., Any]:
    theirs = getattr(dist.Work, name)

    def method(self: dist.Work) -> Any:
        ours = _ours_in(self)
        return getattr(ours, name)() if ours else theirs(self)

    return method


@functools.cache
def serve_held_works() -> None:
    if IS_BEFORE_2_16:
        _serve_join()
    names = ["is_success", "exception"] + ["is_completed", "result", "synchronize"] * IS_BEFORE_2_16
    for name in () if IS_BEFORE_2_14 else names:
        setattr(dist.Work, name, _passed_on(name))


def _serve_join() -> None:
    """Under `join`, DDP's C++ keeps a handle without its Python half, and would wait on what is
    left for ever. It also reads the result, which Python cannot supply. A future gives both."""
    c10d: Any = torch._C._distributed_c10d
    keep, wrap = c10d.Reducer._set_forward_pass_work_handle, c10d._create_work_from_future

    def keep_natively(self: dist.Reducer, work: dist.Work, *options: Any) -> None:
        keep(self, wrap(work.get_future()) if _ours_in(work) else work, *options)

    c10d.Reducer._set_forward_pass_work_handle = keep_natively
