"""The kernels' arguments and sizes, as kernels/workspace.cuh and kernels/copy.cu declare them."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint32, c_uint64
from typing import Any

from ..launch_dimensions import MAX_BLOCKS, MAX_KERNEL_RANKS, MiB
from ..windows import MAX_SHIFTS

#: One half of the mailbox. A larger push takes several launches.
MAILBOX_BYTES = 8 * MiB
STAGING_BYTES = 32 * MiB
#: Device memory of one rank for one group.
WORKSPACE_BYTES = 50 * MiB
#: The low bits of the counter, in which blocks add up their shares of a call.
SHARE_BITS = 16
MAX_COPY_DIMENSIONS = 8
MAX_COPY_SHIFTS = 32

DEADLINE, MISMATCH = 1, 2

CONSTANTS = {
    "MAX_RANKS": MAX_KERNEL_RANKS,
    "MAX_BLOCKS": MAX_BLOCKS,
    "MAX_SHIFTS": MAX_SHIFTS,
    "MAILBOX_BYTES": MAILBOX_BYTES,
    "STAGING_BYTES": STAGING_BYTES,
    "WORKSPACE_BYTES": WORKSPACE_BYTES,
    "SHARE_BITS": SHARE_BITS,
    "MAX_COPY_DIMENSIONS": MAX_COPY_DIMENSIONS,
    "MAX_COPY_SHIFTS": MAX_COPY_SHIFTS,
}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Shift(ctypes.Structure):
    _fields_ = _fields(c_uint64, "start") + _fields(c_int64, "limit stride width")


class Status(ctypes.Structure):
    _fields_ = _fields(
        c_int64, "fault abort number absent nccl_marks nccl_started nccl_number verified"
    )


class Peer(ctypes.Structure):
    _fields_ = (
        ("workspace", c_uint64),
        *_fields(c_int64, "send_start receive_start"),
        *_fields(c_uint32, "send_bytes receive_bytes"),
        ("source_start", c_int64),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "input output"),
        ("number", c_int64),
        ("own", c_uint64),
        *_fields(c_uint32, "input_shift_count output_shift_count fingerprint position"),
        *_fields(c_uint32, "span alignment zero_bytes round"),
        ("peers", Peer * MAX_KERNEL_RANKS),
        *_fields(c_uint64, "input_translation output_translation"),
        ("zero_start", c_int64),
        ("only_source", c_int32),
        ("one_copy", c_uint32),
        *_fields(c_uint64, "status timeout_ns"),
        *_fields(Shift * MAX_SHIFTS, "input_shifts output_shifts"),
    )


class CopyDimension(ctypes.Structure):
    _fields_ = _fields(c_int64, "extent target_stride source_stride")


class Copy(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "target source"),
        ("count", c_int64),
        *_fields(c_uint32, "unit dimensions target_shift_count source_shift_count"),
        ("innermost_first", CopyDimension * MAX_COPY_DIMENSIONS),
        ("shifts", Shift * MAX_COPY_SHIFTS),
    )


def pack_shifts(packed: Any, shifts: Sequence[Any]) -> int:
    """Write a region's shifts into an array of Shift, and return how many there are."""
    for index, (start, limit, stride) in enumerate(shifts):
        dtype = start.dtype
        width = -dtype.itemsize if dtype.kind == "i" else dtype.itemsize
        packed[index] = start.data.ptr, limit, stride, width
    return len(shifts)
