"""The kind of array "list of N": a call's data as many arrays, each allocated by itself."""

import re
from itertools import accumulate
from typing import Any

import numpy as np

from collectives.bench.harness.arrays import ArrayLibrary
from collectives.bench.harness.devices import Device
from collectives.bench.workloads.counts import list_lengths
from collectives.bench.workloads.operands import Layout, Operands, Slot
from collectives.bench.workloads.reference import count_wrong, input_pattern
from collectives.bench.workloads.workload import Problem


def list_length(kind: str) -> int | None:
    """
    >>> list_length("list of 75"), list_length("ordinary")
    (75, None)
    """
    match = re.fullmatch(r"list[-_ ]*of[-_ ]*(\d{1,9})", kind.lower())
    return int(match[1]) if match else None


def list_obstacle(problem: Problem, length: int, in_place: bool) -> str | None:
    """Say why the call cannot be made on so many arrays."""
    if not problem.spec.takes_lists:
        return (
            "only all_reduce, reduce_scatter, all_gather and broadcast take lists, of even counts"
        )
    if in_place and problem.shape != problem.result_shape:
        return "only all_reduce and broadcast run in place on lists"
    if problem.count < length or not all(list_lengths(problem.count, length)):
        return "small sizes would leave some of the arrays empty"
    return None


class ListOperands(Operands):
    """Each array has the same columns of every rank's piece. So the list's results, side by side,
    are the result of the call on one array."""

    def __init__(
        self,
        device: Device,
        layout: Layout,
        memory: Any,
        group: Any,
        library: ArrayLibrary,
        length: int,
    ) -> None:
        self._lengths = list_lengths(layout.problem.count, length)
        super().__init__(device, layout, memory, group, library)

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
