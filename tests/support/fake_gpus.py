"""Ranks that call backends/cuda/native/ on the fake driver. No call blocks its host on a peer, so
one thread can play them all."""

import ctypes
import functools
import itertools
import mmap
import time

import numpy as np

from collectives_runtime.backends.cuda.device.copies import copy_arguments
from collectives_runtime.backends.cuda.extension import LaunchArguments, native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults.flight_recorder import FlightRecorder
from collectives_runtime.memory.windows import Region
from tests.support.fake_driver import KERNELS, PATIENCE_SECONDS, driver
from tests.support.fake_nccl import handle_of, nccl

#: As NcclCall in nccl/communicator.py.
ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SENDS_AND_RECVS = range(6)
#: Of a message that the ring cannot hold.
LARGE = abi.RING_LANES * abi.LANE_BYTES + 1
_SIDE_BYTES, _ARRIVED_OFFSET, _NO_LIMIT = 128, 24, 1 << 60


def address(array):
    return array.ctypes.data


def wait_until(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.001)


class Gpu:
    """One process's. The test plays the reaper."""

    def __init__(self):
        self.stream, self.wakes = 0, 0
        self.device = native.Device(
            find=driver().find,
            context=id(self),
            highest_priority=0,
            current_stream=lambda of_torch: self.stream,
            wake_reaper=lambda: setattr(self, "wakes", self.wakes + 1),
            most_held_bytes=_NO_LIMIT,
        )
        self.device.use_kernels(*range(1, len(KERNELS) + 1))

    def reset(self):
        self.device.take_finished()
        self.device.parked.clear()
        self.device.most_held_bytes, self.wakes = _NO_LIMIT, 0
        assert self.device.let_reaper_sleep(), "something is held for ever"


#: Tests share these, because a device and its thread last as long as the process.
_gpu_of = functools.cache(lambda rank: Gpu())


class Ring:
    """One direction's memory."""

    def __init__(self):
        self._ring = np.frombuffer(mmap.mmap(-1, abi.RING_BYTES), np.uint8)
        self._sides = np.frombuffer(mmap.mmap(-1, 2 * _SIDE_BYTES), np.uint64).reshape(2, -1)
        self._locks = np.zeros((2, 2), np.uint64)

    def serve(self, channel, is_send):
        own, theirs = (address(self._sides[int(side)]) for side in (not is_send, is_send))
        words = [(side + _ARRIVED_OFFSET,) * 2 for side in (own, theirs)]
        arrivals, lock = native.Arrivals(self, words), address(self._locks[int(is_send)])
        channel.use_ring(address(self._ring), own, own, theirs, arrivals, lock)

    def is_locked(self, is_send):
        return bool(self._locks[int(is_send), 0])

    def has_offered(self, is_send):
        started, _, offered = self._sides[int(not is_send), :3]
        return offered > started


