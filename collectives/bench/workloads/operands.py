"""Inputs and outputs of an experiment, laid out in one reused block of memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from collectives.bench.harness.arrays import ArrayLibrary, NativeArrays
from collectives.bench.harness.devices import Device, repeat, tile
from collectives.bench.harness.timing import GRAPH_CALLS, RoundSchedule
from collectives.bench.workloads.reference import calls_before_overflow, count_wrong, input_pattern
from collectives.bench.workloads.workload import Problem
from collectives_runtime.arguments import ceil_div

_ALIGNMENT = 256
# Each slot is a set of Python objects, made for every size.
_MOST_SPREAD = 1024
POISON = 0xA5
_POISON_BLOCK = np.full(1 << 16, POISON, np.uint8)


def _aligned(nbytes: int) -> int:
    return max(1, ceil_div(nbytes, _ALIGNMENT)) * _ALIGNMENT


@dataclass(frozen=True)
class Layout:
    """Equal slots, each with one call's input and output.

    With `margins`, both lie in the middle of larger buffers, as windows do.
    """

    problem: Problem
    schedule: RoundSchedule
    cache_bytes: int
    in_place: bool
    margins: bool = False

    @cached_property
    def margin(self) -> int:
        return _aligned(self.problem.nbytes) if self.margins else 0

    @cached_property
    def input_buffer(self) -> slice:
        problem = self.problem
        nbytes = problem.nbytes if self.in_place else problem.input_count * problem.dtype.itemsize
        return slice(0, _aligned(nbytes) + 2 * self.margin)

    @cached_property
    def output_buffer(self) -> slice:
        if self.in_place:
            return self.input_buffer
        start, nbytes = (
            self.input_buffer.stop,
            self.problem.result_count * self.problem.dtype.itemsize,
        )
        return slice(start, start + _aligned(nbytes) + 2 * self.margin)

    @cached_property
    def slots(self) -> int:
        schedule = self.schedule
        reached = schedule.with_warmup(schedule.most_timed)
        spread = schedule.spread_bytes // _aligned(self.problem.nbytes)
        slots = max(1, min(reached, spread, _MOST_SPREAD))
        if schedule.rotate:
            input_bytes = max(1, self.problem.input_count * self.problem.dtype.itemsize)
            # Slots that a round cannot reach would change nothing: it starts with a cold cache.
            slots = min(reached, max(2, ceil_div(2 * self.cache_bytes, input_bytes)))
        if self._uses_per_slot:
            needed = max(3, schedule.with_warmup(schedule.calls or GRAPH_CALLS))
            slots = max(slots, ceil_div(needed, self._uses_per_slot))
        return slots

    @property
    def lifetime(self) -> int | None:
        """How many calls may run between fills before the data would overflow."""
        return self._uses_per_slot and self._uses_per_slot * self.slots

    @property
    def nbytes(self) -> int:
        return self.slots * self.output_buffer.stop

    @property
    def _uses_per_slot(self) -> int | None:
        can_overflow = self.in_place and self.schedule.keeps_finite
        return calls_before_overflow(self.problem) if can_overflow else None


@dataclass(frozen=True)
class Slot:
    """One call's arrays, the flat buffers around them, and the element at which each starts."""

    input: Any
    output: Any
    input_buffer: Any
    output_buffer: Any
    input_start: int
    output_start: int


class Operands:
    """A layout on this rank's `memory`, which is an array of bytes from `library`."""

    def __init__(
        self, device: Device, layout: Layout, memory: Any, group: Any, library: ArrayLibrary
    ) -> None:
        self.layout, self.library = layout, library
        self._device, self._group = device, group
        self._memory = library.device_bytes(memory[: layout.nbytes])
        self._rank, self._position = group.members[group.rank], group.rank
        self.slots = [self._slot(memory, index) for index in range(layout.slots)]

    def as_native(self) -> "Operands":
        """Return the same memory as NumPy or CuPy arrays."""
        library = NativeArrays(self._device.xp)
        return Operands(self._device, self.layout, self._memory, self._group, library)

    def fill(self, draw: int) -> None:
        """Write random inputs, and poison everything else."""
        slot_bytes = self.layout.output_buffer.stop
        tile(self._device, self._memory[:slot_bytes], _POISON_BLOCK)
        pattern = input_pattern(self.layout.problem, self._rank, draw)
        tile(self._device, self.library.device_bytes(self.slots[0].input), pattern)
        repeat(self._device, self._memory, slot_bytes)

    def rewriter(self, draw: int) -> Callable[[int], None]:
        """Return what writes one slot's input anew, as the step before a collective does."""
        pattern = input_pattern(self.layout.problem, self._rank, draw)

        def rewrite(index: int) -> None:
            for array in self._input_arrays(self.slots[index]):
                tile(self._device, self.library.device_bytes(array), pattern)

        return rewrite

    def poison(self, array: Any) -> None:
        tile(self._device, self.library.device_bytes(array), _POISON_BLOCK)

    def count_wrong(self, result: Any, expected: np.ndarray | None) -> int:
        """Count wrong elements in the last slot's result, and any written in its margins."""
        problem, margin = self.layout.problem, self.layout.margin
        wrong = 0
        if expected is not None:
            wrong += count_wrong(problem, self._download(result), expected)
        if margin:
            buffer = self._download(self.slots[-1].output_buffer)
            inside = problem.nbytes if self.layout.in_place else self.slots[-1].output.nbytes
            outside = np.concatenate([buffer[:margin], buffer[margin + inside :]])
            written = (outside != POISON).reshape(-1, problem.dtype.itemsize).any(axis=1)
            wrong += int(np.count_nonzero(written))
        return wrong

    def _input_arrays(self, slot: Slot) -> list[Any]:
        return [slot.input]

    def _download(self, array: Any) -> np.ndarray:
        return self._device.download(self.library.device_bytes(array))

    def _slot(self, memory: Any, index: int) -> Slot:
        layout, problem = self.layout, self.layout.problem
        memory = memory[index * layout.output_buffer.stop :]

        def place(extent: slice, count: int, shape: tuple[int, ...]) -> tuple[Any, Any, int]:
            buffer = self.library.view(memory[extent], problem.dtype)
            start = layout.margin // problem.dtype.itemsize
            if layout.in_place and count < max(problem.input_count, problem.result_count):
                start += self._position * count  # This rank's piece of the larger array.
            return buffer[start : start + count].reshape(shape), buffer, start

        x, x_buffer, x_start = place(layout.input_buffer, problem.input_count, problem.shape)
        y, y_buffer, y_start = place(
            layout.output_buffer, problem.result_count, problem.result_shape
        )
        same = layout.in_place and problem.shape == problem.result_shape
        return Slot(x, x if same else y, x_buffer, y_buffer, x_start, y_start)
