"""A group of one, in which every call is a copy."""

from collections.abc import Sequence

from collectives_runtime.algorithms.catalog import ALGORITHMS, LaunchDimensions
from collectives_runtime.execution.thunks import Thunk, flat_array
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Routing

from .interface import Backend
from .messages import move_locally


class LocalBackend(Backend):
    name, algorithms = "local", ALGORITHMS

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        return _LocalThunk(routing, self._memory)


class _LocalThunk(Thunk):
    def __init__(self, routing: Routing, memory: Memory) -> None:
        self._routing, self._incoming, self._memory = routing, routing.incoming(0), memory

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        if outputs:
            x, out = flat_array(inputs), flat_array(outputs)
            move_locally(self._routing, self._incoming, x, out, self._memory)
