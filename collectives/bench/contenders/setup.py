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
from collectives.bench.workloads.operands import Operands, Slot
from collectives.bench.workloads.workload import Problem, Workload

NEW_RESULT, NON_BLOCKING, PYTHON_FLOAT = "new-result", "non-blocking", "python-float"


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

    def turns(self) -> list[tuple[Problem, Slot]]:
        """Return the calls that a round goes through. The last is `problem` on the last slot."""
        problems = self.workload.successive_problems(self.problem.ranks, self.group.rank)
        slots = self.operands.slots
        length = max(len(problems), len(slots))
        return [(problems[i % len(problems)], slots[i % len(slots)]) for i in range(-length, 0)]

    def prepared(
        self, calls: Sequence[Action], result: Any, describe: Callable[[], Columns]
    ) -> Prepared:
        """Take a call for each of the turns.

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

        write_slot = operands.rewriter(WARM_DRAW)

        def rewrite(turn: int) -> None:
            """Turns may outnumber slots, and the last is on the last slot."""
            write_slot((turn - len(calls)) % len(operands.slots))

        subject, repeats = Subject(calls, rewrite=rewrite), CHECKED_CALLS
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


def on_a_float(reduce: Callable[[float], float], slot: Slot) -> Callable[..., None]:
    """Pass the input's one element as a Python float, and keep the result to be checked."""
    x: Any = memoryview(slot.input)
    y: Any = memoryview(slot.output)

    def call() -> None:
        y[0] = reduce(x[0])

    return call


def in_pairs(
    collective: str,
    send: Callable[[Any, int], object],
    recv: Callable[[Any, int], object],
    x: Any,
    y: Any,
    position: int,
) -> Callable[..., object]:
    """An even position sends to the next one, which in a round trip answers with its own `x`."""
    partner = position ^ 1
    if collective == "send":
        return (lambda out=y: recv(out, partner)) if position % 2 else lambda _=y: send(x, partner)

    def ask(out: Any = y) -> None:
        send(x, partner)
        recv(out, partner)

    def answer(out: Any = y) -> None:
        recv(out, partner)
        send(x, partner)

    return answer if position % 2 else ask
