"""A collective on our own kernels."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import cupy

from .. import routes
from ..algorithms import LaunchDimensions
from ..calls import Call
from ..faults.journal import Journal
from ..thunks import CollectiveThunk
from ..windows import Region
from . import abi
from .driver import Launcher
from .launches import arguments_for, module_for, shakes_hands
from .memory import DeviceMemory
from .peer_memory import PeerMemory

#: The first architecture on which a kernel can be launched while the one before it drains.
_HOPPER = 90


class KernelThunk(CollectiveThunk):
    follows_device_offsets = True

    def __init__(
        self,
        call: Call,
        dimensions: LaunchDimensions,
        memory: DeviceMemory,
        shared: PeerMemory,
        journal: Journal,
        before_launch: Callable[[], object] | None = None,
    ) -> None:
        super().__init__(call, shared.peers.position, dimensions)
        self._memory, self._shared, self._journal = memory, shared, journal
        self._before_launch = before_launch
        self._shakes_hands = shakes_hands(dimensions)
        self._launchers = self._pack()
        if len(self._launchers) == 1 and not before_launch:
            self.shortcut = self._make_shortcut()  # type: ignore[method-assign]

    def __call__(self, x: Region, *, out: Region | None) -> None:
        if out is None:  # `reduce` is an all-reduce whose other results are dropped
            with self._memory.scratch(self.call.shape, self.call.dtype) as unwanted:
                self(x, out=Region(unwanted))
            return
        if self._before_launch:
            self._before_launch()
        source, target, stream = x.view.data.ptr, out.view.data.ptr, self._memory.stream().ptr
        for launcher in self._launchers:
            (arguments,) = launcher.arguments
            arguments.input, arguments.output = source, target
            arguments.number = self._journal.current
            arguments.input_shift_count = abi.pack_shifts(arguments.input_shifts, x.shifts)
            arguments.output_shift_count = abi.pack_shifts(arguments.output_shifts, out.shifts)
            if self._shakes_hands:
                arguments.input_translation = self._shared.translation(source)
                arguments.output_translation = self._shared.translation(target)
            launcher.launch(stream)

    def meet(self, fingerprint: int) -> None:
        """Launch a call that moves nothing under another call's fingerprint."""
        (launcher,) = self._launchers
        (arguments,) = launcher.arguments
        arguments.fingerprint, arguments.number = fingerprint, self._journal.current
        launcher.launch(self._memory.stream().ptr)

    def _pack(self) -> list[Launcher]:
        call, dimensions, memory = self.call, self.dimensions, self._memory
        function = memory.function(module_for(call, dimensions))
        grid = dimensions.blocks or 1, dimensions.threads or 1
        import os

        return [
            Launcher(
                function,
                *grid,
                arguments,
                early=memory.architecture >= _HOPPER and os.environ.get("X_EARLY", "1") == "1",
            )
            for arguments in arguments_for(call, dimensions, self._shared.peers)
        ]

    def _make_shortcut(self) -> Callable[[Any, Any], bool]:
        """The eager path, where every attribute look-up shows: all that can be is bound here."""
        (launcher,) = self._pack()
        (arguments,) = launcher.arguments
        config, fire = launcher.config, launcher.fire
        call, journal, memory = self.call, self._journal, self._memory
        order, device = memory.order, memory.device
        ndarray, current_stream = cupy.ndarray, cupy.cuda.get_current_stream
        shape, dtype = call.result_shape, call.dtype
        input_bytes, output_bytes = call.nbytes, math.prod(shape) * dtype.itemsize
        in_place = routes.in_place_offset(call, self.position)
        translation = self._shared.translation if self._shakes_hands else None
        fault = ctypes.c_int64.from_address(self._shared.peers.status + abi.Status.fault.offset)

        def shortcut(x: Any, out: Any) -> bool:
            if type(x) is not ndarray or type(out) is not ndarray or fault.value:
                return False
            if not (x._c_contiguous and out._c_contiguous):
                return False
            if out.dtype is not dtype or out.shape != shape:
                return False
            source, target = x.data, out.data
            if source.device_id != device or target.device_id != device:
                return False
            arguments.input = source = source.ptr
            arguments.output = target = target.ptr
            if -output_bytes < target - source < input_bytes and target - source != in_place:
                return False
            stream = current_stream(device).ptr
            if stream != order.settled:
                return False
            if translation:
                arguments.input_translation = translation(source)
                arguments.output_translation = translation(target)
            arguments.number = journal.current
            config.stream = stream
            # A launch fails in a thread whose device is not ours. The full path sets it.
            return not fire()

        return shortcut
