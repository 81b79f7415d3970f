"""The specs of collectives whose ranks have arrays of different lengths."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from collectives_runtime.arguments import as_ints
from collectives_runtime.errors import ArgumentError

from .calls import ArrayInfo, Call, OpSpec, Shape, abridged, check_axis, fingerprint_of
from .routes import Ragged, Routing, Run, SliceTable, View, axis_first
from .specs import AllToAll, check_call


class Counted(OpSpec):
    """Each position has a piece of `counts[position]` entries along an axis. All ranks give the
    same counts, and the operand is the whole array."""

    is_uneven = True
    #: Whether the pieces are the inputs. Otherwise they are the results.
    gathers: ClassVar[bool]

    def check(self, call: Call) -> dict[str, Any]:
        options = super().check(call)
        counts = options["counts"] = as_counts(options["counts"], "counts", call.group_size)
        _check_total(counts, "counts", call.operand.shape, options["axis"])
        return options

    def inputs(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        if self.gathers:
            return (ArrayInfo(self._piece(call, position), call.operand.dtype),)
        return call.operands if self._has_whole(call, position) else ()

    def result_shapes(self, call: Call, position: int) -> tuple[Shape, ...]:
        if not self.gathers:
            return (self._piece(call, position),)
        return (call.operand.shape,) if self._has_whole(call, position) else ()

    def routing(self, call: Call, position: int) -> Routing:
        counts, row = call.options["counts"], math.prod(self._piece(call, None))
        starts = list(accumulate(counts, initial=0))

        def link(source: int, target: int) -> Run | None:
            piece, whole = (source, target) if self.gathers else (target, source)
            if not self._has_whole(call, whole):
                return None
            start, length = starts[piece] * row, counts[piece] * row
            return (0, start, length) if self.gathers else (start, 0, length)

        op, longest = call.options.get("op"), max(counts) * row
        return Routing(call.group_size, longest, link, op=op, is_multicast=self.gathers)

    def flat_views(self, call: Call, position: int) -> tuple[View | None, View | None]:
        shapes = self._piece(call, position), call.operand.shape
        piece, whole = (axis_first(shape, call.options["axis"]) for shape in shapes)
        return (piece, whole) if self.gathers else (whole, piece)

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        shape = ArrayInfo(self._piece(call, None, "counts"), call.operand.dtype)
        return self.spell(call, [str(shape)], call.options)

    def signature(self, call: Call) -> str:
        """The counts come last, so that native/counts.c can go on with its fingerprint."""
        without = self.describe(replace(call, options={**call.options, "counts": None}))
        return without + "".join(f"{count}," for count in call.options["counts"])

    def _has_whole(self, call: Call, position: int) -> bool:
        return call.options.get("root", position) == position

    def _piece(self, call: Call, position: int | None, length: Any = 1) -> Shape:
        """Of a position, or with `length` along the axis."""
        length = length if position is None else call.options["counts"][position]
        return _with_length(call.operand.shape, call.options["axis"], length)


class UnevenAllGather(Counted):
    name = "all_gather"
    options = {"axis": 0, "counts": ()}
    gathers = True


class UnevenGather(Counted):
    name = "gather"
    options = {"root": 0, "axis": 0, "counts": ()}
    gathers = True


class UnevenScatter(Counted):
    name = "scatter"
    options = {"root": 0, "axis": 0, "counts": ()}
    gathers = False


class UnevenReduceScatter(Counted):
    name = "reduce_scatter"
    options = {"op": "sum", "axis": 0, "counts": ()}
    gathers = False


COUNTED: dict[str, Counted] = {
    spec.name: spec
    for spec in (UnevenAllGather(), UnevenGather(), UnevenScatter(), UnevenReduceScatter())
}


def whole_of(piece: ArrayInfo, position: int, axis: Any, counts: Sequence[int]) -> ArrayInfo:
    """The array of which `position` has `piece`."""
    axis = check_axis(axis, "axis", piece.shape)
    if piece.shape[axis] != counts[position]:
        raise ArgumentError(
            f"axis {axis} of shape {piece.shape} has {piece.shape[axis]} entries, but counts "
            f"{list(counts)} gives position {position} {counts[position]}; make them agree"
        )
    return ArrayInfo(_with_length(piece.shape, axis, sum(counts)), piece.dtype)


class _RowsToAll(OpSpec):
    """Each rank knows its own counts alone, so ranks compare only the shape and type of a row."""

    is_uneven = True

    def flat_views(self, call: Call, position: int) -> tuple[None, None]:
        return None, None

    def signature(self, call: Call) -> str:
        return self.spell(call, [rows_of(call.operand), str(self._per_peer(call))], {})

    @abstractmethod
    def _per_peer(self, call: Call) -> int: ...


class UnevenAllToAll(_RowsToAll):
    name = "all_to_all"
    options = {"send_counts": (), "recv_counts": ()}

    def check(self, call: Call) -> dict[str, Any]:
        options = {
            name: as_counts(counts, name, call.group_size) for name, counts in call.options.items()
        }
        check_send_counts(call.operand, options["send_counts"])
        return options

    def result_shapes(self, call: Call, position: int) -> tuple[Shape, ...]:
        return (_with_length(call.operand.shape, 0, sum(call.options["recv_counts"])),)

    def routing(self, call: Call, position: int) -> Ragged:
        sent, due = call.options.values()
        if sent[position] != due[position]:
            raise ArgumentError(
                f"this rank sends itself {sent[position]} rows, but expects {due[position]}; "
                "correct the counts, or leave recv_counts unset"
            )
        starts, places = (list(accumulate(counts[:-1], initial=0)) for counts in (sent, due))
        row, table = math.prod(call.operand.shape[1:]), SliceTable(starts, sent, places, due)
        return Ragged(call.group_size, row, 1, table, sender_places=False)

    def _per_peer(self, call: Call) -> int:
        return 1


@dataclass(frozen=True)
class SwapOfCounts(AllToAll):
    """How the ranks of an uneven all-to-all learn their `recv_counts`."""

    detail: str

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        return f"{self.name}({self.detail})"


class RaggedAllToAll(_RowsToAll):
    """Its operands are `x` and `out`, and then the four index arrays if they are on the GPU. If
    they are not, they are its options."""

    name = "ragged_all_to_all"
    needs_out = True

    def inputs(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        return call.operand, *call.operands[2:]

    def result_shapes(self, call: Call, position: int) -> tuple[Shape, ...]:
        return (call.operands[1].shape,)

    def routing(self, call: Call, position: int) -> Ragged:
        table, per_peer = SliceTable(**call.options) if call.options else None, self._per_peer(call)
        if table:
            _check_own_slices(table, call.operand, call.operands[1], position, per_peer)
        row = math.prod(call.operand.shape[1:])
        return Ragged(call.group_size, row, per_peer, table, sender_places=True)

    def operand_name(self, call: Call, side: str, index: int) -> str:
        return (side, *SliceTable._fields)[index]

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        most = most_arrays and 2 * most_arrays
        indices = [f"{k}={abridged(list(map(str, v)), most)}" for k, v in call.options.items()]
        return self.spell(call, [*map(str, call.operands), *indices], {})

    def _per_peer(self, call: Call) -> int:
        entries = len(call.options["send_sizes"]) if call.options else call.operands[2].size
        return entries // call.group_size


UNEVEN_ALL_TO_ALL, RAGGED_ALL_TO_ALL = UnevenAllToAll(), RaggedAllToAll()


class CountedForm(NamedTuple):
    """How a call's counts can be arguments of its launch, as native/counts.h reads it."""

    #: 0 if they cannot.
    row_bytes: int = 0
    #: All-to-all, gather or scatter.
    pattern: int = 0
    root: int = -1
    fingerprint: int = 0


