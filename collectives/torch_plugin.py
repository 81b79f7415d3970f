"""Makes "collectives" a back end of torch.distributed, and puts it under the names to be replaced.

Every `import torch` runs `register`, so the back end itself is loaded only when it is asked for.
From 2.14 PyTorch also finds it by its name, where that autoloading is off.
"""

import contextlib
import functools
import importlib
import os
import sys
from typing import Any

NAME = "collectives"
REPLACE = "COLLECTIVES_REPLACE"


def register() -> None:
    """PyTorch must import even if this fails, but a job must not run on what it was to replace."""
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        if NAME not in Backend.backend_list:
            Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    if replaced_names():
        _replace()


def replaced_names() -> list[str]:
    return os.environ.get(REPLACE, "").replace(",", " ").lower().split()


@functools.cache
def _replace() -> None:
    from torch.distributed import Backend
    from torch.distributed import distributed_c10d as c10d

    if unknown := set(replaced_names()) - {"nccl", "gloo"}:
        raise ValueError(f"{REPLACE} names {min(unknown)!r}; set it to nccl, gloo or nccl,gloo")
    if not hasattr(Backend, "_ensure_backend_registered"):
        # Before 2.14 PyTorch looks up no creator for its own names.
        theirs = c10d._new_process_group_helper

        @functools.wraps(theirs)
        def helper(*arguments: Any, **options: Any) -> Any:
            replacement = importlib.import_module("collectives.torch.replacement")
            return replacement.new_process_group(theirs, *arguments, **options)

        c10d._new_process_group_helper = helper
        return
    for name in replaced_names():
        # Its type must become "custom": DDP's C++ takes one of Gloo's type for Gloo's class.
        devices = Backend.backend_capability[name]
        Backend.register_backend(name, _create, extended_api=True, devices=devices)
        getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set()).discard(name)


def _create(options: Any, given: Any) -> Any:
    creation = importlib.import_module("collectives.torch.creation")
    return creation.create(options, given, sys._getframe(1).f_locals)
