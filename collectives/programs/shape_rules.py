"""Each opcode's signature: its operands, its attributes, and the type that it gives.

Groups list flattened ids, and () stands for all ranks, however many. Collectives with the same
`tuple_id` were written as one tuple, and make one call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from collectives.programs.array_type import HLO_NAMES, PRED, S32, U32, ArrayType
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.epilogues import COMBINERS, Epilogue
from collectives_runtime.ops.numerics import kind_of
from collectives_runtime.ops.pointwise import COMPARISONS, POINTWISE
from collectives_runtime.ops.replica_groups import Groups

Ints = tuple[int, ...]
Types = tuple[ArrayType, ...]

# The binary opcodes that reductions take by name, and what the runtime calls each.
OPERATORS = COMBINERS | {"and": "and", "or": "or", "xor": "xor"}
_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def combiner_for(opcode: str, dtype: np.dtype) -> str:
    """Arithmetic on bools is logic."""
    return _ON_BOOLS.get(opcode, opcode) if dtype == PRED else opcode


class Signature(Protocol):
    """All that a rule needs to know of a computation."""

    @property
    def parameter_types(self) -> Types: ...

    @property
    def result_types(self) -> Types: ...


class _Broken(Exception):
    """An operation breaks its shape rule."""


def _need(holds: bool, requirement: str) -> None:
    if not holds:
        raise _Broken(requirement)


def _need_axes(axes: Sequence[int], x: ArrayType) -> None:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < len(x.shape) for axis in axes)
    _need(valid, f"{list(axes)} must be distinct dimensions of {x}")


def _need_starts(starts: Types, x: ArrayType, sizes: Ints) -> None:
    _need(len(starts) == len(x.shape), f"it needs one start for each dimension of {x}")
    _need(all(not s.shape and s.dtype.kind in "iu" for s in starts), "starts are integer scalars")
    _need_fit(sizes, x)


def _need_fit(sizes: Ints, x: ArrayType) -> None:
    fits = len(sizes) == len(x.shape) and all(map(int.__le__, sizes, x.shape))
    _need(fits, f"a slice of sizes {list(sizes)} does not fit in {x}")


def _resized(x: ArrayType, dimension: int, length: int) -> ArrayType:
    return ArrayType(x.dtype, (*x.shape[:dimension], length, *x.shape[dimension + 1 :]))


def without(shape: Sequence[int], dimensions: Sequence[int]) -> Ints:
    return tuple(n for axis, n in enumerate(shape) if axis not in dimensions)


def _pointwise(opcode: str, operands: Sequence[ArrayType], given: Mapping[str, Any]) -> ArrayType:
    arity, kinds, _ = POINTWISE[opcode]
    _need(len(operands) == arity, f"it takes {arity} operands")
    x = operands[-1]
    if opcode == "select":
        _need(operands[0] == (PRED, x.shape), "the first operand must be pred, of the same shape")
        operands = operands[1:]
    _need(operands.count(x) == len(operands), "the operands must have one shape and type")
    _need(kind_of(x.dtype) in kinds, f"it is not defined on {HLO_NAMES[x.dtype]}; convert first")
    match opcode:
        case "compare":
            _need(given["direction"] in COMPARISONS, f"direction is one of {list(COMPARISONS)}")
            return ArrayType(PRED, x.shape)
        case "is-finite":
            return ArrayType(PRED, x.shape)
        case "convert" | "bitcast-convert":
            same_width = given["dtype"].itemsize == x.dtype.itemsize
            _need(opcode == "convert" or same_width, "both types must have the same width")
            return ArrayType(given["dtype"], x.shape)
        case "abs" | "real" | "imag" if x.dtype.kind == "c":
            return ArrayType(np.dtype(f"f{x.dtype.itemsize // 2}"), x.shape)
        case "complex":
            _need(x.dtype.itemsize >= 4, "the parts must be f32 or f64")
            return ArrayType(np.dtype(f"c{2 * x.dtype.itemsize}"), x.shape)
    return x


def _iota(*, dtype: np.dtype, shape: Ints, dimension: int) -> ArrayType:
    _need_axes([dimension], ArrayType(dtype, shape))
    return ArrayType(dtype, shape)


def _broadcast(x: ArrayType, *, shape: Ints, dimensions: Ints) -> ArrayType:
    """Dimension i of x becomes dimension `dimensions[i]`; those rise."""
    result = ArrayType(x.dtype, shape)
    _need_axes(dimensions, result)
    _need(list(dimensions) == sorted(dimensions), "its dimensions must rise")
    _need(tuple(shape[d] for d in dimensions) == x.shape, f"it does not fit {result}")
    return result


def _reshape(x: ArrayType, *, shape: Ints) -> ArrayType:
    result = ArrayType(x.dtype, shape)
    _need(result.size == x.size, f"{result} has another number of elements")
    return result


def _transpose(x: ArrayType, *, dimensions: Ints) -> ArrayType:
    _need(sorted(dimensions) == list(range(len(x.shape))), f"{dimensions} is no permutation")
    return ArrayType(x.dtype, tuple(x.shape[d] for d in dimensions))


def _reverse(x: ArrayType, *, dimensions: Ints) -> ArrayType:
    _need_axes(dimensions, x)
    return x


def _slice(x: ArrayType, *, ranges: tuple[range, ...]) -> ArrayType:
    _need(len(ranges) == len(x.shape), "it needs one range for each dimension")
    for span, n in zip(ranges, x.shape, strict=True):
        _need(0 <= span.start <= span.stop <= n and span.step > 0, f"{span} is not within {n}")
    return ArrayType(x.dtype, tuple(map(len, ranges)))


def _dynamic_slice(x: ArrayType, *starts: ArrayType, shape: Ints) -> ArrayType:
    _need_starts(starts, x, shape)
    return ArrayType(x.dtype, shape)


def _dynamic_update_slice(x: ArrayType, update: ArrayType, *starts: ArrayType) -> ArrayType:
    _need(x.dtype == update.dtype, "the update must have the target's element type")
    _need_starts(starts, x, update.shape)
    return x


def _concatenate(first: ArrayType, *rest: ArrayType, dimension: int) -> ArrayType:
    for x in (first, *rest):
        _need_axes([dimension], x)
        alike = _resized(x, dimension, 0) == _resized(first, dimension, 0)
        _need(alike, f"the operands may differ only in dimension {dimension}")
    return _resized(first, dimension, sum(x.shape[dimension] for x in (first, *rest)))


def _pad(x: ArrayType, value: ArrayType, *, padding: tuple[Ints, ...]) -> ArrayType:
    """`padding` is (low, high, interior) for each dimension; a negative edge crops."""
    _need(value == (x.dtype, ()), "the padding value must be a scalar of the same type")
    _need(list(map(len, padding)) == [3] * len(x.shape), "it needs two edges for each dimension")
    _need(all(interior >= 0 for _, _, interior in padding), "interior padding cannot be negative")
    edges = zip(x.shape, padding, strict=True)
    return ArrayType(x.dtype, tuple(lo + n + hi + max(n - 1, 0) * i for n, (lo, hi, i) in edges))


def _need_combiner(combiner: str | Signature, arrays: Types) -> None:
    scalars = tuple(ArrayType(x.dtype, ()) for x in arrays)
    if isinstance(combiner, str):
        _need(len(arrays) == 1, f"{combiner} combines one array")
        _pointwise(combiner, scalars * 2, {})
    else:
        signature = combiner.parameter_types, combiner.result_types
        _need(signature == (scalars * 2, scalars), "to_apply does not take and give these types")


def _reduced_array(operands: Types, combiner: str | Signature, index: int) -> ArrayType:
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    _need(initial == tuple((x.dtype, ()) for x in arrays), "each array needs a scalar to start at")
    _need(len({x.shape for x in arrays}) == 1, "the arrays must have one shape")
    _need_combiner(combiner, arrays)
    return arrays[index]


def _reduce(
    *operands: ArrayType, dimensions: Ints, combiner: str | Signature, index: int = 0
) -> ArrayType:
    """Operands are arrays, then their initial values. `combiner` is a binary opcode, or a
    scalar computation of whose results this instruction gives number `index`."""
    x = _reduced_array(operands, combiner, index)
    _need_axes(dimensions, x)
    return ArrayType(x.dtype, without(x.shape, dimensions))


def _reduce_window(
    *operands: ArrayType,
    sizes: Ints,
    strides: Ints,
    dilations: Ints,
    combiner: str | Signature,
    index: int = 0,
) -> ArrayType:
    """Like reduce, over each window that lies wholly inside; padding is a separate op."""
    x = _reduced_array(operands, combiner, index)
    _need(len(sizes) == len(strides) == len(dilations) == len(x.shape), "the window has no fit")
    _need(all(n > 0 for n in sizes + strides + dilations), "the window's extents must be positive")
    window = zip(x.shape, sizes, strides, dilations, strict=True)
    return ArrayType(
        x.dtype, tuple(max((n - (w - 1) * d - 1) // s + 1, 0) for n, w, s, d in window)
    )


def _dot(
    lhs: ArrayType,
    rhs: ArrayType,
    *,
    dtype: np.dtype,
    lhs_batch: Ints,
    rhs_batch: Ints,
    lhs_contracting: Ints,
    rhs_contracting: Ints,
) -> ArrayType:
    """The result's dimensions are the batch, then what is left of lhs, then of rhs."""
    left, right = lhs_batch + lhs_contracting, rhs_batch + rhs_contracting
    _need_axes(left, lhs)
    _need_axes(right, rhs)
    paired = [lhs.shape[d] for d in left] == [rhs.shape[d] for d in right]
    _need(paired and len(lhs_batch) == len(rhs_batch), "paired dimensions must be equally long")
    batch = tuple(lhs.shape[d] for d in lhs_batch)
    return ArrayType(dtype, batch + without(lhs.shape, left) + without(rhs.shape, right))


