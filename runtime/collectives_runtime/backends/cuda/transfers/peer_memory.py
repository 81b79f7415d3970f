"""Sends and recvs between the GPUs of one host, through the rings of sources/transfer.cu."""

import contextlib
import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

from collectives_runtime.algorithms.catalog import PEER_MEMORY, LaunchDimensions
from collectives_runtime.backends.cuda.device import ipc
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.device.shared_page import CANNOT_MAP, SharedPage
from collectives_runtime.backends.cuda.device.slots import SLOT_BYTES
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.host import segments
from collectives_runtime.backends.interface import Backend
from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.ops.calls import Call, Link
from collectives_runtime.ops.routes import Routing

from .channels import Channels, Connection
from .nccl_pair import NcclPair

#: A page holds the sender's `struct side`, and then the receiver's. Each has `arrived` there.
_SIDE_BYTES, _ARRIVED_OFFSET = 128, 24


class PeerBackend(Backend):
    name, algorithms = PEER_MEMORY, ("auto", PEER_MEMORY)

    def __init__(self, order: DeviceOrder) -> None:
        self._link, self._channels = order.topology.link, Channels(order, self.name, _connect)

    def why_not(self, call: Call) -> str | None:
        if call.links is None:
            return "it carries only sends and recvs"
        is_unasked = self._link == "pcie" and call.algorithm == "auto"
        return "it is not chosen on PCIe" if is_unasked else None

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        raise AssertionError(f"{self.name} was chosen for {call}")

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        return self._channels.schedule(calls)

    def close(self) -> None:
        self._channels.close()


class _Offer(NamedTuple):
    ring: bytes
    sides: segments.Offer
    #: The ring's last bytes, by which the receiver sees that its mapping works.
    proof: bytes


class _Ring:
    """One end. The sender owns the memory."""

    def __init__(self, order: DeviceOrder) -> None:
        self._order = order
        self._own: Any = None
        self._address, self._lock = 0, order.memory.device_slots.take(self)
        runtime.memsetAsync(self._lock, 0, SLOT_BYTES, order.memory.streams.current())

    def offer(self, files: contextlib.ExitStack) -> _Offer:
        self._own = ipc.allocate_exportable(abi.RING_BYTES)
        self._address, stream = self._own.ptr, self._order.memory.streams.current()
        runtime.memsetAsync(self._address, 0, abi.RING_BYTES, stream)
        proof = np.frombuffer(secrets.token_bytes(8), np.uint8)
        self._copy(self._address + abi.RING_BYTES - proof.size, proof.ctypes.data, proof.size)
        self._sides, offer = SharedPage.offered(files, self._order.memory.streams)
        return _Offer(ipc.export(self._own), offer, proof.tobytes())

    def accept(self, offer: _Offer) -> None:
        self._sides = SharedPage.accepted(offer.sides, self._order.memory.streams)
        self._address, seen = ipc.map_exported(offer.ring), np.zeros(len(offer.proof), np.uint8)
        self._copy(seen.ctypes.data, self._address + abi.RING_BYTES - seen.size, seen.size)
        if seen.tobytes() != offer.proof:
            raise CollectiveError("a test read gave the wrong value")

    def serve(self, channel: Any, is_send: bool) -> None:
        own, theirs = (0, _SIDE_BYTES) if is_send else (_SIDE_BYTES, 0)
        page = self._sides
        sides = page.on_device + own, page.on_host + own, page.on_host + theirs
        arrivals = page.arrivals([own + _ARRIVED_OFFSET, theirs + _ARRIVED_OFFSET])
        channel.use_ring(self._address, *sides, arrivals, self._lock)

    def drop(self) -> None:
        """A recv that nobody waits for is not on the GPU."""

    def close(self) -> None:
        if self._address and not self._own:
            with self._order.memory.streams.scope(()):
                ipc.unmap(self._address)
        ipc.retire(self, self._order.health.have_all_left if self._own else lambda: True)

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        stream = self._order.memory.streams.current()
        with self._order.health.blocking():  # peer access that is advertised but broken can hang
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream)
            runtime.streamSynchronize(stream)


def _connect(order: DeviceOrder, link: Link, channel: Any) -> Connection:
    """The sender offers a ring, and the receiver says why it cannot use it, if it cannot."""
    health, ring, (peer, is_send) = order.health, _Ring(order), link

    def attempt(step: Callable[[], Any]) -> Any:
        try:
            return step()
        except CANNOT_MAP as error:
            health.check()
            return str(error)

    if is_send:
        with contextlib.ExitStack() as files:
            health.tell(peer, "ring", attempt(lambda: ring.offer(files)))
            problem = health.hear(peer, "ring's verdict")
    else:
        offer = health.hear(peer, "ring")
        problem = offer if isinstance(offer, str) else attempt(lambda: ring.accept(offer))
        health.tell(peer, "ring's verdict", problem)
    if not problem:
        ring.serve(channel, is_send)
        return ring
    ring.close()
    if is_send:
        warnings.warn(
            f"messages from rank {health.rank} to rank {health.members[peer]} fall back to NCCL, "
            f"because the two cannot share memory: {problem}",
            stacklevel=1,
        )
    return NcclPair(order, link, channel, PEER_MEMORY)
