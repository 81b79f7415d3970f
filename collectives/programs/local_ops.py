"""The meaning of every op that stays on one rank, over NumPy or CuPy (`xp`)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.programs import reductions
from collectives.programs.array_type import is_float8
from collectives.programs.ir import Computation, Instruction
from collectives_runtime.memory.foreign import Array
from collectives_runtime.ops.numerics import arithmetic_dtype
from collectives_runtime.ops.offset_map import clamp_start
from collectives_runtime.ops.pointwise import POINTWISE, apply_pointwise, as_bits, convert

MOVEMENT = frozenset(
    {"broadcast", "reshape", "transpose", "reverse", "slice", "concatenate", "pad", "take"}
)
LOCAL = frozenset(
    {*POINTWISE, *MOVEMENT, "put", "dynamic-slice", "dynamic-update-slice"}
    | {"iota", "reduce", "reduce-window", "dot", "sort"}
)


def needs_host(x: Instruction) -> bool:
    """Whether NumPy computes a local op even if its arrays are on a GPU. CuPy can hold float8, but
    has no kernels for it."""
    if x.opcode == "fusion":
        return False
    return x.opcode == "put" or any(is_float8(y.dtype) for y in (x, *x.operands))


def upload(xp: Any, values: np.ndarray) -> Array:
    if is_float8(values.dtype):
        return xp.asarray(as_bits(values)).view(values.dtype)
    return xp.asarray(values)


def _clamped_box(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[Any, ...]:
    clamped = [clamp_start(int(s), n, m) for s, n, m in zip(starts, x.shape, sizes, strict=True)]
    return (*(slice(s, s + m) for s, m in zip(clamped, sizes, strict=True)), ...)


def _pad(xp: Any, instruction: Instruction, x: Array, value: Array) -> Array:
    result = xp.empty(instruction.shape, x.dtype)
    result[...] = value
    sources, targets = [], []
    padding = instruction.attributes["padding"]
    for n, length, (low, _, interior) in zip(x.shape, result.shape, padding, strict=True):
        step = interior + 1
        first, stop = max(0, -(low // step)), min(n, (length - 1 - low) // step + 1)
        if stop <= first:
            return result
        sources.append(slice(first, stop))
        targets.append(slice(low + first * step, low + (stop - 1) * step + 1, step))
    result[(*targets, ...)] = x[(*sources, ...)]
    return result


def _concatenate(xp: Any, instruction: Instruction, pieces: Sequence[Array]) -> Array:
    # cupy.concatenate may upload a table of pointers, which a graph cannot capture.
    axis, start = instruction.attributes["dimension"], 0
    result = xp.empty(instruction.shape, pieces[0].dtype)
    for piece in pieces:
        result[(slice(None),) * axis + (slice(start, start + piece.shape[axis]),)] = piece
        start += piece.shape[axis]
    return result


def _spread(xp: Any, x: Array, dimensions: Sequence[int], shape: Sequence[int]) -> Array:
    return xp.broadcast_to(
        x.reshape([n if axis in dimensions else 1 for axis, n in enumerate(shape)]), shape
    )


def _move(xp: Any, instruction: Instruction, operands: Sequence[Array]) -> Array:
    x, given = as_bits(operands[0]), instruction.attributes
    match instruction.opcode:
        case "broadcast":
            return _spread(xp, x, given["dimensions"], instruction.shape)
        case "reshape":
            return x.reshape(instruction.shape)
        case "transpose":
            return x.transpose(given["dimensions"])
        case "reverse":
            return xp.flip(x, given["dimensions"])
        case "slice":
            return x[(*(slice(r.start, r.stop, r.step) for r in given["ranges"]), ...)]
        case "concatenate":
            return _concatenate(xp, instruction, [as_bits(piece) for piece in operands])
        case "pad":
            return _pad(xp, instruction, x, as_bits(operands[1]))
    return x.take(operands[1])


def _evaluate(xp: Any, instruction: Instruction, operands: Sequence[Array]) -> Array:
    opcode, given = instruction.opcode, instruction.attributes
    if opcode in POINTWISE:
        return apply_pointwise(xp, opcode, operands, given, instruction.dtype)
    if opcode in MOVEMENT:
        return xp.asarray(_move(xp, instruction, operands)).view(instruction.dtype)
    match opcode:
        case "constant":
            return given["value"]
        case "iota":
            ramp = xp.arange(instruction.shape[given["dimension"]])
            return _spread(
                xp, convert(xp, ramp, instruction.dtype), [given["dimension"]], instruction.shape
            )
        case "dynamic-slice" | "window":
            return operands[0][_clamped_box(operands[0], operands[1:], instruction.shape)]
        case "dynamic-update-slice":
            result = operands[0].copy()
            result[_clamped_box(result, operands[2:], operands[1].shape)] = operands[1]
            return result
        case "reduce":
            return reductions.reduce(xp, instruction, operands, given["dimensions"])
        case "reduce-window":
            return reductions.reduce_window(xp, instruction, operands)
        case "dot":
            return reductions.dot(xp, instruction, *operands)
        case "sort":
            return reductions.sort(xp, instruction, operands)
        case "put":
            return reductions.put(instruction, operands)
    return evaluate_computation(given["body"], operands)[0]


def evaluate(xp: Any, instruction: Instruction, operands: Sequence[Array]) -> Array:
    """The value of a local op; it may be a view of an operand.

    Constants, dynamic slices and updates, fusions and those that `needs_host` need NumPy arrays.
    """
    with np.errstate(all="ignore"):
        return xp.asarray(_evaluate(xp, instruction, operands))


def evaluate_computation(
    computation: Computation, arguments: Sequence[Array], ids: dict[str, int] | None = None
) -> list[Array]:
    """Run local ops with NumPy. `ids` gives the values of partition-id and replica-id."""
    values = dict(zip(computation.parameters, arguments, strict=True))
    for x in computation.instructions:
        if ids and x.opcode in ids:
            values[x] = np.array(ids[x.opcode], x.dtype)
        elif x.opcode != "parameter":
            values[x] = evaluate(np, x, [values[operand] for operand in x.operands])
    return [values[x] for x in computation.results]


def run_into(xp: Any, instruction: Instruction, *operands: Array, out: Array) -> None:
    """Compute one op into `out`. With its first two arguments bound, this is a thunk."""
    ufunc = POINTWISE[instruction.opcode].compute if instruction.opcode in POINTWISE else None
    plain = all(x.dtype == out.dtype == arithmetic_dtype(x.dtype) for x in operands)
    if plain and isinstance(ufunc, str) and isinstance(getattr(xp, ufunc, None), xp.ufunc):
        with np.errstate(all="ignore"):
            getattr(xp, ufunc)(*operands, out=out)
    elif xp is not np and needs_host(instruction):
        result = evaluate(np, instruction, [as_bits(x).get().view(x.dtype) for x in operands])
        as_bits(out).set(as_bits(np.array(result, order="C")))
    else:
        as_bits(out)[...] = as_bits(evaluate(xp, instruction, operands))