def _take(x: ArrayType, positions: ArrayType) -> ArrayType:
    """Elements of a vector, at positions that lie inside it."""
    _need(len(x.shape) == 1 and positions.dtype.kind in "iu", "it takes a vector and integers")
    return ArrayType(x.dtype, positions.shape)


def _put(*operands: ArrayType, combiner: str | Signature, index: int = 0) -> ArrayType:
    """Operands are vectors, positions, and each vector's updates, which are combined in one after
    another ("" replaces). Those at positions outside are dropped."""
    count = len(operands) // 2
    vectors, positions, updates = operands[:count], operands[count], operands[count + 1 :]
    matches = tuple(_take(x, positions) for x in vectors) == updates and len(positions.shape) == 1
    _need(matches, "updates must match the positions, and their array's type")
    if combiner:
        _need_combiner(combiner, vectors)
    return vectors[index]


def _sort(*arrays: ArrayType, dimension: int, comparator: Signature, index: int = 0) -> ArrayType:
    _need(len({x.shape for x in arrays}) == 1, "the arrays must have one shape")
    _need_axes([dimension], arrays[0])
    pairs = tuple(ArrayType(x.dtype, ()) for x in arrays for _ in range(2))
    signature = comparator.parameter_types, comparator.result_types
    _need(signature == (pairs, ((PRED, ()),)), "to_apply must compare two elements of each array")
    return arrays[index]


