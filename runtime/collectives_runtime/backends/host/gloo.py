"""Gloo as the carrier of NumPy arrays, in a job that has no MPI.

Gloo's own deadline closes every connection and says nothing of who was late. So it gets none, and
every wait is ours.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed import ProcessGroupGloo, ReduceOp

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
from .gloo_addresses import AddressBook, gather_addresses, swap_addresses

_FOR_EVER, _AT_ONCE = timedelta(days=365), timedelta(milliseconds=1)
#: For a thread that waits for addresses to see that its group has failed.
_CONNECTING_SECONDS = 0.1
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
    """Collectives use a mesh, and sends and recvs a connection of their pair. Each comes with the
    first call that needs it. With the mesh, this becomes its bootstrap's `Carrier`."""

    name = "gloo"

    def __init__(self, bootstrap: StoreBootstrap) -> None:
        self._bootstrap, self._health = bootstrap, bootstrap.health
        self._size = len(self._health.members)
        #: By peer, and None for the mesh. Each is made by a thread, of which it is the result.
        self._connections: dict[int | None, _Waiter] = {}
        #: Shared by the pairs, because each device has a thread.
        self._devices: list[Any] = []
        self._lock = threading.Lock()
        #: Those that may be inside a transfer of Gloo's.
        self._waiters: set[_Waiter] = set()
        self._is_released = False
        never_destroy_in_child(self)
        self._health.releases.append(self._release)

    def open(self) -> None:
        if not self._bootstrap.carrier:
            _GlooWork(self._health, self._connection(None)).wait()
            self._bootstrap.carrier = self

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
        def post(gloo: Any, peer_of: Callable[[int], int]) -> list[Any]:
            works = [gloo.recv([_tensor(array)], peer_of(p), tags[1]) for p, array in receives]
            return works + [gloo.send([_tensor(array)], peer_of(p), tags[0]) for p, array in sends]

        if tags[0] == Tag.COLLECTIVE:
            return self._transfer(self._connection(None), partial(post, peer_of=int), [])
        [peer] = {peer for peer, _ in (*sends, *receives)}
        in_pair = partial(post, peer_of=lambda p: int(p > self._health.position))
        return self._transfer(self._connection(peer), in_pair, [peer])

    def gather_word(self, word: int) -> list[int]:
        words = np.empty(self._size, np.int64)
        self.all_gather(np.array([word], np.int64), words).wait()
        return words.tolist()

    def _connection(self, peer: int | None) -> "_Waiter":
        with self._lock:
            if not self._is_released:
                if peer not in self._connections:
                    connect = partial(self._connect, peer, self._health.current)
                    self._connections[peer] = _Waiter(connect)
                return self._connections[peer]
        self._health.check()
        raise AssertionError("Gloo was released while its group was sound")

    def _connect(self, peer: int | None, number: int) -> "_Connection":
        health = self._health
        try:
            with health.serving(number, in_background=True):
                if peer is None:
                    book = AddressBook(partial(gather_addresses, self._bootstrap))
                    gloo = ProcessGroupGloo(book, health.position, self._size, _FOR_EVER)
                else:
                    book = AddressBook(partial(swap_addresses, health, peer))
                    place = int(health.position > peer)
                    gloo = ProcessGroupGloo(book, place, 2, self._pair_options())
                book.share()  # in case Gloo has been told to connect lazily
        except CollectiveError:
            raise
        except (RuntimeError, ValueError) as error:
            raise CollectiveError(
                f"Gloo could not connect rank {health.rank} ({headline(error)}); name a "
                "network that all hosts share in GLOO_SOCKET_IFNAME"
            ) from None
        return _Connection(gloo, book)

    def _pair_options(self) -> Any:
        with self._lock:
            if not self._devices:
                name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
                named = partial(ProcessGroupGloo.create_device, interface=name)
                self._devices = [named() if name else ProcessGroupGloo.create_default_device()]
            options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._threads, options._timeout = self._devices, 1, _FOR_EVER
        return options

    def _collective(self, start: Callable[[Any], Any]) -> Request:
        return _GlooWork(self._health, start(self._connection(None).wait().gloo))

    def _transfer(
        self, connection: "_Waiter", post: Callable[[Any], list[Any]], awaited: Sequence[int]
    ) -> Request:
        """It must not block while a pair connects: the call may have other peers."""

        def run() -> None:
            connection.join()
            with self._lock:
                if self._is_released:
                    raise RuntimeError("the connection is closed")
                self._waiters = {*filter(_Waiter.is_alive, self._waiters), waiter}
                works = post(connection.wait().gloo)
            for work in works:
                work.wait()

        with self._lock:
            waiter = _Waiter(run)
        return _GlooWork(self._health, waiter, awaited)

    def _release(self) -> None:
        """Gloo has no abort, but a receive that times out ends all that is pending.

        Gloo also resets a connection that it closes, which loses what is still on its way. So a
        sound group keeps them until all its ranks have left."""
        with self._lock:
            connections, self._connections = self._connections, {}
            self._is_released, self._devices = True, []
        for connection in connections.values():
            connection.join(_CONNECTING_SECONDS)
            if connection.result:
                gloo = connection.result.gloo
                for peer in set(range(gloo.size())) - {gloo.rank()}:
                    with contextlib.suppress(RuntimeError):  # also if this peer has gone already
                        gloo.recv([torch.empty(1)], peer, Tag.UNUSED).wait(_AT_ONCE)
        while self._waiters:
            self._waiters.pop().join()


class _Connection(NamedTuple):
    gloo: Any
    #: Gloo does not keep a store that is written in Python alive.
    book: AddressBook


class _Waiter(threading.Thread):
    """Makes a call that can be neither polled nor interrupted, and looks like Gloo's own work."""

    def __init__(self, call: Callable[[], Any]) -> None:
        super().__init__(name="collectives-gloo", daemon=True)
        self._call = call
        self.result: Any = None
        self._error: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            self.result = self._call()
        except Exception as error:
            self._error = error.with_traceback(None)  # whose frames would keep Gloo's sockets
        finally:
            del self._call

    def is_completed(self) -> bool:
        self.join(_NAP_SECONDS)  # spinning would keep the GIL from it
        return not self.is_alive()

    def wait(self) -> Any:
        if self._error:
            raise self._error
        return self.result


class _GlooWork:
    def __init__(self, health: Health, work: Any, awaited: Sequence[int] = ()) -> None:
        self._health, self._work, self._awaited = health, work, awaited

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def wait(self) -> None:
        self._health.wait(self.is_completed)
        try:
            self._work.wait()
        except CollectiveError:
            self._health.check()  # so that the failure counts as seen
            raise
        except RuntimeError:
            _fail_connection(self._health, self._awaited)


def _fail_connection(health: Health, awaited: Sequence[int]) -> None:
    """A rank that fails or leaves closes its connections. Its reason comes more slowly."""
    end = clock.now() + ANSWER_SECONDS
    health.wait(lambda: clock.now() > end, lambda: awaited)
    health.give_up(Cause.CONNECTION)


def _tensor(array: np.ndarray) -> Any:
    """PyTorch warns of an array that cannot be written."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())
