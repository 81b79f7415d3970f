"""Makes "collectives" a back end of torch.distributed.

Every `import torch` runs `register`, so the back end itself is loaded only when it is asked for.
From 2.14 PyTorch also finds it by its name, where that autoloading is off.
"""

import contextlib
import importlib
import sys
from typing import Any

NAME = "collectives"


def register() -> None:
    """PyTorch must import even if this fails."""
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        if NAME not in Backend.backend_list:
            Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, given: Any) -> Any:
    creation = importlib.import_module("collectives.torch.creation")
    return creation.create(options, given, sys._getframe(1).f_locals)
