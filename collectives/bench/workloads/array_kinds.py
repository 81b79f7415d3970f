"""The values of `arrays`: which calls each kind can serve, and its operands."""

from typing import Any

import numpy as np

from collectives.bench.harness.arrays import ArrayLibrary
from collectives.bench.harness.devices import Device
from collectives.bench.workloads.columns import COLUMN, ColumnOperands, column_obstacle
from collectives.bench.workloads.lists import ListOperands, list_length, list_obstacle
from collectives.bench.workloads.operands import Layout, Operands
from collectives.bench.workloads.workload import Problem

#: Each is one array with no gaps, so that all sizes can be laid out in one block of memory.
DENSE_KINDS = ("ordinary", "group.empty", "tensor")


def kind_obstacle(kind: str, problem: Problem, in_place: bool) -> str | None:
    if length := list_length(kind):
        return list_obstacle(problem, length, in_place)
    return column_obstacle(problem) if kind == COLUMN else None


def make_operands(
    kind: str, device: Device, layout: Layout, memory: Any, group: Any, library: ArrayLibrary
) -> Operands:
    """`memory` is the block of a dense kind. The others allocate their own."""
    if kind in DENSE_KINDS:
        return Operands(device, layout, memory, group, library)
    unused = library.allocator((1,), np.dtype(np.uint8))()
    if length := list_length(kind):
        return ListOperands(device, layout, unused, group, library, length)
    return ColumnOperands(device, layout, unused, group, library)
