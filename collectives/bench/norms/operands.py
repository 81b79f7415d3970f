"""The arrays of an all-reduce with a residual add and RMSNorm, and the results that they must give.

A few distinct rows repeat, so that a large shape costs the host little arithmetic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from collectives.bench.harness.devices import tile
from collectives.bench.harness.job import Job
from collectives_runtime.memory.interface import as_bytes

EPS = 1e-6
# Prime, so that no grid's stride takes a row to its own copy.
_DISTINCT_ROWS = 13
_LARGEST_HALF = 15
# A float32 sum of squares depends on its order.
_LEAST_TOLERANCE = 2.0**-16


@dataclass(frozen=True)
class NormProblem:
    rows: int
    width: int
    dtype: np.dtype
    #: The kind of `x` and `normed`.
    arrays: str = "ordinary"

    @property
    def nbytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize

    @property
    def label(self) -> str:
        return f"{self.rows}x{self.width} {self.dtype.name.replace('float', 'f')}"

    def view(self, memory: Any) -> Any:
        return memory.view(self.dtype).reshape(self.rows, self.width)


class NormOperands(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    normed: Any
    summed: Any


class NormData:
    """One rank's inputs on the device, and the results in float64 on the host."""

    def __init__(self, job: Job, problem: NormProblem) -> None:
        self._job, self._problem = job, problem
        random, ranks = np.random.default_rng(0), job.world.size
        # Whole numbers whose sums are exact in any order. Each row has a power of two of its own
        # as a factor, so that another row's norm gives a wrong result.
        exact = 2 ** (ml_dtypes.finfo(problem.dtype).nmant + 1)
        peak = max(1, min(_LARGEST_HALF, exact // (2 * ranks + 1)))
        rows = min(problem.rows, _DISTINCT_ROWS)
        whole = random.integers(-peak, peak, (ranks + 1, rows, problem.width), endpoint=True)
        *halves, residual = whole * 0.5 ** np.arange(rows)[:, None]
        weight = random.uniform(0.5, 1.5, problem.width).astype(problem.dtype)

        self._summed = summed = 2 * sum(halves) + residual
        mean_square = np.mean(summed**2, axis=-1, keepdims=True)
        self._normed = summed / np.sqrt(mean_square + EPS) * weight.astype(np.float64)
        self._right_half, self._decoy = (self._tiled(s * halves[job.world.rank]) for s in (1, -1))
        #: Half of the input that was loaded last.
        self.half = self._empty()
        self._residual, self._poison = self._tiled(residual), self._tiled(np.array([np.nan]))
        self._weight = job.device.xp.empty(problem.width, problem.dtype)
        tile(job.device, as_bytes(self._weight), weight)

    @contextmanager
    def operands(self) -> Iterator[NormOperands]:
        """Collective. `x` is left to be written."""
        problem, world = self._problem, self._job.world
        is_mapped = problem.arrays == "group.empty"
        empty = world.empty if is_mapped else world.xp.empty
        memories = [empty(problem.nbytes, np.uint8) for _ in range(2)]
        x, normed = map(problem.view, memories)
        yield NormOperands(x, self._residual, self._weight, normed, self._empty())
        # Not after an error: freeing is collective, and closing the group frees them anyway.
        for memory in memories if is_mapped else ():
            world.free(memory)

    def load(self, operands: NormOperands, *, is_decoy: bool) -> None:
        """Set `half`, and poison the results. A decoy is an input that gives other results."""
        copy = self._job.device.xp.copyto
        copy(as_bytes(self.half), as_bytes(self._decoy if is_decoy else self._right_half))
        for result in (operands.normed, operands.summed):
            copy(as_bytes(result), as_bytes(self._poison))

    def count_wrong(self, operands: NormOperands) -> int:
        """`summed` must be exact, and `normed` within a unit in its last place."""
        tolerance = max(float(ml_dtypes.finfo(self._problem.dtype).eps), _LEAST_TOLERANCE)
        wrong = self._count_wrong(operands.summed, self._summed, 0.0)
        return wrong + self._count_wrong(operands.normed, self._normed, tolerance)

    def _count_wrong(self, result: Any, expected: np.ndarray, tolerance: float) -> int:
        found = self._problem.view(self._job.device.download(as_bytes(result)))
        wrong_by_content: dict[bytes, int] = {}
        total = 0
        for first in range(0, len(found), len(expected)):
            part = found[first : first + len(expected)]
            if (content := part.tobytes()) not in wrong_by_content:
                wanted = expected[: len(part)]
                is_right = np.abs(part.astype(np.float32) - wanted) <= tolerance * np.abs(wanted)
                wrong_by_content[content] = int(np.count_nonzero(~is_right))
            total += wrong_by_content[content]
        return total

    def _empty(self) -> Any:
        return self._problem.view(self._job.device.xp.empty(self._problem.nbytes, np.uint8))

    def _tiled(self, values: np.ndarray) -> Any:
        array = self._empty()
        tile(self._job.device, as_bytes(array), values.astype(self._problem.dtype).reshape(-1))
        return array
