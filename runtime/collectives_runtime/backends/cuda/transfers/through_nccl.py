"""Sends and recvs between GPUs that do not map each other's memory.

NCCL runs a communicator's operations in order. So it gets a message only if both ranks are in a
blocking call, and both are sure to launch at once. Any other goes through pinned memory, and
between the hosts by MPI or Gloo.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import cupy
import numpy as np

from collectives_runtime.backends.cuda.device import driver
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.host.carrier import HostLibrary, Tag
from collectives_runtime.backends.host.library_transfers import Conversation
from collectives_runtime.execution.schedulers import Regions
from collectives_runtime.execution.work import AllOf
from collectives_runtime.faults import clock
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call, Link
from collectives_runtime.ops.transfers import link_of

from .matching import Delivery, MatchedByHosts

#: How long a peer that has come is kept waiting for the others of an exchange, who may need it.
_PATIENCE_SECONDS = 0.02
#: Before a message in pinned memory: a word that tells that it is there.
_HEADER_BYTES = 16


@dataclass(frozen=True)
class _Until:
    """A condition, as a `Request` that is only polled."""

    is_completed: Callable[[], bool]

    def wait(self) -> None:
        pass


class _Pinned:
    """One message on the host. For a send, making it starts the copy."""

    def __init__(self, link: Link, region: Region, memory: DeviceMemory) -> None:
        self._link, self._region, self._memory = link, region, memory
        self._buffer = cupy.cuda.alloc_pinned_memory(_HEADER_BYTES + region.view.nbytes)
        self._is_filled = ctypes.c_uint32.from_address(self._buffer.ptr)
        self._is_filled.value = not link.is_send
        self._array = memory.array_at(self._buffer.ptr + _HEADER_BYTES, region.view)
        if link.is_send:
            memory.kernels.copy(self._array, region)
            driver.write_word(memory.stream().ptr, self._buffer.ptr, 1)
            memory.streams.checkpoint(self)

    def carry(self, talk: Conversation) -> Iterator[Request]:
        yield _Until(lambda: bool(self._is_filled.value))
        whole = np.frombuffer(self._buffer, np.uint8, _HEADER_BYTES + self._region.view.nbytes)
        yield from talk.carry(self._link, whole[_HEADER_BYTES:])

    def deliver(self) -> None:
        if not self._link.is_send:
            self._memory.kernels.copy(self._region, self._array)
            self._memory.streams.checkpoint(self)


@dataclass
class _Message:
    call: Call
    region: Region
    #: The one before it in the same direction.
    previous: "_Message | None"
    #: None until it is decided.
    goes_by_nccl: bool | None = None
    is_over: bool = False


class NcclTransfers(MatchedByHosts):
    library: HostLibrary

    def run_eagerly(self, inputs: Regions, outputs: Regions) -> None:
        if not all(self.lanes.is_idle((self.health, link_of(call))) for call in self.calls):
            self.start_eagerly(inputs, outputs).wait()
            return
        talk, messages = Conversation(self.library, self.health), []
        latest: dict[Link, _Message] = {}
        for call, region in zip(self.calls, (*inputs, *outputs), strict=True):
            messages.append(_Message(call, region, latest.get(link_of(call))))
            latest[link_of(call)] = messages[-1]
        is_free = not self.memory.background.is_pending()  # or NCCL would have to follow that call
        talk.run([*(self._settle(m, talk, is_free) for m in messages), self._launch(messages)])

    def start_eagerly(self, inputs: Regions, outputs: Regions) -> Request:
        messages, tasks = [], []
        for call, region in zip(self.calls, (*inputs, *outputs), strict=True):
            link = link_of(call)
            messages.append(_Pinned(link, region, self.memory))
            carry = partial(self._carry_alone, call, messages[-1])
            tasks.append(self.lanes.submit((self.health, link), self.health, carry))

        def deliver() -> None:
            for message in messages:
                message.deliver()

        return Delivery(self, AllOf([*tasks]), deliver, outputs)

    def _carry_alone(self, call: Call, message: _Pinned) -> None:
        talk = Conversation(self.library, self.health)
        talk.run([talk.greet(call)])
        talk.run([message.carry(talk)])

    def _settle(self, message: _Message, talk: Conversation, is_free: bool) -> Iterator[Request]:
        link, previous = link_of(message.call), message.previous
        by_nccl = (yield from talk.greet(message.call, is_free)) and is_free
        end = clock.now() + _PATIENCE_SECONDS
        yield _Until(lambda: previous is None or previous.is_over)
        if by_nccl:
            yield _Until(lambda: not talk.unanswered or clock.now() > end)
            is_sure = not talk.unanswered
            by_nccl = bool((yield from talk.swap(link, is_sure, Tag.VERDICT))) and is_sure
        message.goes_by_nccl = by_nccl
        if not by_nccl:
            pinned = _Pinned(link, message.region, self.memory)
            yield from pinned.carry(talk)
            pinned.deliver()
        message.is_over = True

    def _launch(self, messages: Sequence[_Message]) -> Iterator[Request]:
        yield _Until(lambda: all(message.goes_by_nccl is not None for message in messages))
        if chosen := [message for message in messages if message.goes_by_nccl]:
            regions = [message.region for message in chosen]
            sends = sum(link_of(message.call).is_send for message in chosen)
            self.on_nccl([message.call for message in chosen]).run(regions[:sends], regions[sends:])
