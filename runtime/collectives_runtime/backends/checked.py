"""Comparing the ranks' calls on their hosts before each starts, as `cc.init(check=True)` asks."""

from collections.abc import Callable, Sequence

from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call

from .interface import compare_calls


class Checked(Thunk):
    meets_on_host = True

    def __init__(
        self,
        inner: Thunk,
        bootstrap: Bootstrap,
        call: Call,
        admit: Callable[[], None] = lambda: None,
    ) -> None:
        """`admit` may refuse a launch, before any rank hears of it."""
        self._admit = admit
        self._compare, self._inner = compare_calls(bootstrap, call), inner
        self.follows_device_offsets = inner.follows_device_offsets
        self.blocks_host = inner.blocks_host

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._admit()
        self._compare()
        self._inner.launch(inputs, outputs, stream)
