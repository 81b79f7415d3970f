"""How a call's arrays look to a back end: flat, with each rank's piece in one run of elements."""

import math
from collections.abc import Callable
from typing import Any

from .calls import Call
from .offset_map import Transfer, window_transfers

View = Callable[[Any], Any]


def input_view(call: Call) -> View | None:
    """A view of the input whose row-major order is the flat order; None if it is the input's."""
    return _flat_order(call, call.shape, call.divided_axis)


def output_view(call: Call) -> View | None:
    return _flat_order(call, call.result_shape, call.joined_axis)


def piece_length(call: Call) -> int:
    """The most elements that one rank hands to another."""
    if call.kind == "all_gather_slice":
        return min(call.size, call.shape[call.axis]) * _row_length(call)
    return call.num_elements // (1 if call.divided_axis is None else call.group_size)


def in_place_offset(call: Call, position: int) -> int | None:
    """Bytes from the input to the output when the call is in place, if it has such a form."""
    own_piece = position * piece_length(call) * call.dtype.itemsize
    forms = {"all_reduce": 0, "reduce": 0, "broadcast": 0}
    return {**forms, "reduce_scatter": own_piece, "all_gather": -own_piece}.get(call.kind)


def incoming(call: Call, target: int) -> list[Transfer]:
    """What fills `target`'s result in a call that only moves data: at most one run from each
    position, its own included. A result that nothing fills is zeros."""
    length, positions = piece_length(call), range(call.group_size)
    if not length:
        return []
    match call.kind:
        case "all_gather":
            return [Transfer(s, target, 0, s * length, length) for s in positions]
        case "all_to_all":
            return [Transfer(s, target, target * length, s * length, length) for s in positions]
        case "broadcast":
            return [Transfer(call.root, target, 0, 0, length)]
        case "permute":
            return [Transfer(s, t, 0, 0, length) for s, t in call.pairs if t == target]
    row = _row_length(call)
    start, shard = call.offsets[target] * row, call.num_elements
    return list(window_transfers(positions, target, start, call.size * row, shard))


def outgoing(call: Call, source: int) -> list[Transfer]:
    """The transfers that read `source`'s input, at most one to each position."""
    length, positions = piece_length(call), range(call.group_size)
    if length and call.kind in ("all_gather", "all_to_all"):  # spares a quadratic search
        step = length if call.kind == "all_to_all" else 0
        return [Transfer(source, t, t * step, source * length, length) for t in positions]
    return [t for target in positions for t in incoming(call, target) if t.source == source]


def _row_length(call: Call) -> int:
    return math.prod(call.shape[: call.axis] + call.shape[call.axis + 1 :])


def _flat_order(call: Call, shape: tuple[int, ...], piece_axis: int | None) -> View | None:
    axis = call.axis if call.kind == "all_gather_slice" else piece_axis
    if axis is None or math.prod(shape[:axis]) == 1 or not math.prod(shape):
        return None
    if piece_axis is not None:
        # Splitting an axis in two never copies, whatever the strides.
        pieces = (call.group_size, shape[axis] // call.group_size)
        shape = shape[:axis] + pieces + shape[axis + 1 :]
    order = (axis, *range(axis), *range(axis + 1, len(shape)))
    return lambda array: array.reshape(shape).transpose(order)
