"""Makes "collectives" a back end of torch.distributed.

Every `import torch` runs `register`, so the back end itself is loaded only when it is asked for.
"""

import contextlib
import importlib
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
    return creation.create_process_group(options, given)
