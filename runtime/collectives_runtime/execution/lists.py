"""One call on a list of arrays, as a few calls on single arrays and on buckets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.buckets import Bucket

from .dispatcher import native
from .thunks import Thunk


class Part(NamedTuple):
    #: Of the arrays that the thunk takes.
    indices: tuple[int, ...]
    thunk: Thunk


class InParts(Thunk):
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self.meets_on_host = any(part.thunk.meets_on_host for part in parts)
        if len(parts) == 1:
            self.native = parts[0].thunk.native
        elif all(part.thunk.native for part in parts):
            self.native = native.in_parts(tuple((p.indices, p.thunk.native) for p in parts))

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        for indices, thunk in self._parts:
            thunk.launch([inputs[i] for i in indices], [outputs[i] for i in indices], stream)


class Packing(Thunk):
    """Copies a bucket's members into one array for `inner`, and their results out of another."""

    def __init__(
        self,
        inner: Thunk,
        bucket: Bucket,
        memory: Memory,
        pack_natively: Callable[[object, Bucket], object],
    ) -> None:
        self._inner, self._bucket, self._memory = inner, bucket, memory
        self.native = inner.native and pack_natively(inner.native, bucket)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        bucket, memory = self._bucket, self._memory
        (operand,), (result,) = bucket.call.operands, bucket.call.results(0)
        with memory.scratch(*operand) as x, memory.scratch(*result) as out:
            memory.kernels.pack(bucket, [source.view for source in inputs], x)
            self._inner.launch([Region(x)], [Region(out)], stream)
            memory.kernels.pack(bucket, [target.view for target in outputs], out, unpacks=True)


def pack_on_host(inner: object, bucket: Bucket) -> object:
    """A launcher that packs, calls the launcher `inner`, and unpacks."""
    members = np.array([bucket.starts, bucket.lengths], np.uintp).T.tobytes()
    return native.packing(inner, members, bucket.row_bytes, bucket.input_rows, bucket.output_rows)
