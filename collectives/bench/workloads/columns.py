"""The kind of array "column": a call's input and output as columns of one grid, like a halo."""

from typing import Any

import numpy as np

from collectives.bench.workloads.operands import POISON, Operands, Slot
from collectives.bench.workloads.reference import count_wrong, input_pattern
from collectives.bench.workloads.workload import Problem

COLUMN = "column"
#: From four bytes up, each element then has a cache line to itself.
GRID_WIDTH = 16
_EDGE, _HALO = 1, 0


def column_obstacle(problem: Problem) -> str | None:
    if problem.spec.is_uneven or problem.shape != problem.result_shape:
        return "columns are for calls of even counts whose result is as long as their input"
    return None


class ColumnOperands(Operands):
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
