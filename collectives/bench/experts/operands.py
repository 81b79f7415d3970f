"""The tokens of an experts' benchmark, and the check of what comes back."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from collectives.bench.driver import Columns, Prepared
from collectives.bench.harness.devices import Action, tile
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import Subject
from collectives_runtime.memory.interface import as_bytes

#: Elements repeat with this prime period, so that no two rows are alike.
_PERIOD = 10_007


@dataclass(frozen=True)
class ExpertProblem:
    tokens: int
    width: int
    top_k: int
    experts: int
    dtype: np.dtype
    layout: str

    @property
    def nbytes(self) -> int:
        """Of one rank's tokens."""
        return self.tokens * self.width * self.dtype.itemsize

    @property
    def label(self) -> str:
        order = ", by expert" * (self.layout == "expert")
        return f"{self.tokens}x{self.width}, top-{self.top_k} of {self.experts}{order}"


class ExpertOperands(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    out: Any


class Exchange(NamedTuple):
    """One way to move tokens in the layout "rank". The experts read `inbox` and write `results`."""

    dispatch: Action
    inbox: Any
    results: Any
    combine: Action
    describe: Callable[[], Columns]


class ExpertSetup:
    """Each token picks distinct experts at random. All values are small, so sums are exact."""

    def __init__(self, job: Job, problem: ExpertProblem, cleanup: ExitStack) -> None:
        self.job, self.problem, self.cleanup = job, problem, cleanup
        rng = np.random.default_rng([job.world.rank, problem.tokens])
        scores = rng.random((problem.tokens, problem.experts))
        ids = scores.argsort(axis=1)[:, : problem.top_k].astype(np.int32)
        weights = rng.integers(1, 3, ids.shape).astype(np.float32)
        self._periods = rng.integers(-3, 4, (2, _PERIOD)).astype(problem.dtype)
        owners = ids // (problem.experts // job.world.size)
        #: By token: how many ranks it goes to, and the sum of its weights.
        self.destinations = sum((owners == rank).any(axis=1) for rank in range(job.world.size))
        self.total_weights = weights.sum(axis=1)
        xp = job.device.xp
        x, out = (xp.empty((problem.tokens, problem.width), problem.dtype) for _ in range(2))
        self.operands = ExpertOperands(x, xp.asarray(ids), xp.asarray(weights), out)

    def prepared(self, layer: Action, factors: Any, describe: Callable[[], Columns]) -> Prepared:
        """`layer` must multiply the tokens by their `factors`."""
        device, (x, *_, out) = self.job.device, self.operands

        def load(draw: int) -> None:
            tile(device, as_bytes(x), self._periods[draw % 2])
            tile(device, as_bytes(out), np.array([np.nan], out.dtype))

        def count_wrong(draw: int, returned: list[Any]) -> int:
            given = np.resize(self._periods[draw % 2].astype(np.float32), x.shape)
            given *= np.reshape(factors, (-1, 1)).astype(np.float32)
            return int((device.download(out).astype(np.float32) != given).sum())

        return Prepared(Subject([layer]), describe, count_wrong, load)