def _group_size(groups: Groups) -> int:
    _need(len({len(group) for group in groups}) == 1, "its groups must all have one, known size")
    return len(groups[0])


def _all_reduce(x: ArrayType, *, groups: Groups, combiner: str, tuple_id: int = 0) -> ArrayType:
    _need_combiner(combiner, (x,))
    return x


def _split(x: ArrayType, groups: Groups, dimension: int) -> ArrayType:
    _need_axes([dimension], x)
    length, left_over = divmod(x.shape[dimension], _group_size(groups))
    _need(not left_over, f"dimension {dimension} does not split over {len(groups[0])} ranks")
    return _resized(x, dimension, length)


def _reduce_scatter(
    x: ArrayType, *, groups: Groups, combiner: str, dimension: int, tuple_id: int = 0
) -> ArrayType:
    return _split(_all_reduce(x, groups=groups, combiner=combiner), groups, dimension)


def _all_gather(x: ArrayType, *, groups: Groups, dimension: int, tuple_id: int = 0) -> ArrayType:
    _need_axes([dimension], x)
    return _resized(x, dimension, x.shape[dimension] * _group_size(groups))


def _all_to_all(x: ArrayType, *, groups: Groups, split: int, concat: int) -> ArrayType:
    return _all_gather(_split(x, groups, split), groups=groups, dimension=concat)


def _permute(x: ArrayType, *, pairs: Groups, groups: Groups = ()) -> ArrayType:
    """No pair crosses from one of `groups` to another."""
    _need(all(len(pair) == 2 for pair in pairs), "each pair is a source and a target")
    distinct = all(len(set(ends)) == len(pairs) for ends in zip(*pairs, strict=True))
    _need(distinct, "no rank may be a source twice, or a target twice")
    return x


def _ragged_all_to_all(
    x: ArrayType, out: ArrayType, *indices: ArrayType, groups: Groups
) -> ArrayType:
    """`out`, with slices of the peers' `x` written over some rows."""
    alike = bool(x.shape and out.shape) and _resized(x, 0, 0) == _resized(out, 0, 0)
    _need(alike, "its input and output may differ only in their first dimension")
    vectors = all(len(y.shape) == 1 and y.dtype.kind in "iu" for y in indices)
    _need(len(indices) == 4 and vectors, "it takes four vectors of integer offsets and sizes")
    size, (length, *others) = _group_size(groups), {y.size for y in indices}
    even = not others and length > 0 and length % size == 0
    _need(even, f"the offsets and sizes need equally many entries for each of {size} ranks")
    return out


