"""Expert dispatch and combine.

The exchange between ranks knows one layout: a rank's inbox has a slot for each token of each rank.
A rank sorts its inbox by expert, and weighs the experts' results, in steps of its own.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from collectives_runtime.arguments import as_int, one_of
from collectives_runtime.errors import ArgumentError

from .calls import ArrayInfo, Call, OpSpec
from .numerics import BFLOAT16, FLOAT8, FLOAT32, as_dtype
from .routes import Routing
from .row_steps import RowStep, count_by_expert, place_by_expert, scatter_rows, sum_rows

INT32 = np.dtype("int32")
_RESULT_TYPES = np.dtype("float16"), BFLOAT16, FLOAT32
#: Kernels count rows, ids, and the bytes of a row in 32 bits.
_MOST_ROWS, _MOST_HIDDEN = 2**31 - 1, 2**28

Operands = dict[str, ArrayInfo]


@dataclass(frozen=True, eq=False)
class ExpertOptions:
    """What the ranks of a `moe_all_to_all` agree on."""

    num_experts: int
    top_k: int
    max_tokens: int
    hidden: int
    dtype: np.dtype
    layout: str
    align: int
    algorithm: str
    group_size: int
    #: Of the call that made it, which tells it from others.
    number: int

    @property
    def per_rank(self) -> int:
        return self.num_experts // self.group_size

    @property
    def slots(self) -> int:
        return self.group_size * self.max_tokens

    @property
    def is_sorted(self) -> bool:
        return self.layout == "expert"

    @property
    def rows(self) -> int:
        """Of `got.tokens`, with room for any routing."""
        if not self.is_sorted:
            return self.slots
        most = self.slots * min(self.top_k, self.per_rank) + self.per_rank * (self.align - 1)
        return most - most % self.align

    @property
    def most_scale_bytes(self) -> int:
        """Of a token. They take the room that float8 leaves."""
        return max(self.hidden, 256)

    @property
    def results(self) -> ArrayInfo:
        return ArrayInfo((self.rows, self.hidden), self.dtype)

    @property
    def outbox(self) -> ArrayInfo:
        """What goes back, by slot. A sum of several experts' rows is not rounded on its way."""
        return ArrayInfo((self.slots, self.hidden), FLOAT32) if self.is_sorted else self.results

    @cached_property
    def tables(self) -> Operands:
        """What an exchange leaves besides rows."""
        choices = self.slots, self.top_k
        return {
            "inbox_ids": ArrayInfo(choices, INT32),
            "inbox_weights": ArrayInfo(choices, FLOAT32),
            # A token's slot at each position, and each slot's own number; -1 where no row travels.
            # One more row starts with its origin: a count of calls, the GPU's or the recorder's,
            # which is the same on all ranks and tells this dispatch from others.
            "went": ArrayInfo((self.max_tokens + 1, self.group_size), INT32),
            "came": ArrayInfo((self.slots, 1), INT32),
        }

    def __str__(self) -> str:
        names = "num_experts", "top_k", "max_tokens", "hidden", "dtype", "layout", "align"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def check_experts(
    *, dtype: Any, layout: Any, algorithm: Any, group_size: int, number: int, **sizes: Any
) -> ExpertOptions:
    experts = ExpertOptions(
        **{name: as_int(value, name, minimum=1) for name, value in sizes.items()},
        dtype=as_dtype(dtype),
        layout=one_of(layout, ("rank", "expert"), "layout"),
        algorithm=algorithm,
        group_size=group_size,
        number=number,
    )
    if experts.num_experts % group_size:
        raise ArgumentError(
            f"{experts.num_experts} experts do not split evenly over {group_size} ranks; "
            f"use a multiple of {group_size}"
        )
    if experts.dtype not in _RESULT_TYPES:
        raise ArgumentError(
            f"dtype is {experts.dtype}; use float16, bfloat16 or float32. It is that of the "
            "results, also where float8 is dispatched"
        )
    if experts.align > 1 and not experts.is_sorted:
        raise ArgumentError("align places each expert's rows; drop it, or pass layout='expert'")
    most = max(experts.rows, experts.slots * experts.top_k, experts.num_experts)
    if most > _MOST_ROWS or experts.hidden > _MOST_HIDDEN:
        raise ArgumentError(f"{experts} is too large for 32-bit indices; ask for less")
    return experts


