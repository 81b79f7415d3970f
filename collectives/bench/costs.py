"""The key `max_cost`: how much longer than its baseline a contender may take, and the verdict.

The two take short turns, so each round is a pair that shares the machine's state of the moment.
A new model or new buffers can be faster by themselves, however long they are timed. So the rounds
come in repeats, each prepared anew, and the margin is taken from how the repeats differ.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collectives.bench.case import Benchmark
from collectives.bench.harness.timing import REPEATS
from collectives.bench.results.labels import distinct_labels, size_label
from collectives.bench.results.schema import Row
from collectives.bench.results.summary import rivals_of

# Student's t for 95% on both sides, with one degree of freedom fewer than there are repeats.
_STUDENT = {8: 2.365}[REPEATS]
# Of the pairs, at each end. One stall of the machine would otherwise outweigh all the rest.
_TRIMMED = 0.1


def with_costs(rows: Sequence[Row], benchmark: Benchmark) -> list[Row]:
    if benchmark.max_cost is None:
        return list(rows)
    rivals = rivals_of(rows, benchmark.baselines)
    return [_with_cost(row, *found.values()) for row, found in zip(rows, rivals, strict=True)]


def _with_cost(row: Row, rival: Row | None = None) -> Row:
    if rival is None:
        return row
    ratio, margin = paired_ratio(row.rounds_us, rival.rounds_us, row.repeats)
    return replace(row, time_ratio=ratio, time_ratio_margin=margin)


def paired_ratio(
    ours: Sequence[float], theirs: Sequence[float], repeats: Sequence[int]
) -> tuple[float, float]:
    """Return the ratio of two contenders' rounds, and half of its 95% confidence interval.

    That is the jackknife's, which leaves out one repeat at a time.
    """
    logarithms = np.log(np.divide(ours, theirs))
    repeat_of = np.repeat(range(REPEATS), repeats)
    without = [_trimmed_mean(logarithms[repeat_of != each]) for each in range(REPEATS)]
    ratio = math.exp(_trimmed_mean(logarithms))
    return ratio, ratio * _STUDENT * math.sqrt((REPEATS - 1) * np.var(without))


def _trimmed_mean(values: np.ndarray) -> float:
    cut = int(_TRIMMED * len(values))
    return float(np.sort(values)[cut : len(values) - cut].mean())


def judge_costs(rows: Sequence[Row], benchmark: Benchmark) -> tuple[list[str], list[str]]:
    """Return a sentence on each cost of a case, and why the case does not pass."""
    case, limit = benchmark.case.name, benchmark.max_cost
    assert limit is not None
    rows = [row for row in rows if row.case == case]
    remarks, outcomes = [], []
    rivals = rivals_of(rows, benchmark.baselines)
    for row, label, found in zip(rows, distinct_labels(rows), rivals, strict=True):
        for name, rival in found.items():
            assert row.time_ratio is not None and row.time_ratio_margin is not None
            cost, margin = row.time_ratio - 1, row.time_ratio_margin
            if row.is_busy or rival.is_busy:
                outcomes.append("not judged on a busy host")
            elif abs(cost - limit) < margin:
                outcomes.append(f"too noisy to tell from {limit * 100:g}%; raise `seconds`")
            else:
                outcomes.append(f"over {limit * 100:g}%" if cost > limit else "")
            remarks.append(
                f"{case}, {size_label(row)}: {label} costs {cost:+.2%} ± {margin:.2%} over {name}, "
                f"with 95% confidence from {sum(row.repeats)} pairs of turns: "
                f"{outcomes[-1] or f'within {limit * 100:g}%'}. Other threads woke "
                f"{row.wakeups:,.0f} times a second, against {rival.wakeups:,.0f}."
            )
    # Each row of the baseline must have a partner, and each other row a baseline.
    partners = {id(rival) for found in rivals for rival in found.values()}
    if not rows or any(row.time_ratio is None and id(row) not in partners for row in rows):
        outcomes.append("missing, since a contender was skipped or wrong")
    return remarks, [f"{case}: a cost is {each}." for each in dict.fromkeys(outcomes) if each]
