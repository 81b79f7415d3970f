"""Gloo as the carrier of NumPy arrays, in a job that has no MPI.

Gloo's own deadline closes every connection and says nothing of who was late. So it gets none, and
every wait is ours.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch.distributed import ProcessGroupGloo, ReduceOp, Store

from collectives_runtime.backends.messages import Message
from collectives_runtime.bootstrap.store.bootstrap import StoreBootstrap
from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.fork import never_destroy_in_child
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.messenger import ANSWER_SECONDS
from collectives_runtime.faults.wording import headline
from collectives_runtime.memory.streams import Request

from .carrier import Tag

_FOR_EVER = timedelta(days=365)
#: Short, because a rank may poll several transfers in turn.
_NAP_SECONDS = 0.001

_FLOAT_OPS = {"sum": ReduceOp.SUM, "prod": ReduceOp.PRODUCT}
_INTEGER_OPS = _FLOAT_OPS | {"and": ReduceOp.BAND, "or": ReduceOp.BOR, "xor": ReduceOp.BXOR}
_SIGNED_OPS = {"min": ReduceOp.MIN, "max": ReduceOp.MAX}
#: What Gloo gets right. It drops NaN from min and max, and rounds 16-bit floats at each step. It
#: has no wide unsigned integers, but for these operators the signed ones give the same bits.
_SOUND_OPS = {
    "uint32": _INTEGER_OPS,
    "uint64": _INTEGER_OPS,
    "int32": _SIGNED_OPS,
    "int64": _SIGNED_OPS,
    "float32": _FLOAT_OPS,
    "float64": _FLOAT_OPS,
}


class GlooLibrary:
    """It is also its bootstrap's `Carrier`."""

    name = "gloo"

    def __init__(self, bootstrap: StoreBootstrap) -> None:
        self._bootstrap, self._health = bootstrap, bootstrap.health
        self._size = len(self._health.members)
        # Gloo does not keep a store that is written in Python alive.
        self._addresses = _AddressBook(bootstrap)
        self._gloo = self._connect()
        self._releasing, self._listing = threading.Lock(), threading.Lock()
        #: Those that may be inside Gloo.
        self._waiters: list[_Waiter] = []
        never_destroy_in_child(self)
        self._health.releases.append(self._release)
        bootstrap.carrier = self

    def reduces(self, dtype: np.dtype, op: str) -> bool:
        return op in _SOUND_OPS.get(dtype.name, ())

    def reduce(self, x: np.ndarray, out: np.ndarray | None, op: str, root: int | None) -> Request:
        operator = _SOUND_OPS[x.dtype.name][op]
        total = np.empty_like(x) if out is None else out  # Gloo works in place, on every rank
        total[...] = x
        tensor = _tensor(total.view(f"i{x.itemsize}") if x.dtype.kind == "u" else total)
        if root is None:
            return self._collective(lambda gloo: gloo.allreduce(tensor, operator))
        return self._collective(lambda gloo: gloo.reduce(tensor, root, operator))

    def all_gather(self, x: np.ndarray, out: np.ndarray) -> Request:
        pieces = list(_tensor(out).chunk(self._size))
        return self._collective(lambda gloo: gloo.allgather([pieces], [_tensor(x)]))

    def broadcast(self, array: np.ndarray, root: int) -> Request:
        return self._collective(lambda gloo: gloo.broadcast(_tensor(array), root))

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], tags: tuple[int, int]
    ) -> Request:
        gloo, works, (said, heard) = self._open_gloo(), [], tags
        awaited = [] if said == Tag.COLLECTIVE else [peer for peer, _ in (*sends, *receives)][:1]
        try:
            works += [gloo.recv([_tensor(array)], peer, heard) for peer, array in receives]
            works += [gloo.send([_tensor(array)], peer, said) for peer, array in sends]
        except RuntimeError:
            _fail_connection(self._health, awaited)
        waiter = _Waiter(lambda: [work.wait() for work in works])
        with self._listing:
            self._waiters = [*filter(_Waiter.is_alive, self._waiters), waiter]
        return _GlooWork(self._health, waiter, awaited)

    def close(self) -> None:
        """Gloo resets a connection that it closes, which loses what is still on its way. So the
        ranks first agree, through the store, that they have finished."""
        self._bootstrap.carrier = None
        self._bootstrap.all_gather(0)
        self._release()

    def gather_word(self, word: int) -> list[int]:
        words = np.empty(self._size, np.int64)
        self.all_gather(np.array([word], np.int64), words).wait()
        return words.tolist()

    def _connect(self) -> Any:
        def connect() -> Any:
            gloo = ProcessGroupGloo(self._addresses, self._health.position, self._size, _FOR_EVER)
            self._addresses.share()  # in case Gloo has been told to connect lazily
            return gloo

        waiter = _Waiter(connect)
        self._health.wait(waiter.is_completed)
        try:
            return waiter.wait()
        except RuntimeError as error:
            raise CollectiveError(
                f"Gloo could not connect rank {self._health.rank} ({headline(error)}); name a "
                "network that all hosts share in GLOO_SOCKET_IFNAME"
            ) from None

    def _collective(self, start: Callable[[Any], Any]) -> Request:
        return _GlooWork(self._health, start(self._open_gloo()))

    def _open_gloo(self) -> Any:
        gloo = self._gloo
        if gloo is None:
            self._health.check()
        return gloo

    def _release(self) -> None:
        """Gloo has no abort, but a receive that times out ends all that is pending."""
        with self._releasing:
            gloo, self._gloo = self._gloo, None
            if gloo is None:
                return
            for peer in set(range(self._size)) - {self._health.position}:
                with contextlib.suppress(RuntimeError):  # also if this peer has gone already
                    gloo.recv([torch.empty(1)], peer, Tag.UNUSED).wait(timedelta(milliseconds=1))
            for waiter in self._waiters:
                waiter.join()


