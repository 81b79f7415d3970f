"""Seeded programs of one all-reduce and arithmetic on its rows, which all fuses with it."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import collectives as cc
from collectives import ops
from collectives.programs.planning import plan_program
from collectives.programs.target import Target

FLOATS = [np.dtype(t) for t in (np.float32, ml_dtypes.bfloat16, np.float16, np.float64)]
WIDTHS = (4096, 7, 576, 1000, 1, 24, 9000, 129, 8192, 64, 5003)
LEADING = ((), (1,), (3,), (2, 3), (17,))

# All of these are exactly rounded, so a floor or a compare may follow any of them.
UNARY = (
    lambda x: -x,
    abs,
    ops.sign,
    ops.rint,
    lambda x: ops.floor(x * 3.3),
    lambda x: ops.ceil(x / 3),
    lambda x: ops.sqrt(abs(x)),
    lambda x: ops.maximum(x, 0),
    lambda x: ((x * 5).astype(np.int8) * 3 ^ 5).astype(x.dtype),
)
BINARY = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: ops.clip(a * b, -60, 60),
    lambda a, b: a / (abs(b) + 1),
    ops.minimum,
    lambda a, b: ops.where((a > b) | (a == 0), a, b * 0.5),
)
REDUCTIONS = (
    lambda x: x.max(-1, keepdims=True),
    lambda x: x.min(-1, keepdims=True),
    # Small whole numbers add up exactly in any order.
    lambda x: ops.clip(ops.rint(x), -6, 6).sum(-1, keepdims=True) / 64,
)
# Only a result follows these.
INEXACT = (
    ops.tanh,
    ops.sigmoid,
    ops.erf,
    lambda x: ops.exp(-abs(x)),
    lambda x: ops.log1p(abs(x)),
    lambda x: x * ops.rsqrt((x * x).mean(-1, keepdims=True) + 0.25),
)


class RandomEpilogue(NamedTuple):
    program: cc.Program
    #: By rank. The terms of the all-reduce add up exactly.
    arguments: list[list[np.ndarray]]
    #: For each result, relative and absolute. Most are 0.
    tolerances: list[float]


def random_epilogue(seed, ranks, length=8):
    """The arithmetic depends on the seed alone."""
    rng, data = np.random.default_rng(seed).spawn(2)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    dtype, leading, width = FLOATS[seed % 7 % 4], pick(LEADING), WIDTHS[seed % len(WIDTHS)]
    forms = (*leading, width), (width,), (*leading, 1), ()
    types = [(dtype, forms[0])]
    types += [(pick((dtype, *FLOATS[:3])), pick(forms)) for _ in range(rng.integers(6))]
    tolerances = []

    def function(x, *sides):
        values = [ops.all_reduce(x, op=pick(("sum", "sum", "sum", "max", "min"))) * 0.75]
        unread = list(sides)
        for _ in range(length):
            last, kind = values[-1], rng.random()
            if kind < 0.25:
                values.append(pick(UNARY)(last))
                continue
            if kind < 0.35:
                values.append(last.astype(pick(FLOATS[:3])))
                continue
            if kind < 0.6:
                values.append(other := pick(REDUCTIONS)(last))
            else:
                other = unread.pop() if unread else pick(values)
            values.append(pick(BINARY)(last, other.astype(last.dtype)))
        earlier = rng.choice(len(values) - 1, rng.integers(4), replace=False)
        results = [values[-1], *(values[at] for at in earlier)]
        if rng.random() < 0.4:
            results.append((values[-1] * 9).astype(pick((np.int8, np.uint8, np.int32))))
        if rng.random() < 0.2:
            results.append(pick(values) > 0)
        tolerances.extend([0.0] * len(results))
        if rng.random() < 0.5:
            whole = pick([value for value in values if value.shape == x.shape])
            results.append(pick(INEXACT)(ops.clip(whole, -8, 8)))
            tolerances.append(max(4 * float(ml_dtypes.finfo(results[-1].dtype).eps), 1e-5))
        return tuple(results)

    arguments = [
        [np.asarray(data.integers(-31, 32, shape) / 8).astype(dtype) for dtype, shape in types]
        for _ in range(ranks)
    ]
    return RandomEpilogue(cc.trace(function, *arguments[0], ranks=ranks), arguments, tolerances)


def optimized(program):
    target = Target("cuda", cc.Topology())
    return plan_program(program, program.ranks, target, optimize=True).optimized


def epilogue_of(program):
    """The runtime's `Epilogue` of the program's one fused all-reduce."""
    (fusion,) = (x for x in optimized(program).walk() if x.opcode == "all-reduce-fusion")
    return fusion.attributes["epilogue"]