def counted_form(call: Call) -> CountedForm:
    spec, row_bytes = call.spec, ArrayInfo(call.operand.shape[1:], call.operand.dtype).nbytes
    if spec is UNEVEN_ALL_TO_ALL:
        return CountedForm(row_bytes)
    if not isinstance(spec, Counted) or spec.reduces or call.options["axis"]:
        return CountedForm()
    start = fingerprint_of(spec.signature(replace(call, options={**call.options, "counts": []})))
    return CountedForm(row_bytes, 1 if spec.gathers else 2, call.options.get("root", -1), start)


def with_counts(call: Call, counts: Sequence[int]) -> Call:
    """Such a call with other counts. An all-to-all's are those sent, and then those received."""
    first, second = list(counts[: call.group_size]), list(counts[call.group_size :])
    x = ArrayInfo(_with_length(call.operand.shape, 0, sum(first)), call.operand.dtype)
    changed = {"send_counts": first, "recv_counts": second} if second else {"counts": first}
    return replace(call, operands=(x,), options={**call.options, **changed})


def check_ragged(
    x: ArrayInfo,
    out: ArrayInfo,
    indices: Sequence[ArrayInfo] | SliceTable,
    group_size: int,
    algorithm: Any,
) -> Call:
    """`indices` are arrays on the GPU, or their values."""
    call = check_call(RAGGED_ALL_TO_ALL, *x, group_size, algorithm)
    if not (x.shape and out.shape) or rows_of(x) != rows_of(out):
        raise ArgumentError(f"x is {x} and out is {out}; they may differ only in their first axis")
    if isinstance(indices, SliceTable):
        shapes: list[Shape] = [(len(values),) for values in indices]
        call = replace(call, operands=(x, out), options=indices._asdict())
    else:
        for name, info in zip(SliceTable._fields, indices, strict=True):
            if info.dtype.kind not in "iu":
                raise ArgumentError(f"{name} is {info}; pass integers")
        shapes = [info.shape for info in indices]
        call = replace(call, operands=(x, out, *indices))
    (first, *others) = set(shapes)
    if others or len(first) != 1 or not first[0] or first[0] % group_size:
        raise ArgumentError(
            f"the four index arrays have shapes {', '.join(map(str, shapes))}; give all one axis, "
            f"with equally many entries for each of the {group_size} ranks"
        )
    return call


