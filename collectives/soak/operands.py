"""The data of one step. An array of data has a row for each version."""

import random
from typing import TYPE_CHECKING, Any

import numpy as np

from collectives.api.experts import MoeAllToAll
from collectives.api.group import Group
from collectives.soak.buffers import VERSIONS, CheckedBuffer

if TYPE_CHECKING:
    from collectives.soak.script import SoakStep


class SoakOperands:
    """What is drawn is the same on all members. Where an array lies is each rank's own choice."""

    def __init__(
        self,
        step: "SoakStep",
        index: int,
        group: Group,
        buffer: CheckedBuffer,
        luck: random.Random,
        moes: dict[object, MoeAllToAll],
    ) -> None:
        """`moes` are those that earlier steps have made."""
        self._moes, self._algorithm = moes, step.algorithm
        self.group, self.me, self.size = group, group.rank, group.size
        self.elements, self.op, self._dtype = step.elements, step.op, step.dtype
        self._index, self._buffer, self._own_luck = index, buffer, luck
        self._shared_luck = np.random.default_rng(step.seed)
        self.root = step.seed % self.size

    def draw(self, elements: int, dtype: np.dtype | None = None) -> np.ndarray:
        """By position, version and element. Sums are exact in any order."""
        most = 255 if self.op == "xor" else max(1, 255 // self.size)
        shape = self.size, VERSIONS, elements
        values = self._shared_luck.integers(most, size=shape, dtype=np.uint8, endpoint=True)
        return values.astype(self._dtype if dtype is None else dtype)

    def counts(self, uneven: bool) -> list[int]:
        even = max(1, self.elements // self.size)
        if uneven:
            return self._shared_luck.integers(even, size=self.size, endpoint=True).tolist()
        return [even] * self.size

    def moe_all_to_all(self, **options: Any) -> MoeAllToAll:
        if (key := (self.group, self._algorithm, *options.values())) not in self._moes:
            self._moes[key] = self.group.moe_all_to_all(**options, algorithm=self._algorithm)
        return self._moes[key]

    def reduced(self, data: np.ndarray) -> np.ndarray:
        return (np.bitwise_xor if self.op == "xor" else np.add).reduce(data)

    def placed(self, before: np.ndarray, after: np.ndarray) -> Any:
        is_aligned = self._own_luck.random() < 0.8
        return self._buffer.place(before, after, self._index, is_aligned=is_aligned)

    def given(self, values: np.ndarray) -> Any:
        return self.placed(values, values)

    def result(self, values: np.ndarray) -> Any:
        """It starts with every bit wrong."""
        values = np.ascontiguousarray(values)
        return self.placed((~values.view(np.uint8)).view(values.dtype), values)

    def perhaps_in_place(self, given: np.ndarray, result: np.ndarray) -> tuple[Any, Any]:
        if self._own_luck.random() < 0.5:
            return (self.placed(given, result),) * 2
        return self.given(given), self.result(result)