class OwnStep(NamedTuple):
    step: RowStep
    #: Its arrays, as indices in the call's inputs and then its results.
    operands: tuple[int, ...]


class TokenRouting(Routing):
    """Rows go where their experts are, or come back and are added. So it has no `link`."""

    def __init__(self, spec: "ExpertSpec", counts: tuple[int, int]) -> None:
        """The exchange takes so many `counts` of the call's first inputs and results."""
        super().__init__(spec.experts.group_size, 0, lambda source, target: None, clears=False)
        self.experts, self.returns, self.counts = spec.experts, spec.returns, counts
        self.is_backward = isinstance(spec, ExpertDispatch) and spec.is_backward
        self.row_bytes = [row.nbytes for row in spec.rows]


@dataclass(frozen=True)
class ExpertSpec(OpSpec):
    """Calls with equal specs differ only in their number of tokens, and no thunk depends on that.
    Their results are the buffers of a `moe_all_to_all`, of which peers map the first ones.

    A call that takes a `went` mixes its origin into the fingerprint when it runs. So ranks that
    follow different dispatches have a mismatch."""

    is_uneven = routes_tokens = fans_out = has_several_results = needs_out = True
    returns: ClassVar[bool]

    experts: ExpertOptions
    #: What a token has on the wire: its row, and any scales.
    rows: tuple[ArrayInfo, ...]

    @abstractmethod
    def names(self, side: str) -> Sequence[str]:
        """Of the operands on the side "x" or "out"."""

    @abstractmethod
    def own_steps(self, call: Call, position: int) -> list[OwnStep]:
        """They follow a dispatch's exchange, and precede a combine's."""

    def operand_name(self, call: Call, side: str, index: int) -> str:
        return self.names(side)[index]

    def signature(self, call: Call) -> str:
        return self._spelled(call, self.rows)

    def _step(
        self, call: Call, function: Callable[..., None], names: str, *numbers: int
    ) -> OwnStep:
        indices = tuple(map([*self.names("x"), *self.names("out")].index, names.split()))
        operands = *call.operands, *call.results(0)
        return OwnStep(RowStep(function, tuple(operands[at] for at in indices), numbers), indices)

    def _spelled(self, call: Call, arrays: Sequence[object]) -> str:
        maker = f"moe_all_to_all of call {self.experts.number}"
        return self.spell(call, [*map(str, arrays), maker], {})