def _send(x: ArrayType, *, pairs: Groups) -> Types:
    _permute(x, pairs=pairs)
    return ()


def _recv(*, pairs: Groups, message: ArrayType) -> ArrayType:
    """A ticket. Messages from one rank to another match its recvs in order."""
    _permute(message, pairs=pairs)
    return ArrayType(U32, ())


def _recv_done(ticket: ArrayType, *, message: ArrayType) -> ArrayType:
    """The message, or zeros on a rank that has no source."""
    _need(ticket == (U32, ()), "its operand must come from a recv")
    return message


def _piecewise_transfer(
    x: ArrayType, *, groups: Groups, dimension: int, offsets: Ints, size: int
) -> ArrayType:
    """`size` elements of the all-gather, from `offsets[flattened id]`."""
    return _resized(x, dimension, size)


def _all_reduce_fusion(
    term: ArrayType,
    *sides: ArrayType,
    groups: Groups,
    combiner: str,
    epilogue: Epilogue,
    results: Types,
) -> Types:
    """The epilogue's results, from the all-reduce of `term` and its other inputs. An array may
    have any shape with the right number of elements."""
    _all_reduce(term, groups=groups, combiner=combiner)
    taken = [epilogue.values[index].dtype for index in epilogue.inputs + epilogue.results]
    _need(taken == [x.dtype for x in (term, *sides, *results)], "its epilogue has other types")
    return results


def _while(
    *carried: ArrayType,
    regions: tuple[Signature, Signature],
    on_host: Ints = (),
    unplaced: object = None,
) -> Types:
    """`on_host` numbers the carried scalars that the host keeps, and `unplaced` is the loop as
    it was before they moved there."""
    condition, body = regions
    takes = condition.parameter_types == body.parameter_types == body.result_types == carried
    _need(takes, "its condition and body must take, and its body give, the operands' types")
    _need(condition.result_types == ((PRED, ()),), "its condition must give one pred")
    return carried


def _conditional(index: ArrayType, *shared: ArrayType, regions: Sequence[Signature]) -> Types:
    """Runs branch `index` on the other operands; the last branch if there is no such branch."""
    _need(index == (S32, ()), "the branch index must be an s32 scalar")
    _need(all(b.parameter_types == shared for b in regions), "a branch takes other types")
    _need(len({b.result_types for b in regions}) == 1, "its branches must give the same types")
    return regions[0].result_types


def _body(*operands: ArrayType, body: Signature, **_: Any) -> Types:
    _need(body.parameter_types == operands, "its body takes other types")
    return body.result_types


_RULES: dict[str, Callable[..., ArrayType | Types]] = {
    "parameter": ArrayType,
    "constant": lambda *, value: ArrayType(value.dtype, value.shape),
    "partition-id": lambda: ArrayType(U32, ()),
    "replica-id": lambda: ArrayType(U32, ()),
    "iota": _iota,
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "concatenate": _concatenate,
    "pad": _pad,
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "dot": _dot,
    "take": _take,
    "put": _put,
    "sort": _sort,
    "all-reduce": _all_reduce,
    "reduce-scatter": _reduce_scatter,
    "all-gather": _all_gather,
    "all-to-all": _all_to_all,
    "collective-permute": _permute,
    "collective-broadcast": lambda x, *, groups, tuple_id=0: x,
    "ragged-all-to-all": _ragged_all_to_all,
    "async-done": lambda x: x,  # its collective may run beside all that comes before this
    "send": _send,
    "recv": _recv,
    "recv-done": _recv_done,
    "while": _while,
    "conditional": _conditional,
    "get-tuple-element": lambda *several, index: several[index],
    "unknown": ArrayType,  # in the survey of a dump, an op that is not read
    # Only passes make the rest.
    "piecewise-transfer": _piecewise_transfer,
    "all-reduce-fusion": _all_reduce_fusion,
    "window": _dynamic_slice,  # a dynamic-slice that its user addresses in place
    "host-computation": _body,
    "fusion": _body,
}


def infer_types(opcode: str, operands: Sequence[ArrayType], attributes: Mapping[str, Any]) -> Types:
    """The types that an operation gives. Raises ArgumentError if it is ill-formed."""
    try:
        if opcode in POINTWISE:
            return (_pointwise(opcode, operands, attributes),)
        result = _RULES[opcode](*operands, **attributes)
        if not isinstance(result, ArrayType):
            return result
        _need(all(n >= 0 for n in result.shape), f"{result} has a negative dimension")
        return (result,)
    except _Broken as broken:
        raise ArgumentError(f"{opcode}({', '.join(map(str, operands))}): {broken}") from None
