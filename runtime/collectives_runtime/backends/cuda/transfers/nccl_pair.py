"""A direction on a communicator of its own, so that NCCL orders it with nothing else."""

from typing import Any

import cupy

from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.nccl import library
from collectives_runtime.backends.cuda.nccl.communicator import NcclCall, NcclCommunicator
from collectives_runtime.ops.calls import Link


class NcclPair:
    def __init__(self, order: DeviceOrder, link: Link, channel: Any, route: str = "nccl") -> None:
        """`route` tells apart two channels of one direction."""
        health, (peer, is_send) = order.health, link
        identity = library.unique_id() if is_send else None
        health.tell(peer, (route, is_send), identity)
        identity = health.hear(peer, (route, not is_send)) or identity
        self._nccl = nccl = NcclCommunicator(order, identity or b"", int(not is_send), 2, peer)
        nccl.is_connected[:] = True
        message, scratch = [(int(is_send), 0, 1)], cupy.cuda.alloc(1)
        sends, recvs = (message, []) if is_send else ([], message)
        launcher = nccl.launcher(NcclCall.SENDS_AND_RECVS, sends=sends, recvs=recvs)
        nccl.warm_up(launcher, scratch.ptr)
        channel.use_nccl(nccl.native)

    def drop(self) -> None:
        self._nccl.watch.is_dropped = True
        self._nccl.abort()

    def close(self) -> None:
        self._nccl.close()
