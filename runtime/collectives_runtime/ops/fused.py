"""An all-reduce and its epilogue, as one call."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collectives_runtime.errors import ArgumentError

from .calls import ArrayInfo, Call
from .epilogues import TOTAL_TYPES, Epilogue, rms_norm
from .numerics import arithmetic_dtype, as_dtype
from .routes import FusedReduction, Routing
from .specs import AllReduce, check_call

RMS_NORM = "all_reduce_rms_norm"


@dataclass(frozen=True)
class FusedAllReduce(AllReduce):
    """Its operands are the epilogue's inputs, with this rank's term in place of the total."""

    takes_lists, has_several_results = False, True

    name: str = field()
    epilogue: Epilogue
    result_infos: tuple[ArrayInfo, ...]
    #: Tells it from other calls of this name.
    detail: str
    input_names: tuple[str, ...] = ()

    def results(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        return self.result_infos

    def routing(self, call: Call, position: int) -> Routing:
        return FusedReduction(call.group_size, call.operand.size, call.options["op"], self.epilogue)

    def operand_name(self, call: Call, side: str, index: int) -> str:
        return self.input_names[index] if side == "x" and self.input_names else f"{side}[{index}]"

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        return self.spell(call, [*map(str, call.operands), self.detail], {})


def check_fused(
    epilogue: Epilogue,
    operands: Sequence[ArrayInfo],
    results: Sequence[ArrayInfo],
    group_size: int,
    op: str,
) -> Call:
    """Of a program, whose arrays have the sizes that the epilogue needs."""
    detail = f"op={op!r}, epilogue {epilogue.digest}"
    spec = FusedAllReduce("all_reduce_fusion", epilogue, tuple(results), detail)
    return replace(check_call(spec, *operands[0], group_size, op=op), operands=tuple(operands))


def check_rms_norm(
    x: ArrayInfo, residual: ArrayInfo, weight: ArrayInfo, eps: Any, group_size: int, algorithm: Any
) -> Call:
    for name, (_, dtype) in (("x", x), ("weight", weight)):
        if as_dtype(dtype) not in TOTAL_TYPES:
            types = ", ".join(each.name for each in TOTAL_TYPES)
            raise ArgumentError(f"{name} is {dtype.name}; convert it to one of {types}")
    if not x.shape:
        raise ArgumentError("x has no axis to normalise along; reshape it to (1,)")
    if residual != x:
        raise ArgumentError(f"residual is {residual}, but x is {x}; give them one shape and type")
    if weight.shape != x.shape[-1:]:
        raise ArgumentError(f"weight is {weight}, but x is {x}; give it the shape {x.shape[-1:]}")
    largest = float(np.finfo(arithmetic_dtype(x.dtype)).max)
    is_real = isinstance(eps, numbers.Real) and not isinstance(eps, bool)
    if not (is_real and 0 <= eps <= largest):
        raise ArgumentError(f"eps must be a finite number that is not negative, not {eps!r}")
    epilogue = rms_norm(x.shape[-1], x.dtype, weight.dtype, float(eps))
    names = "x", "residual", "weight"
    spec = FusedAllReduce(RMS_NORM, epilogue, (x, x), f"eps={float(eps)!r}", names)
    return replace(check_call(spec, *x, group_size, algorithm), operands=(x, residual, weight))