@dataclass(frozen=True)
class ExpertDispatch(ExpertSpec):
    name, returns = "dispatch", False
    INPUTS = "x", "expert_ids", "weights", "scales"

    id_bytes: int
    #: Whether it is a combine's backward, which takes that one's `went` in the place of scales.
    is_backward: bool

    @cached_property
    def buffers(self) -> Operands:
        """Its results, in order."""

        def with_rows(kind: str, count: int) -> Operands:
            infos = (ArrayInfo((count, *shape), dtype) for shape, dtype in self.rows)
            return dict(zip((kind, kind + "_scales"), infos, strict=False))

        experts, by_expert = self.experts, ArrayInfo((self.experts.per_rank,), INT32)
        buffers = experts.tables | with_rows("inbox", experts.slots)
        if experts.is_sorted:
            buffers |= {"places": buffers["inbox_ids"], "counts": by_expert, "offsets": by_expert}
            buffers |= with_rows("sorted", experts.rows)
        return buffers

    def names(self, side: str) -> Sequence[str]:
        if side == "out":
            return tuple(self.buffers)
        return self.INPUTS[: 2 + len(self.rows)] + ("got.went",) * self.is_backward

    def results(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        return tuple(self.buffers.values())

    def routing(self, call: Call, position: int) -> TokenRouting:
        return TokenRouting(self, (len(call.operands), len(self.experts.tables) + len(self.rows)))

    def own_steps(self, call: Call, position: int) -> list[OwnStep]:
        if not self.experts.is_sorted:
            return []
        first, align = position * self.experts.per_rank, self.experts.align
        copies = "inbox places sorted", "inbox_scales places sorted_scales"
        return [
            self._step(call, count_by_expert, "inbox_ids counts", first),
            self._step(call, place_by_expert, "inbox_ids counts offsets places", first, align),
            *(self._step(call, scatter_rows, names) for names in copies[: len(self.rows)]),
        ]

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        return self._spelled(call, [call.operand, *call.operands[3 : 2 + len(self.rows)]])


@dataclass(frozen=True)
class ExpertCombine(ExpertSpec):
    name, returns = "combine", True

    #: Whether the experts have written their results in the outbox, so that they are no input.
    is_in_place: bool

    def names(self, side: str) -> Sequence[str]:
        if side == "out":
            return "got.results", "out"
        names = "went", "came", "results", "places", "inbox_weights"
        return names if self.experts.is_sorted else names[: 2 if self.is_in_place else 3]

    def results(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        experts = self.experts
        return experts.outbox, ArrayInfo((call.options["tokens"], experts.hidden), experts.dtype)

    def routing(self, call: Call, position: int) -> TokenRouting:
        return TokenRouting(self, (2, 2))

    def own_steps(self, call: Call, position: int) -> list[OwnStep]:
        if self.experts.is_sorted:
            return [self._step(call, sum_rows, "results places inbox_weights got.results")]
        if self.is_in_place:
            return []
        return [self._step(call, scatter_rows, "results came got.results")]

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        return self._spelled(call, call.results(0)[1:])


def check_dispatch(
    experts: ExpertOptions, inputs: Sequence[ArrayInfo], is_backward: bool = False
) -> Call:
    x, ids, weights, *scales = inputs[:3] if is_backward else inputs
    if x.shape[1:] != (experts.hidden,):
        raise ArgumentError(f"x is {x}; give it the shape (tokens, {experts.hidden})")
    if (tokens := x.shape[0]) > experts.max_tokens:
        raise ArgumentError(
            f"x has {tokens} tokens, and max_tokens is {experts.max_tokens}; dispatch them in "
            "parts, or make a moe_all_to_all for more"
        )
    if x.dtype not in (FLOAT8 if scales else (experts.dtype,)):
        raise ArgumentError(f"x is {x}; pass {experts.dtype} without scales, or float8 with them")
    choices = tokens, experts.top_k
    if ids.shape != choices or ids.dtype not in (INT32, np.dtype("int64")):
        raise ArgumentError(f"expert_ids is {ids}; pass int32 or int64 of shape {choices}")
    if weights != (choices, FLOAT32):
        raise ArgumentError(f"weights is {weights}; pass float32 of shape {choices}")
    for info in scales:
        row = ArrayInfo(info.shape[1:], as_dtype(info.dtype))
        if info.shape[:1] != (tokens,) or not 0 < row.nbytes <= experts.most_scale_bytes:
            raise ArgumentError(
                f"scales is {info}; give it a row of 1 to {experts.most_scale_bytes} bytes for "
                f"each of the {tokens} tokens"
            )
    rows = tuple(ArrayInfo(shape[1:], dtype) for shape, dtype in (x, *scales))
    spec = ExpertDispatch(experts, rows, ids.dtype.itemsize, is_backward)
    return Call(spec, tuple(inputs), experts.group_size, {}, experts.algorithm)


def check_combine(experts: ExpertOptions, tokens: int, results: ArrayInfo | None = None) -> Call:
    """`results` is None if they are in the outbox."""
    if results and results != experts.results:
        raise ArgumentError(f"results is {results}; pass {experts.results}, as got.results is")
    row = ArrayInfo((experts.hidden,), experts.outbox.dtype)
    spec = ExpertCombine(experts, (row,), is_in_place=not results)
    infos = experts.tables | {"results": experts.results, "places": experts.tables["inbox_ids"]}
    inputs = tuple(infos[name] for name in spec.names("x"))
    return Call(spec, inputs, experts.group_size, {"tokens": tokens}, experts.algorithm)