class _AddressBook(Store):
    """Gloo publishes an address and then reads the others'. This makes that one step of the
    bootstrap, which has a deadline and leaves no keys behind."""

    def __init__(self, bootstrap: StoreBootstrap) -> None:
        super().__init__()
        self._all_gather = bootstrap.all_gather
        self._unshared: dict[str, bytes] = {}
        self._known: dict[str, bytes] = {}

    def share(self) -> None:
        if self._unshared:
            for theirs in self._all_gather(0, self._unshared):
                self._known |= theirs
            self._unshared = {}

    def set(self, key: str, value: bytes) -> None:
        self._unshared[key] = value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.share()

    def get(self, key: str) -> bytes:
        self.share()
        return self._known[key]


class _Waiter(threading.Thread):
    """Makes a call that can be neither polled nor interrupted, and looks like Gloo's own work."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(name="collectives-gloo", daemon=True)
        self._call = call
        self._result: Any = None
        self._error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self._result = self._call()
        except Exception as error:
            self._error = error
        finally:
            del self._call

    def is_completed(self) -> bool:
        self.join(_NAP_SECONDS)  # spinning would keep the GIL from it
        return not self.is_alive()

    def wait(self) -> Any:
        if self._error:
            raise self._error
        return self._result


class _GlooWork:
    def __init__(self, health: Health, work: Any, awaited: Sequence[int] = ()) -> None:
        self._health, self._work, self._awaited = health, work, awaited

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def wait(self) -> None:
        self._health.wait(self.is_completed)
        try:
            self._work.wait()
        except RuntimeError:
            _fail_connection(self._health, self._awaited)


def _fail_connection(health: Health, awaited: Sequence[int]) -> None:
    """A rank that fails or leaves closes its connections. Its reason comes more slowly."""
    end = clock.now() + ANSWER_SECONDS
    health.wait(lambda: clock.now() > end, lambda: awaited, deadline=False)
    health.give_up(Cause.CONNECTION)


def _tensor(array: np.ndarray) -> Any:
    """PyTorch warns of an array that cannot be written."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())
