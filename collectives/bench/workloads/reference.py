"""Random inputs that any rank can regenerate, and the results that they must give.

Every input is a shifted repetition of one random pattern of prime length. So a GPU is filled by
a small upload and a few copies, and a rank knows its peers' data without asking for it.
"""

import math
from collections.abc import Sequence
from functools import cache

import ml_dtypes
import numpy as np

from collectives.bench.workloads.workload import Problem
from collectives_runtime.ops.numerics import reduce_in_order

_PERIOD = 65521
_RANK_SHIFT = 7919
_DRAW_SHIFT = 3571
_LARGEST_VALUE = 99


def _is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def _peak(dtype: np.dtype, ranks: int) -> int:
    """The largest magnitude whose sums are exact in any order, so that one check fits all."""
    exact = 2 ** (ml_dtypes.finfo(dtype).nmant + 1) if _is_inexact(dtype) else np.iinfo(dtype).max
    return max(1, min(_LARGEST_VALUE, exact // ranks))


@cache
def _pattern(dtype: np.dtype, op: str | None, ranks: int) -> np.ndarray:
    random = np.random.default_rng(0)
    if dtype.kind == "b":
        # Skewed, so that the result over all ranks is still true about half the time.
        rare = random.random(_PERIOD) < (0.5 if op in (None, "xor") else 1 - 0.5 ** (1 / ranks))
        return ~rare if op in ("and", "min", "prod") else rare
    if op is None or (op not in ("sum", "prod") and not _is_inexact(dtype)):
        return random.integers(256, size=_PERIOD * dtype.itemsize, dtype=np.uint8).view(dtype)
    signs = random.choice([1] if dtype.kind == "u" else [-1, 1], (2, _PERIOD))
    if op == "prod":
        return (random.choice([1, 3], _PERIOD) if dtype.kind == "u" else signs[0]).astype(dtype)
    real, imaginary = signs * random.integers(1, _peak(dtype, ranks), (2, _PERIOD), endpoint=True)
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def input_pattern(problem: Problem, rank: int, draw: int) -> np.ndarray:
    """Return what the input of a world rank repeats. Each `draw` gives other data."""
    pattern = _pattern(problem.dtype, problem.op, problem.ranks)
    return np.roll(pattern, -(rank * _RANK_SHIFT + draw * _DRAW_SHIFT))


def calls_before_overflow(problem: Problem) -> int | None:
    """Say how often a sum may run on its own result and stay finite, if there is a limit."""
    if problem.op != "sum" or problem.ranks == 1 or not _is_inexact(problem.dtype):
        return None
    room = float(ml_dtypes.finfo(problem.dtype).max) / _peak(problem.dtype, problem.ranks)
    return max(1, int(math.log(room, problem.ranks)))


def expected_result(
    problem: Problem, members: tuple[int, ...], position: int, draw: int
) -> np.ndarray | None:
    """Return the result at `position` in a group of world ranks, or None if it gets none."""
    if not problem.roles(position)[1]:
        return None
    shape, options = problem.shape, problem.options

    def pattern(source: int) -> np.ndarray:
        return input_pattern(problem, members[source], draw)

    def whole(repeated: np.ndarray) -> np.ndarray:
        return np.resize(repeated, shape)

    def rows(repeated: np.ndarray, first: int, count: int) -> np.ndarray:
        return np.resize(np.roll(repeated, -first * math.prod(shape[1:])), (count, *shape[1:]))

    def piece(repeated: np.ndarray, axis: int, counts: Sequence[int] | None = None) -> np.ndarray:
        if axis != 0:
            return np.split(whole(repeated), problem.ranks, axis)[position].copy()
        counts = counts or [shape[0] // problem.ranks] * problem.ranks
        return rows(repeated, sum(counts[:position]), counts[position])

    def reduced(sources: range) -> np.ndarray:
        assert problem.op is not None
        return reduce_in_order([pattern(source) for source in sources], problem.op)

    everyone, axis, counts = range(problem.ranks), options.get("axis", 0), options.get("counts")
    match problem.collective:
        case "all_reduce" | "reduce":
            return whole(reduced(everyone))
        case "scan":
            return whole(reduced(range(position + 1)))
        case "reduce_scatter":
            return piece(reduced(everyone), axis, counts)
        case "scatter":
            return piece(pattern(problem.root or 0), axis, counts)
        case "all_gather" | "gather" if counts:
            return np.concatenate([rows(pattern(s), 0, counts[s]) for s in everyone])
        case "all_gather" | "gather":
            return np.concatenate([whole(pattern(s)) for s in everyone], axis)
        case "all_to_all" | "ragged_all_to_all" if problem.routes:
            return np.concatenate([piece(pattern(s), 0, problem.routes[s]) for s in everyone])
        case "sendrecv":
            return whole(pattern((position - 1) % problem.ranks))
        case "send" | "round_trip":
            return whole(pattern(position ^ 1))
        case "all_to_all":
            pieces = [piece(pattern(source), options.get("split_axis", 0)) for source in everyone]
            return np.concatenate(pieces, options.get("concat_axis", 0))
        case "broadcast":
            return whole(pattern(problem.root or 0))
        case "permute":
            sources = [source for source, target in options["pairs"] if target == position]
            return whole(pattern(sources[0])) if sources else np.zeros(shape, problem.dtype)
        case _:  # all_gather_slice, of one whole shard
            return whole(pattern(options["offsets"][position] // shape[0]))


def count_wrong(problem: Problem, result: np.ndarray, expected: np.ndarray) -> int:
    """Count the wrong elements in `result`, which is given as bytes."""
    wanted = expected.reshape(-1).view(np.uint8)
    word = f"u{math.gcd(wanted.size, 8)}"
    if np.array_equal(result.view(word), wanted.view(word)):
        return 0
    if problem.op is None or not _is_inexact(problem.dtype):
        differs = (result != wanted).reshape(-1, problem.dtype.itemsize)
        return int(np.count_nonzero(differs.any(axis=1)))
    # Zeros may differ in sign, and NCCL scales each term of an average before it adds them.
    tolerance = 0.0
    if problem.op == "avg":
        rounding = float(ml_dtypes.finfo(problem.dtype).eps) * _peak(problem.dtype, problem.ranks)
        tolerance = rounding * math.sqrt(problem.ranks)
    with np.errstate(all="ignore"):
        error = np.abs(result.view(problem.dtype) - expected.reshape(-1))
        return int(np.count_nonzero(~(error <= tolerance)))
