"""Lets a thunk that needs dense, separate arrays take windows and any other array."""

import bisect
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from collectives_runtime.memory.foreign import Array, is_foreign
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.tensors import mark_written
from collectives_runtime.memory.windows import MAX_SHIFTS, Region, owner_of
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import FusedReduction, Routing, View

from .thunks import FunctionThunk, Thunk


class Pairing(NamedTuple):
    """What a thunk wants of an input, and of the output at the same index."""

    #: They put each in the thunk's order.
    input_view: View | None = None
    output_view: View | None = None
    #: Bytes from the input to the output, in the one way in which the two may overlap.
    in_place_offset: int | None = None


def pairings_of(call: Call, routing: Routing, position: int) -> list[Pairing]:
    if isinstance(routing, FusedReduction):
        in_place = map(routing.epilogue.may_overwrite, range(len(call.operands)))
        return [Pairing(in_place_offset=0 if allowed else None) for allowed in in_place]
    offset = routing.in_place_offset(position)
    in_bytes = None if offset is None else offset * call.operand.dtype.itemsize
    return [Pairing(*call.spec.flat_views(call, position), in_bytes)]


class Spans:
    """Ranges of addresses."""

    def __init__(self, bounds: Iterable[tuple[int, int]]) -> None:
        ordered = sorted(span for span in bounds if span[0] < span[1])
        self._lows = [low for low, _ in ordered]
        self._highs = sorted(high for _, high in ordered)

    def meets(self, low: int, high: int) -> int:
        """How many of them overlap this one."""
        begun, ended = bisect.bisect_left(self._lows, high), bisect.bisect_right(self._highs, low)
        return begun - ended if low < high else 0


class AddressComputationThunk(Thunk):
    """A contiguous window at host offsets is handed on as a view. Anything else goes through
    scratch memory, by copies that read device offsets on the device."""

    follows_device_offsets = True

    def __init__(
        self,
        inner: Thunk,
        memory: Memory,
        pairings: Sequence[Pairing] = (),
        *,
        overwrites_out: bool = True,
    ) -> None:
        """Unless `inner` `overwrites_out` whole, a staged output starts as the real one's copy."""
        self.inner, self._memory, self._overwrites_out = inner, memory, overwrites_out
        self.pairings = pairings
        self._has_views = any(p.input_view or p.output_view for p in pairings)
        self.blocks_host, self.meets_on_host = inner.blocks_host, inner.meets_on_host
        self.native = None if self._has_views else inner.native

    def begin(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Request | None:
        if self._is_one_dense_array(inputs, outputs):
            return self.inner.begin(inputs, outputs)
        return super().begin(inputs, outputs)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        memory = self._memory
        if self._is_one_dense_array(inputs, outputs):
            self.inner.launch(inputs, outputs, stream)
            return
        if self._has_views:
            inputs = _viewed(inputs, [pairing.input_view for pairing in self.pairings])
            outputs = _viewed(outputs, [pairing.output_view for pairing in self.pairings])
        bounds = list(map(memory.bounds, outputs))
        written = Spans(bounds)
        # A target's own offsets must outlive the writes.
        direct = [self._fits(t) and not self._has_start_in(t, written) for t in outputs]
        if False in direct:
            written_early = Spans(b for b, early in zip(bounds, direct, strict=True) if early)
        else:
            written_early = written
        staged = [
            not self._fits(source)
            or self._has_start_in(source, written_early)
            or written_early.meets(*memory.bounds(source))
            > (direct[index : index + 1] == [True] and self._is_in_place(index, source, outputs))
            for index, source in enumerate(inputs)
        ]
        if False not in direct and True not in staged:
            self.inner.launch(inputs, outputs, stream)
            return

        with ExitStack() as leases:

            def spare(like: Array, *, filled_from: Any = None) -> Array:
                array = leases.enter_context(memory.scratch(like.shape, like.dtype))
                if filled_from is not None:
                    memory.kernels.copy(array, filled_from)
                return array

            inputs = [
                Region(spare(source.view, filled_from=source)) if stage else source
                for source, stage in zip(inputs, staged, strict=True)
            ]
            targets, copies = list(outputs), []
            for index, (view, shifts) in enumerate(outputs):
                if not direct[index]:
                    if self._has_start_in(outputs[index], written):
                        kept = (
                            s._replace(start=spare(s.start, filled_from=s.start)) for s in shifts
                        )
                        shifts = tuple(kept)
                    target = Region(view, shifts)
                    result = spare(view, filled_from=None if self._overwrites_out else target)
                    targets[index] = Region(result)
                    copies.append((target, result))
            self.inner.launch(inputs, targets, stream)
            for target, result in copies:
                memory.kernels.copy(target, result)

    def _is_one_dense_array(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> bool:
        """Which overlaps nothing."""
        if len(inputs) + len(outputs) != 1 or self._has_views:
            return False
        (region,) = inputs or outputs
        return not region.shifts and self._memory.is_dense(region.view)

    def _fits(self, region: Region) -> bool:
        most_shifts = MAX_SHIFTS if self.inner.follows_device_offsets else 0
        return len(region.shifts) <= most_shifts and self._memory.is_dense(region.view)

    def _has_start_in(self, region: Region, spans: Spans) -> bool:
        starts = (self._memory.address(shift.start) for shift in region.shifts)
        return any(spans.meets(start, start + 1) for start in starts)

    def _is_in_place(self, index: int, source: Region, outputs: Sequence[Region]) -> bool:
        if index >= len(self.pairings) or self.pairings[index].in_place_offset is None:
            return False
        address, target = self._memory.address, outputs[index]
        source_shifts, target_shifts = (
            [(address(s.start), s.start.dtype, s.limit, s.stride) for s in region.shifts]
            for region in (source, target)
        )
        distance = address(target.view) - address(source.view)
        return distance == self.pairings[index].in_place_offset and source_shifts == target_shifts


def _viewed(regions: Sequence[Region], views: Sequence[View | None]) -> list[Region]:
    return [
        Region(view(region.view), region.shifts) if view else region
        for region, view in zip(regions, views, strict=False)
    ]


def on_any_arrays(
    function: Callable[..., Any], memory: Memory, *, overwrites_out: bool = False
) -> Callable[..., None]:
    """`function(*inputs, out=)`, which needs dense, separate arrays, as one that takes any."""
    thunk = AddressComputationThunk(FunctionThunk(function), memory, overwrites_out=overwrites_out)

    def run(*inputs: Any, out: Any) -> None:
        operands = (*inputs, out)
        with memory.streams.scope(operands):
            sources = [memory.locate(x, "an input") for x in inputs]
            target = memory.locate(out, "out", written=True)
            mark_written(owner_of(out))
            thunk.launch(sources, [target], memory.streams.current())
            # CuPy and PyTorch reuse memory in the stream's order, and other libraries at once.
            if any(is_foreign(owner_of(operand)) for operand in operands):
                memory.streams.checkpoint((sources, target), target.view.nbytes)

    return run
