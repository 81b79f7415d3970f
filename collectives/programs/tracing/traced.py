"""The stand-in for an array while a function is traced. Its operators follow NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from collectives.programs import ir
from collectives.programs.array_type import HLO_NAMES
from collectives.programs.ir import Instruction
from collectives.programs.reductions import identity_of
from collectives.programs.shape_rules import combiner_for
from collectives_runtime.arguments import as_int, as_ints
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import as_dtype, kind_of

Axes = int | Sequence[int] | None


def program_dtype(dtype: Any) -> np.dtype:
    result = as_dtype(dtype)
    if result not in HLO_NAMES:
        raise ArgumentError(f"programs have no {result}; use float32 or another type of HLO")
    return result


def instruction_of(x: Any, dtype: np.dtype | None = None) -> Instruction:
    """A traced value's instruction, or a constant; converted, if `dtype` is given."""
    if isinstance(x, Traced):
        return x.instruction if dtype is None else ir.cast(x.instruction, dtype)
    try:
        value = ir.constant(x, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ArgumentError(f"cannot make a constant of this {type(x).__name__}: {error}") from None
    program_dtype(value.dtype)
    return value


def as_axis(axis: Any, ndim: int) -> int:
    axis = as_int(axis, "axis")
    if not -ndim <= axis < ndim:
        raise ArgumentError(f"axis {axis} is out of range for {ndim} dimension(s)")
    return axis % ndim


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    listed = range(ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    return tuple(as_axis(axis, ndim) for axis in listed)


def common_dtype(values: Sequence[Any]) -> np.dtype:
    """As in NumPy, a Python number takes the array's type where it is of that kind."""
    numbers = [x for x in values if type(x) in (bool, int, float, complex)]
    dtypes = [instruction_of(x).dtype for x in values if type(x) not in (bool, int, float, complex)]
    if any(kind_of(dtype) == "f" for dtype in dtypes):  # NumPy would widen bfloat16 for a float
        numbers = [x for x in numbers if type(x) is complex]
    try:
        return np.result_type(*dtypes, *numbers)
    except TypeError:
        raise ArgumentError(f"the types {dtypes} do not mix; convert one with astype") from None


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        raise ArgumentError(f"the shapes {shapes} do not broadcast; reshape one") from None


def stretch(x: Instruction, shape: tuple[int, ...]) -> Instruction:
    if x.shape == shape:
        return x
    if common_shape(x.shape, shape) != shape:
        raise ArgumentError(f"shape {x.shape} does not broadcast to {shape}")
    kept = {len(shape) - len(x.shape) + axis: n for axis, n in enumerate(x.shape) if n != 1}
    squeezed = ir.reshape(x, list(kept.values()))
    return Instruction("broadcast", [squeezed], shape=shape, dimensions=tuple(kept))


def pointwise(opcode: str, *values: Any, floating: bool = False, **attributes: Any) -> Traced:
    dtype = common_dtype(values)
    if floating and dtype.kind in "biu":
        dtype = np.dtype(np.float64)
    operands = [instruction_of(x, dtype) for x in values]
    shape = common_shape(*(x.shape for x in operands))
    return Traced(Instruction(opcode, [stretch(x, shape) for x in operands], **attributes))


def where(condition: Any, if_true: Any, if_false: Any) -> Traced:
    """Elements of `if_true` where `condition` holds, and of `if_false` elsewhere."""
    dtype = common_dtype([if_true, if_false])
    operands = [instruction_of(condition, np.dtype(bool))]
    operands += [instruction_of(x, dtype) for x in (if_true, if_false)]
    shape = common_shape(*(x.shape for x in operands))
    return Traced(Instruction("select", [stretch(x, shape) for x in operands]))


def _floored_divmod(a: Any, b: Any) -> tuple[Traced, Traced]:
    """HLO truncates towards zero; Python and NumPy floor."""
    rest = pointwise("remainder", a, b)
    wraps = (rest != 0) & ((rest < 0) != pointwise("compare", b, 0, direction="LT"))
    quotient = pointwise("divide", a - rest, b)
    rest = where(wraps, rest + b, rest)
    if kind_of(quotient.dtype) != "f":
        return where(wraps, quotient - 1, quotient), rest
    quotient = pointwise("round-nearest-even", quotient)
    quotient = where(wraps, quotient - 1, quotient)
    # Over zero there is no remainder to take off, and the plain quotient also has a zero's sign.
    plain, is_by_zero = pointwise("divide", a, b), pointwise("compare", b, 0, direction="EQ")
    quotient = where(is_by_zero, plain, where(quotient == 0, plain * 0, quotient))
    return quotient, where(
        rest == 0, pointwise("sign", Traced(instruction_of(b, rest.dtype))) * 0, rest
    )


def _shift_right(a: Any, b: Any) -> Traced:
    signed = common_dtype([a, b]).kind == "i"
    return pointwise("shift-right-arithmetic" if signed else "shift-right-logical", a, b)


def matmul(a: Any, b: Any) -> Traced:
    """The matrix product, with NumPy's rules for vectors and batches."""
    dtype = common_dtype([a, b])
    lhs, rhs = instruction_of(a, dtype), instruction_of(b, dtype)
    if not (lhs.shape and rhs.shape):
        raise ArgumentError("matmul takes vectors and matrices; multiply scalars with *")
    batch: tuple[int, ...] = ()
    if len(rhs.shape) > 2 and len(lhs.shape) > 1:
        batch = common_shape(lhs.shape[:-2], rhs.shape[:-2])
        lhs, rhs = (stretch(x, batch + x.shape[-2:]) for x in (lhs, rhs))
    axes: dict[str, Any] = dict.fromkeys(("lhs_batch", "rhs_batch"), tuple(range(len(batch))))
    axes["lhs_contracting"] = (len(lhs.shape) - 1,)
    axes["rhs_contracting"] = (max(len(rhs.shape) - 2, 0),)
    return Traced(Instruction("dot", [lhs, rhs], dtype=dtype, **axes))


def _binary(operation: str | Callable[[Any, Any], Traced], **options: Any) -> tuple[Any, Any]:
    """An operator method and its reflection."""

    def apply(a: Any, b: Any) -> Traced:
        return (
            pointwise(operation, a, b, **options) if isinstance(operation, str) else operation(a, b)
        )

    return apply, lambda self, other: apply(other, self)


class Traced:
    """An array whose value is not known yet."""

    __array_ufunc__ = None  # so that `numpy_array + traced` comes to us

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.dtype, self.shape = instruction.type
        self.ndim, self.size = len(self.shape), instruction.type.size

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide", floating=True)
    __floordiv__, __rfloordiv__ = _binary(lambda a, b: _floored_divmod(a, b)[0])
    __mod__, __rmod__ = _binary(lambda a, b: _floored_divmod(a, b)[1])
    __pow__, __rpow__ = _binary("power")
    __matmul__, __rmatmul__ = _binary(matmul)
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shift-left")
    __rshift__, __rrshift__ = _binary(_shift_right)
    __lt__, __gt__ = _binary("compare", direction="LT")
    __le__, __ge__ = _binary("compare", direction="LE")
    __eq__ = _binary("compare", direction="EQ")[0]
    __ne__ = _binary("compare", direction="NE")[0]

    def __divmod__(self, other: Any) -> tuple[Traced, Traced]:
        return _floored_divmod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Traced, Traced]:
        return _floored_divmod(other, self)

    def __pos__(self) -> Traced:
        return self

    def __neg__(self) -> Traced:
        return pointwise("negate", self)

    def __abs__(self) -> Traced:
        return pointwise("abs", self)

    def __invert__(self) -> Traced:
        return pointwise("not", self)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentError(
            f"{self} has no value while tracing, so Python and NumPy cannot use it; "
            "use cc.ops.where, cc.ops.fori_loop, cc.ops.dynamic_slice and the rest of cc.ops"
        )

    __bool__ = __index__ = __int__ = __float__ = __array__ = _refuse

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise ArgumentError("traced arrays do not change; use cc.ops.dynamic_update_slice")

    def __repr__(self) -> str:
        return f"Traced({self.instruction.type})"

    def __len__(self) -> int:
        return self.shape[as_axis(0, self.ndim)]

    def __iter__(self) -> Iterator[Traced]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        """Integers, slices, None and `...`; a traced integer that is out of range is clamped."""
        items = list(index) if isinstance(index, tuple) else [index]
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0:
            raise ArgumentError(f"too many indices for {self}")
        gap = next((at for at, item in enumerate(items) if item is ...), len(items))
        items[gap : gap + 1] = [slice(None)] * spare
        x, shape, axis = self.instruction, [], 0
        for item in items:
            if item is not None:
                x = _index_axis(x, axis, item)
                axis += 1
            if item is None or isinstance(item, slice):
                shape.append(1 if item is None else x.shape[axis - 1])
        return Traced(ir.reshape(x, shape))

    def astype(self, dtype: Any) -> Traced:
        return Traced(instruction_of(self, program_dtype(dtype)))

    def reshape(self, *shape: Any) -> Traced:
        sizes = as_ints(shape[0] if shape and isinstance(shape[0], Sequence) else shape, "shape")
        if sizes.count(-1) == 1 and (given := -math.prod(sizes)):
            sizes = tuple(self.size // given if n == -1 else n for n in sizes)
        return Traced(ir.reshape(self.instruction, sizes))

    def transpose(self, *axes: Any) -> Traced:
        order = axes[0] if axes and isinstance(axes[0], Sequence) else axes
        return Traced(
            ir.transpose(self.instruction, as_axes(order or range(self.ndim)[::-1], self.ndim))
        )

    @property
    def T(self) -> Traced:
        return self.transpose()

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Traced:
        """As in JAX, bools and integers of under 32 bits are added in 32."""
        is_narrow = self.dtype.kind in "biu" and self.dtype.itemsize < 4
        x = self.astype("uint32" if self.dtype.kind == "u" else "int32") if is_narrow else self
        return x._reduce("add", 0, axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Traced:
        count = math.prod(self.shape[a] for a in as_axes(axis, self.ndim))
        wide = self.astype(
            np.float64 if self.dtype.kind in "biu" else np.result_type(self.dtype, "f")
        )
        mean = wide.sum(axis, keepdims=keepdims) / count
        return mean if self.dtype.kind in "biu" else mean.astype(self.dtype)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Traced:
        combiner = combiner_for("maximum", self.dtype)
        return self._reduce(combiner, identity_of(combiner, self.dtype), axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Traced:
        combiner = combiner_for("minimum", self.dtype)
        return self._reduce(combiner, identity_of(combiner, self.dtype), axis, keepdims)

    def _reduce(self, combiner: str, identity: Any, axis: Axes, keepdims: bool) -> Traced:
        axes = tuple(sorted(as_axes(axis, self.ndim)))
        operands = [self.instruction, ir.constant(identity, self.dtype)]
        total = Traced(Instruction("reduce", operands, dimensions=axes, combiner=combiner))
        kept = [1 if a in axes else n for a, n in enumerate(self.shape)]
        return total.reshape(kept) if keepdims else total


def _index_axis(x: Instruction, axis: int, item: Any) -> Instruction:
    length = x.shape[axis]
    if isinstance(item, Traced):
        if item.dtype.kind == "i":
            item = item.astype(np.int64) if length > np.iinfo(item.dtype).max else item
            item = where(item < 0, item + length, item)
        starts = [item.instruction if a == axis else ir.constant(0) for a in range(len(x.shape))]
        shape = tuple(1 if a == axis else n for a, n in enumerate(x.shape))
        return Instruction("dynamic-slice", [x, *starts], shape=shape)
    if not isinstance(item, slice):
        at = as_int(item, "an index")
        if not -length <= at < length:
            raise ArgumentError(f"index {at} is out of range for axis {axis} of {x.type}")
        return ir.cut(x, axis, at % length, at % length + 1)
    span = range(length)[item]
    if span == range(length):
        return x
    rising = span[:: 1 if span.step > 0 else -1]
    x = ir.cut(x, axis, rising[0], rising[-1] + 1, rising.step) if span else ir.cut(x, axis, 0, 0)
    return x if span.step > 0 else Instruction("reverse", [x], dimensions=(axis,))