def _check_own_slices(
    table: SliceTable, x: ArrayInfo, out: ArrayInfo, position: int, per_peer: int
) -> None:
    """All that a rank can tell by itself. Only a peer knows the length of its `out`."""
    for index, (start, size, place, due) in enumerate(zip(*table, strict=True)):
        is_own = index // per_peer == position
        if min(size, due) < 0:
            raise ArgumentError(f"slice {index} has a size of {min(size, due)}; pass at least 0")
        if is_own and size != due:
            raise ArgumentError(
                f"this rank sends itself {size} rows as slice {index}, but recv_sizes has {due}"
            )
        if size and not 0 <= start <= x.shape[0] - size:
            raise ArgumentError(
                f"slice {index} is rows {start} to {start + size} of x, which is {x}"
            )
        if size and (place < 0 or (is_own and place + size > out.shape[0])):
            raise ArgumentError(
                f"slice {index} goes to rows {place} to {place + size} of out, which is {out}"
            )


def rows_of(array: ArrayInfo) -> str:
    """Like `array`, with any number of rows."""
    return str(ArrayInfo(_with_length(array.shape, 0, "rows"), array.dtype))


def as_counts(counts: Any, name: str, group_size: int) -> list[int]:
    """An array or a tensor is read to the host."""
    values = counts.tolist() if hasattr(counts, "tolist") else counts
    if type(values) is not list or not all(type(value) is int and value >= 0 for value in values):
        values = as_ints(values, name, minimum=0)
    if len(values) != group_size:
        raise ArgumentError(
            f"{name} has {len(values)} entries for {group_size} ranks; give one for each position"
        )
    return list(values)


def check_send_counts(x: ArrayInfo, counts: Sequence[int]) -> None:
    _check_total(counts, "send_counts", x.shape, check_axis(0, "axis", x.shape))


def _check_total(counts: Sequence[int], name: str, shape: Shape, axis: int) -> None:
    if sum(counts) != shape[axis]:
        raise ArgumentError(
            f"{name} {list(counts)} add up to {sum(counts)}, but axis {axis} of shape {shape} has "
            f"{shape[axis]} entries; make them agree"
        )


def _with_length(shape: Shape, axis: int, length: Any) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
