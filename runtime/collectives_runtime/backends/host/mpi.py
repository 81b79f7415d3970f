"""MPI as the carrier of NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from collectives_runtime.backends.messages import Message
from collectives_runtime.bootstrap.mpi.bootstrap import FIRST_DATA_TAG, MpiBootstrap, MpiRequests
from collectives_runtime.memory.streams import Request

_INTEGER_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "and": MPI.BAND, "or": MPI.BOR, "xor": MPI.BXOR}
_SIGNED_OPS = {"min": MPI.MIN, "max": MPI.MAX}
_FLOAT_OPS = {"sum": MPI.SUM, "prod": MPI.PROD}
#: What MPI libraries get right. They saturate small integers, drop NaN from min and max, round
#: 16-bit floats at each step, and some compare unsigned integers as signed.
_SOUND_OPS = {
    "uint32": _INTEGER_OPS,
    "uint64": _INTEGER_OPS,
    "int32": _SIGNED_OPS,
    "int64": _SIGNED_OPS,
    "float32": _FLOAT_OPS,
    "float64": _FLOAT_OPS,
}


class MpiLibrary:
    name = "mpi"

    def __init__(self, bootstrap: MpiBootstrap) -> None:
        self._health, self._comm = bootstrap.health, bootstrap.comm

    def reduces(self, dtype: np.dtype, op: str) -> bool:
        return op in _SOUND_OPS.get(dtype.name, ())

    def reduce(self, x: np.ndarray, out: np.ndarray | None, op: str, root: int | None) -> Request:
        operator, datatype = _SOUND_OPS[x.dtype.name][op], MPI.Datatype.fromcode(x.dtype.char)
        source, target = [x, datatype], None if out is None else [out, datatype]
        if root is None:
            return self._work(self._comm.Iallreduce(source, target, operator))
        return self._work(self._comm.Ireduce(source, target, operator, root))

    def all_gather(self, x: np.ndarray, out: np.ndarray) -> Request:
        return self._work(self._comm.Iallgather(x, out))

    def broadcast(self, array: np.ndarray, root: int) -> Request:
        return self._work(self._comm.Ibcast(array, root))

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], tags: tuple[int, int]
    ) -> Request:
        said, heard = (FIRST_DATA_TAG + tag for tag in tags)
        requests = [self._comm.Irecv(array, peer, heard) for peer, array in receives]
        requests += [self._comm.Isend(array, peer, said) for peer, array in sends]
        return self._work(*requests)

    def open(self) -> None:
        """The communicator is the bootstrap's."""

    def _work(self, *requests: Any) -> Request:
        return MpiRequests(self._health, list(requests))
