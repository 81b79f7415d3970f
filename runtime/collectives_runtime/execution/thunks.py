"""Thunks: prepared work that only has to be launched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region


class Thunk(ABC):
    """A back end's thunks get dense arrays in their call's flat order, apart or in place."""

    #: Whether it resolves a region's device offsets. If not, it is given none.
    follows_device_offsets = False
    #: The same launch as a capsule of native/launcher.h, for the dispatcher.
    native: object = None
    #: Whether it only waits for other hosts, in a group on GPUs.
    blocks_host = False
    #: Whether it meets the other hosts before it launches on a GPU.
    meets_on_host = False

    @abstractmethod
    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        """`outputs` is empty on a rank that gets no result. On the host, it returns when done."""

    def begin(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Request | None:
        """On the host: `launch`, or only so much that later calls keep behind. Gives the rest."""
        self.launch(inputs, outputs, 0)
        return None


class FunctionThunk(Thunk):
    """Calls `function(*inputs, out=output)` on arrays."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        (target,) = outputs
        self._function(*[source.view for source in inputs], out=target.view)


def flat_array(regions: Sequence[Region]) -> Any:
    """The one dense array among a thunk's inputs or outputs, if it has any."""
    return regions[0].view.reshape(-1) if regions else None
