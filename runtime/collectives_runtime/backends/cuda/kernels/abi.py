"""The kernels' arguments and sizes, as the files in sources/ declare them."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int32, c_int64, c_uint32, c_uint64
from itertools import chain, zip_longest
from typing import Any

from collectives_runtime.algorithms.catalog import PACKET, WARP
from collectives_runtime.algorithms.launch_dimensions import (
    CACHE_LINE,
    MAX_BLOCKS,
    MAX_KERNEL_RANKS,
    MiB,
)
from collectives_runtime.algorithms.rows import MAX_FUSED_THREADS
from collectives_runtime.memory.windows import MAX_SHIFTS, Shift
from collectives_runtime.ops.buckets import MAX_BUCKET_ARRAYS, Bucket
from collectives_runtime.ops.epilogues import MAX_ARRAYS

#: One half of the mailbox, and all the slots of reductions. A larger push takes several launches.
MAILBOX_BYTES = 8 * MiB
#: The mailbox's halves, and its senders, take turns in stripes.
STRIPE_BYTES = 4096
#: In a reduction's pushes, a warp's packets travel together.
CHUNK_BYTES = WARP * PACKET
STAGING_BYTES = 32 * MiB
#: Device memory of one rank for one group.
WORKSPACE_BYTES = 60 * MiB
#: The low bits of the counter, in which blocks add up their shares of a call.
SHARE_BITS = 16
MAX_COPY_DIMENSIONS = 8
MAX_COPY_SHIFTS = 16
#: Of one ragged call, for all peers together.
MAX_SLICES = 512
MAX_CONSTANT_BYTES = 2048
#: One direction's ring for sends and recvs: its lanes, after their cursors.
RING_LANES, LANE_BYTES = 32, MiB // 2
RING_BYTES = RING_LANES * (2 * CACHE_LINE + LANE_BYTES)
#: Of one direction.
MESSAGES_PER_LAUNCH = 4
#: The calls whose times a GPU holds until they are collected, and its memory for that.
STAMPS = 1 << 16
STAMPS_BYTES = CACHE_LINE + STAMPS * 3 * PACKET

DEADLINE, MISMATCH, OTHER_COUNT, OUTSIDE_INPUT, OUTSIDE_OUTPUT, OVERLAPPING = range(1, 7)
SIDE_BY_SIDE, NO_SUCH_EXPERT, NOT_MAPPED = range(7, 10)
LOCKS, UNLOCKS = 1, 2
#: A communicator of NCCL's remembers so many steps of graphs.
REPLAY_SLOTS = 8192

CONSTANTS = {
    "MAX_RANKS": MAX_KERNEL_RANKS,
    "MAX_BLOCKS": MAX_BLOCKS,
    "MAX_SHIFTS": MAX_SHIFTS,
    "MAILBOX_BYTES": MAILBOX_BYTES,
    "STRIPE_BYTES": STRIPE_BYTES,
    "CHUNK_BYTES": CHUNK_BYTES,
    "STAGING_BYTES": STAGING_BYTES,
    "WORKSPACE_BYTES": WORKSPACE_BYTES,
    "CACHE_LINE": CACHE_LINE,
    "SHARE_BITS": SHARE_BITS,
    "MAX_COPY_DIMENSIONS": MAX_COPY_DIMENSIONS,
    "MAX_COPY_SHIFTS": MAX_COPY_SHIFTS,
    "MAX_SLICES": MAX_SLICES,
    "MAX_CONSTANT_BYTES": MAX_CONSTANT_BYTES,
    "REPLAY_SLOTS": REPLAY_SLOTS,
    "STAMPS": STAMPS,
    "RING_LANES": RING_LANES,
    "LANE_BYTES": LANE_BYTES,
    "RING_BYTES": RING_BYTES,
    "MESSAGES_PER_LAUNCH": MESSAGES_PER_LAUNCH,
    "MAX_BUCKET_ARRAYS": MAX_BUCKET_ARRAYS,
    "MAX_EPILOGUE_ARRAYS": MAX_ARRAYS,
    "MAX_FUSED_THREADS": MAX_FUSED_THREADS,
}


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class PackedShift(ctypes.Structure):
    _fields_ = (
        *fields(c_uint64, "start limit"),
        ("stride", c_int64),
        *fields(c_uint64, "width sign_bit"),
    )


class Status(ctypes.Structure):
    _fields_ = (
        *fields(c_int64, "fault abort timeout_ns number absent verified"),
        ("refused", c_int64 * 4),
    )


class Marks(ctypes.Structure):
    _fields_ = (*fields(c_int64, "count started number expected heard"), ("eager", c_uint32))


class GroupMarks(Marks):
    _fields_ = (("replayed", c_uint64), ("replays", c_uint64 * REPLAY_SLOTS))


class Peer(ctypes.Structure):
    _fields_ = (
        ("workspace", c_uint64),
        *fields(c_int64, "send_start receive_start"),
        *fields(c_uint32, "send_bytes receive_bytes"),
        ("source_start", c_int64),
    )


Timed = c_uint64 * 3


class Arguments(ctypes.Structure):
    _fields_ = (
        *fields(c_uint64, "input output"),
        ("number", c_int64),
        ("own", c_uint64),
        *fields(c_uint32, "shift_count rows fingerprint"),
        *fields(ctypes.c_uint16, "position locking"),
        *fields(c_uint32, "span alignment zero_bytes round"),
        ("shifts", PackedShift * 2 * MAX_SHIFTS),
        ("timed", Timed),
        ("peers", Peer * MAX_KERNEL_RANKS),
        *fields(c_uint64, "input_translation output_translation"),
        ("zero_start", c_int64),
        ("only_source", c_int32),
        ("staged_peer", c_uint32),
        ("status", c_uint64),
    )


class List(ctypes.Structure):
    _fields_ = (
        *fields(c_uint32, "count row_bytes"),
        *fields(c_uint32 * MAX_BUCKET_ARRAYS, "starts lengths"),
        *fields(c_uint64 * MAX_BUCKET_ARRAYS, "inputs outputs"),
    )

    @classmethod
    def of(cls, bucket: Bucket) -> "List":
        return cls(len(bucket.indices), bucket.row_bytes, bucket.starts, bucket.lengths)


class EpilogueArrays(ctypes.Structure):
    _fields_ = fields(c_uint64 * MAX_ARRAYS, "inputs outputs")

    @classmethod
    def within(cls, arguments: Arguments) -> "EpilogueArrays":
        return cls.from_buffer(arguments, Arguments.shifts.offset)


class Table(ctypes.Structure):
    _fields_ = (
        ("columns", c_uint64 * 4),
        *fields(c_int64, "sender_places input_rows output_rows row_bytes"),
        ("own", c_int64 * MAX_KERNEL_RANKS * 4),
    )


class TokenSizes(ctypes.Structure):
    _fields_ = fields(c_uint32, "tokens max_tokens id_words unused")


class Dispatch(TokenSizes):
    _fields_ = fields(c_uint64 * 4, "inputs") + fields(c_uint64 * 6, "outputs")


class Combine(TokenSizes):
    _fields_ = fields(c_uint64 * 2, "inputs outputs")


class Extent(ctypes.Structure):
    _fields_ = fields(c_uint32, "rows row_bytes")


class Constant(ctypes.Structure):
    _fields_ = (*fields(c_uint64, "target count"), ("bytes", ctypes.c_uint8 * MAX_CONSTANT_BYTES))


class CopyDimension(ctypes.Structure):
    _fields_ = fields(c_int64, "extent target_stride source_stride")


class Copy(ctypes.Structure):
    _fields_ = (
        *fields(c_uint64, "input output"),
        ("count", c_int64),
        *fields(c_uint32, "unit dimensions shift_count"),
        ("innermost_first", CopyDimension * MAX_COPY_DIMENSIONS),
        ("shifts", PackedShift * 2 * MAX_COPY_SHIFTS),
    )


_PACK_SHIFT = struct.Struct("QQqQQ").pack_into


def pack_shifts(
    arguments: Arguments | Copy,
    of_input: Sequence[Shift],
    of_output: Sequence[Shift],
    *,
    address: Callable[[Any], int],
) -> None:
    """Through `struct`, which is several times faster here than ctypes."""
    arguments.shift_count = max(len(of_input), len(of_output))
    offset = type(arguments).shifts.offset
    for shift in chain.from_iterable(zip_longest(of_input, of_output)):
        values = 0, 0, 0, 0, 0
        if shift:
            dtype = shift.start.dtype
            sign_bit = (dtype.kind == "i") << 8 * dtype.itemsize - 1
            values = address(shift.start), shift.limit, shift.stride, dtype.itemsize, sign_bit
        _PACK_SHIFT(arguments, offset, *values)
        offset += ctypes.sizeof(PackedShift)
