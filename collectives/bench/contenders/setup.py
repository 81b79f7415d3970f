"""What the contenders for a single call are given, and the parts that they build it from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from collectives.bench.driver import CHECKED_CALLS, WARM_DRAW, Columns, Prepared
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import Subject
from collectives.bench.workloads.operands import Operands
from collectives.bench.workloads.workload import Problem, Workload

NEW_RESULT = "new-result"


@dataclass(frozen=True)
class RankSetup:
    """What this rank brings to one experiment, for one kind of array."""

    job: Job
    workload: Workload
    group: Any
    problem: Problem
    operands: Operands
    #: The result that a draw must give, or None if this rank gets none.
    expected: Callable[[int], np.ndarray | None]

    def prepared(
        self, calls: Sequence[Action], result: Any, describe: Callable[[], Columns]
    ) -> Prepared:
        """Take a call for each slot of the operands.

        The last of them leaves its result in `result`, or returns a new array if that is None.
        """
        operands = self.operands

        def count_wrong(draw: int, returned: list[Any]) -> int:
            if result is not None:
                return operands.count_wrong(result, self.expected(draw))
            wrong = operands.count_wrong(returned[-1], self.expected(draw))
            # The allocator hands these out again, and no later contender may find the answer there.
            for each in returned:
                if each is not None:
                    operands.poison(each)
            return wrong

        subject, repeats = Subject(calls, rewrite=operands.rewriter(WARM_DRAW)), CHECKED_CALLS
        if operands.layout.in_place:
            refill = partial(operands.fill, WARM_DRAW)
            subject, repeats = replace(subject, reset=refill, lifetime=operands.layout.lifetime), 1
        return Prepared(subject, describe, count_wrong, operands.fill, repeats)


def allocating(call: Callable[[Any], object], allocate: Callable[[], Any]) -> Action:
    """Make a call that needs an output return a new one each time."""

    def run() -> Any:
        out = allocate()
        call(out)
        return out

    return run


def round_trip(
    send: Callable[[Any, int], object],
    recv: Callable[[Any, int], object],
    x: Any,
    y: Any,
    position: int,
) -> Callable[..., None]:
    """An even position sends and then receives, and the next one answers with its own `x`."""
    partner = position ^ 1

    def ask(out: Any = y) -> None:
        send(x, partner)
        recv(out, partner)

    def answer(out: Any = y) -> None:
        recv(out, partner)
        send(x, partner)

    return answer if position % 2 else ask
