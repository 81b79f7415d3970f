"""The values of `arrays`: which calls each kind can serve, and its operands."""

import re
from itertools import accumulate
from typing import Any

import numpy as np

from collectives.bench.harness.arrays import ArrayLibrary
from collectives.bench.harness.devices import Device
from collectives.bench.workloads.counts import list_lengths
from collectives.bench.workloads.operands import POISON, Layout, Operands, Slot
from collectives.bench.workloads.reference import count_wrong, input_pattern
from collectives.bench.workloads.workload import Problem

#: Each is one array with no gaps, so that all sizes can be laid out in one block of memory.
DENSE_KINDS = ("ordinary", "group.empty", "tensor")
COLUMN = "column"
#: From four bytes up, each element then has a cache line to itself.
GRID_WIDTH = 16
_EDGE, _HALO = 1, 0


def list_length(kind: str) -> int | None:
    """
    >>> list_length("list of 75"), list_length("ordinary")
    (75, None)
    """
    match = re.fullmatch(r"list[-_ ]*of[-_ ]*(\d{1,9})", kind.lower())
    return int(match[1]) if match else None


def kind_obstacle(kind: str, problem: Problem, in_place: bool) -> str | None:
    """Say why the call cannot be made on this kind."""
    keeps_shape = problem.shape == problem.result_shape
    if kind == COLUMN and (problem.spec.is_uneven or not keeps_shape):
        return "columns are for calls of even counts whose result is as long as their input"
    if not (length := list_length(kind)):
        return None
    if not problem.spec.takes_lists:
        return (
            "only all_reduce, reduce_scatter, all_gather and broadcast take lists, of even counts"
        )
    if in_place and not keeps_shape:
        return "only all_reduce and broadcast run in place on lists"
    if problem.count < length or not all(list_lengths(problem.count, length)):
        return "small sizes would leave some of the arrays empty"
    return None


def make_operands(
    kind: str, device: Device, layout: Layout, memory: Any, group: Any, library: ArrayLibrary
) -> Operands:
    """`memory` is the block of a dense kind. The others allocate their own."""
    if kind in DENSE_KINDS:
        return Operands(device, layout, memory, group, library)
    unused = library.allocator((1,), np.dtype(np.uint8))()
    if length := list_length(kind):
        return ListOperands(length, device, layout, unused, group, library)
    return ColumnOperands(device, layout, unused, group, library)


class ListOperands(Operands):
    """A call's data as many arrays, each allocated by itself.

    Each has the same columns of every rank's piece. So the list's results, side by side, are the
    result of the call on one array.
    """

    def __init__(self, length: int, device: Device, layout: Layout, *others: Any) -> None:
        self._lengths = list_lengths(layout.problem.count, length)
        super().__init__(device, layout, *others)

    def fill(self, draw: int) -> None:
        problem = self.layout.problem
        whole = np.resize(input_pattern(problem, self._rank, draw), problem.shape)
        cuts = list(accumulate(self._lengths[:-1]))
        parts = [part.ravel() for part in np.split(whole.reshape(-1, problem.count), cuts, axis=1)]
        for slot in self.slots:
            self.poison(slot.output)
            for array, part in zip(slot.input, parts, strict=True):
                self._device.upload(self.library.device_bytes(array), part.view(np.uint8))

    def poison(self, array: Any) -> None:
        for each in array:
            super().poison(each)

    def count_wrong(self, result: Any, expected: np.ndarray | None) -> int:
        assert expected is not None  # Every call that takes lists gives each rank a result.
        problem = self.layout.problem
        pieces = problem.result_count // problem.count
        joined = np.hstack([self._download(array).reshape(pieces, -1) for array in result])
        return count_wrong(problem, joined.reshape(-1), expected)

    def _input_arrays(self, slot: Slot) -> list[Any]:
        return slot.input

    def _slot(self, memory: Any, index: int) -> Slot:
        problem = self.layout.problem

        def allocate(total: int) -> list[Any]:
            pieces = total // problem.count
            return [self.library.allocator((pieces * n,), problem.dtype)() for n in self._lengths]

        xs = allocate(problem.input_count)
        ys = xs if self.layout.in_place else allocate(problem.result_count)
        return Slot(xs, ys, None, None, 0, 0)


class ColumnOperands(Operands):
    """A call's input and output as columns of one grid, like a halo."""

    def as_native(self) -> Operands:
        return self

    def fill(self, draw: int) -> None:
        problem = self.layout.problem
        grid = np.full((problem.input_count, GRID_WIDTH, problem.dtype.itemsize), POISON, np.uint8)
        column = np.resize(input_pattern(problem, self._rank, draw), (len(grid), 1))
        grid[:, _EDGE] = column.view(np.uint8)
        for slot in self.slots:
            self._device.upload(self.library.device_bytes(slot.input_buffer), grid.reshape(-1))

    def count_wrong(self, result: Any, expected: np.ndarray | None) -> int:
        """A write to the other columns is wrong too."""
        problem = self.layout.problem
        grid = self._download(self.slots[-1].output_buffer)
        grid = grid.reshape(problem.input_count, GRID_WIDTH, problem.dtype.itemsize)
        wrong = int(np.count_nonzero((grid[:, _EDGE + 1 :] != POISON).any(axis=2)))
        if expected is not None:
            wrong += count_wrong(problem, grid[:, self._output].flatten(), expected)
        return wrong

    @property
    def _output(self) -> int:
        return _EDGE if self.layout.in_place else _HALO

    def _input_arrays(self, slot: Slot) -> list[Any]:
        return [slot.input_buffer]

    def _slot(self, memory: Any, index: int) -> Slot:
        problem = self.layout.problem
        grid = self.library.allocator((problem.input_count, GRID_WIDTH), problem.dtype)()
        return Slot(grid[:, _EDGE], grid[:, self._output], grid, grid, _EDGE, self._output)
