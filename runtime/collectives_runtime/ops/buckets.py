"""Small arrays of a list, which travel as one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from collectives_runtime.arguments import ceil_div

from .calls import ArrayInfo, Call

#: Arrays of a list that are smaller travel together, unless their back end says otherwise.
BUCKET_THRESHOLD = 1 << 20
#: Their addresses must fit in a kernel's arguments.
MAX_BUCKET_ARRAYS = 128
_MAX_BUCKET_BYTES = 16 << 20
#: Each array starts on a packet of our kernels.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Bucket:
    """A packed array has a row for each piece. A row has that piece of every member."""

    #: On the packed input.
    call: Call
    #: By member: its index in the list, the bytes of one of its pieces, and where in a row they go.
    indices: tuple[int, ...]
    lengths: tuple[int, ...]
    starts: tuple[int, ...]
    row_bytes: int
    input_rows: int
    output_rows: int


def buckets_of(call: Call, small: Sequence[int]) -> list[Bucket]:
    """Of the items at these indices. Arrays that only move share one whatever their types."""
    assert call.items is not None
    filling: dict[np.dtype, list[list[int]]] = {}
    room: dict[np.dtype, int] = {}
    for index in small:
        operand = call.items[index].operand
        dtype = operand.dtype if call.spec.reduces else np.dtype("uint8")
        nbytes = operand.nbytes * (call.group_size if call.spec.joins else 1)
        if room.get(dtype, -1) < nbytes or len(filling[dtype][-1]) == MAX_BUCKET_ARRAYS:
            filling.setdefault(dtype, []).append([])
            room[dtype] = _MAX_BUCKET_BYTES
        filling[dtype][-1].append(index)
        room[dtype] -= nbytes
    if not call.items:  # the rank still takes part
        filling = {call.operand.dtype: [[]]}
    return [_bucket(call, indices, dtype) for dtype, full in filling.items() for indices in full]


def _bucket(call: Call, indices: Sequence[int], dtype: np.dtype) -> Bucket:
    spec, size = call.spec, call.group_size
    input_rows, output_rows = size if spec.splits else 1, size if spec.joins else 1
    lengths = tuple(call.operands[index].nbytes // input_rows for index in indices)
    padded = (ceil_div(length, _ALIGNMENT) * _ALIGNMENT for length in lengths)
    *starts, row_bytes = accumulate(padded, initial=0)
    packed = replace(
        call,
        operands=(ArrayInfo((input_rows * row_bytes // dtype.itemsize,), dtype),),
        options={name: 0 if name == "axis" else value for name, value in call.options.items()},
        items=None,
        step_of=call.fingerprint,
    )
    return Bucket(
        packed, tuple(indices), lengths, tuple(starts), row_bytes, input_rows, output_rows
    )
