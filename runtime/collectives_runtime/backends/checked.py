"""Comparing the ranks' calls on their hosts, before a transport that would not."""

from collections.abc import Callable, Sequence

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import FusedReduction, Routing

from .interface import Backend, compare_calls


class Checked(Backend):
    """Another back end, under `cc.init(check=True)`."""

    def __init__(self, inner: Backend, bootstrap: Bootstrap) -> None:
        self.name, self.algorithms = inner.name, inner.algorithms
        self._inner, self._bootstrap = inner, bootstrap

    def needs_opening(self, call: Call) -> bool:
        return self._inner.needs_opening(call)

    def open(self, call: Call) -> None:
        self._inner.open(call)

    def why_not(self, call: Call) -> str | None:
        return self._inner.why_not(call)

    def takes(self, routing: Routing) -> bool:
        return self._inner.takes(routing)

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        thunk = self._inner.prepare(call, routing, dimensions)
        return _CheckedThunk(compare_calls(self._bootstrap, call), thunk)

    def prepare_fused(
        self, call: Call, routing: FusedReduction, dimensions: LaunchDimensions
    ) -> Thunk | None:
        thunk = self._inner.prepare_fused(call, routing, dimensions)
        return thunk and _CheckedThunk(compare_calls(self._bootstrap, call), thunk)

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        return self._inner.prepare_transfers(calls, lanes)

    def allocate(self, nbytes: int) -> Array | None:
        return self._inner.allocate(nbytes)

    def release(self, raw: Array) -> None:
        self._inner.release(raw)

    def close(self) -> None:
        self._inner.close()

    def abandon(self) -> None:
        self._inner.abandon()


class _CheckedThunk(Thunk):
    meets_on_host = True

    def __init__(self, compare: Callable[[], object], inner: Thunk) -> None:
        self._compare, self._inner = compare, inner
        self.follows_device_offsets = inner.follows_device_offsets
        self.blocks_host = inner.blocks_host

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._compare()
        self._inner.launch(inputs, outputs, stream)
