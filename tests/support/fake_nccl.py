"""NCCL on the fake driver. Sends and recvs move their bytes, and collectives are only noted."""

import collections
import ctypes
import functools
import queue
import threading
from ctypes import c_int, c_size_t, c_uint64

from tests.support.fake_driver import PATIENCE_SECONDS, FakeLibrary, driver, takes

_MOST_RANKS = 256


def handle_of(communicator, rank):
    """Ranks that give the same number are in one communicator."""
    return communicator * _MOST_RANKS + rank


def _collective(name, *options):
    @takes(c_uint64, c_uint64, c_size_t, *[c_int] * len(options), c_uint64, c_uint64)
    def method(self, x, out, count, *rest):
        *values, _, stream = rest
        named = dict(zip(options, values, strict=True))
        driver().enqueue(stream, name, x=x, out=out, count=count, **named)

    return method


class FakeNccl(FakeLibrary):
    def __init__(self):
        super().__init__()
        self._links = collections.defaultdict(queue.SimpleQueue)
        #: By thread, the sends and recvs of its open group.
        self._groups = {}

    def reset(self):
        """Gives the misuses."""
        self.errors.clear()
        self._links.clear()
        misuses, self.misuses = self.misuses, []
        return misuses

    ncclAllGather = _collective("all_gather", "type")
    ncclAllReduce = _collective("all_reduce", "type", "op")
    ncclBroadcast = _collective("broadcast", "type", "root")
    ncclReduce = _collective("reduce", "type", "op", "root")
    ncclReduceScatter = _collective("reduce_scatter", "type", "op")

    @takes()
    def ncclGroupStart(self):
        assert threading.get_ident() not in self._groups, "a group was left open"
        self._groups[threading.get_ident()] = []

    @takes(c_uint64, c_size_t, c_int, c_int, c_uint64, c_uint64)
    def ncclSend(self, address, count, dtype, peer, handle, stream):
        self._post(stream, handle, True, peer, address, count)

    @takes(c_uint64, c_size_t, c_int, c_int, c_uint64, c_uint64)
    def ncclRecv(self, address, count, dtype, peer, handle, stream):
        self._post(stream, handle, False, peer, address, count)

    @takes()
    def ncclGroupEnd(self):
        group = self._groups.pop(threading.get_ident())
        if group:
            ((stream, handle),) = {place for place, _ in group}
            posts = [post for _, post in group]
            moves = [self._move(handle, *post) for post in sorted(posts, key=lambda p: not p[0])]
            details = {"communicator": handle // _MOST_RANKS, "posts": posts}
            driver().enqueue(stream, "nccl", lambda: [move() for move in moves], **details)

    def _post(self, stream, handle, *post):
        self._groups[threading.get_ident()].append(((stream, handle), post))

    def _move(self, handle, is_send, peer, address, count):
        theirs = handle_of(handle // _MOST_RANKS, peer)
        link = self._links[(handle, theirs) if is_send else (theirs, handle)]

        def receive():
            data = link.get(timeout=PATIENCE_SECONDS)
            ctypes.memmove(address, data, min(len(data), count))

        return (lambda: link.put(ctypes.string_at(address, count))) if is_send else receive


@functools.cache
def nccl():
    return FakeNccl()