class Member:
    """One rank of one group. Its calls go to the current stream, unless they name another."""

    def __init__(self, group, position, share):
        self.group, self.position, self.gpu = group, position, _gpu_of(position)
        self.status, self.channels, self.marks = abi.Status(), {}, {}
        #: Of the latest call, and of those for which `after_failure` was called.
        self.number, self.lost = 0, []
        #: Each call of a channel's `connect`: its peer, whether it sends, and whether it waits.
        self.connects, self._connected = [], set()
        #: Memory that kernels may touch.
        self.kept = []
        self.recorder = FlightRecorder(tuple(range(group.size)))
        self.queue = native.Queue(
            device=self.gpu.device,
            status=ctypes.addressof(self.status),
            share=share,
            timer=self.recorder.timer,
            explain=self._explain,
            after_failure=lambda request, number: self.lost.append(number),
            await_connections=None,
        )
        self.status.timeout_ns = PATIENCE_SECONDS * 10**9 // 2

    @property
    def stream(self):
        return self.gpu.stream

    def synchronize(self):
        driver().synchronize(self.stream)

    def launch(self, launcher, inputs=(), outputs=(), slices=None, *, stream=None, **options):
        """`options` are LaunchArguments. Arrays live as long as the test, whoever holds them."""
        self.number += 1
        launch = LaunchArguments(self.stream if stream is None else stream, self.number, **options)
        sends = [self._operand(array, is_written=False) for array in inputs]
        recvs = [self._operand(array, is_written=True) for array in outputs]
        slices = None if slices is None else np.array(slices, np.int64).tobytes()
        return native.launch(launcher, launch, sends, recvs, slices)

    def collective(self, blocks=0, tells_arrival=False, **options):
        """Gives what the driver got for it, and its request."""
        inner = self.nccl_launcher(ALL_REDUCE, is_marked=False)
        request = self.launch(self.queue.launcher(inner, blocks, tells_arrival), **options)
        return driver().launched("all_reduce")[-1], request

    def nccl_launcher(
        self, kind, count=0, codes=(0, 0, 0), slices=(), *, is_marked=True, fingerprint=7
    ):
        """`codes` are the type, the operator and the root."""
        slices, is_connected = np.array(slices, np.int64).tobytes(), self.is_connected
        marking = is_marked, fingerprint
        return self.communicator.launcher(kind, *marking, count, *codes, slices, is_connected)

    @functools.cached_property
    def communicator(self):
        return self._communicator(None, self.position, len(self.group.members))

    @functools.cached_property
    def is_connected(self):
        return np.ones((len(self.group.members), 2), bool)

    def exchange(self, sends=(), recvs=(), *, fingerprint=7, **options):
        """Each send and recv is a peer and an array."""
        messages = tuple(
            (self.channel(peer, is_send), array.nbytes, fingerprint)
            for is_send, side in ((True, sends), (False, recvs))
            for peer, array in side
        )
        arrays = ([array for _, array in side] for side in (sends, recvs))
        return self.launch(native.for_transfers(self.queue, messages), *arrays, **options)

    def send(self, peer, x, **options):
        return self.exchange(sends=[(peer, x)], **options)

    def recv(self, peer, out, **options):
        return self.exchange(recvs=[(peer, out)], **options)

    isend = functools.partialmethod(send, is_async=True)
    irecv = functools.partialmethod(recv, is_async=True)

    def channel(self, peer, is_send):
        if (peer, is_send) not in self.channels:
            sender, receiver = self._ends(peer, is_send)
            self.channels[peer, is_send] = native.Channel(
                queue=self.queue,
                peer=peer,
                is_send=is_send,
                rank_pair=sender * len(self.group.members) + receiver,
                connect=functools.partial(self._start_connecting, peer, is_send),
            )
        return self.channels[peer, is_send]

    def connect(self, peer, is_send):
        if (peer, is_send) in self._connected:
            return
        self._connected.add((peer, is_send))
        channel, ends = self.channel(peer, is_send), self._ends(peer, is_send)
        if self.group.route(*ends) == "ring":
            self.group.ring(*ends).serve(channel, is_send)
        else:
            channel.use_nccl(self._communicator(ends, int(not is_send), 2))

    def await_offer(self, peer, is_send):
        """Until the progress thread has seen that only the peer keeps a message back, and has
        decided what to do about it."""
        ring = self.group.ring(*self._ends(peer, is_send))
        wait_until(lambda: ring.has_offered(is_send))
        self.channel(peer, is_send).is_idle()  # takes the lock that the thread decides under

    def _ends(self, peer, is_send):
        return (self.position, peer) if is_send else (peer, self.position)

    def _start_connecting(self, peer, is_send, waits):
        self.connects.append((peer, is_send, waits))
        if waits or self.group.connects_at_once:
            self.connect(peer, is_send)

    def _communicator(self, ends, rank, size):
        self.marks[ends] = abi.Marks() if ends else abi.GroupMarks()
        self.kept.append(counts := np.zeros(8, np.uint64))
        return native.Communicator(
            queue=self.queue,
            find=nccl().find,
            handle=handle_of(self.group.communicator_number(ends), rank),
            rank=rank,
            size=size,
            marks=ctypes.addressof(self.marks[ends]),
            counts=address(counts),
        )

    def _operand(self, array, *, is_written):
        dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        self.kept.append((array, dense))
        if dense is array:
            return (address(array),)
        target, source = (array, dense) if is_written else (dense, array)
        copies = copy_arguments(Region(target), Region(source), address)
        return address(dense), b"".join(map(bytes, copies))

    def _explain(self, error):
        raise CollectiveError(f"error {error}")


class Group:
    _numbers = itertools.count(1)

    def __init__(self, size, share, route, connects_at_once):
        self.route = route if callable(route) else lambda sender, receiver: route
        self.size, self.connects_at_once = size, connects_at_once
        self.ring = functools.cache(lambda sender, receiver: Ring())
        self.communicator_number = functools.cache(lambda ends: next(self._numbers))
        shares = np.broadcast_to(share, size).tolist()
        self.members = [Member(self, position, own) for position, own in enumerate(shares)]


class Gpus:
    """One test's. Members at the same position of different groups are one rank."""

    def __init__(self):
        self.driver, self.nccl, self._members = driver(), nccl(), []

    def group(self, size=2, *, share=4, route="ring", connects_at_once=True):
        """`route` is "ring" or "nccl", or gives one of those for a sender and a receiver."""
        members = Group(size, share, route, connects_at_once).members
        for member in members:
            if not any(member.gpu is other.gpu for other in self._members):
                member.gpu.stream = self.driver.stream()
        self._members += members
        return members

    def close(self):
        for member in self._members:
            member.status.abort = 1
            for channel in member.channels.values():
                channel.leave()
        misuses = self.driver.reset() + self.nccl.reset()
        for member in self._members:
            member.gpu.reset()
            member.kept.clear()
        assert misuses == []
