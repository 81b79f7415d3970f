"""The buffers through which messages pass between the GPUs of one host.

A sender copies a message into a block of its own memory, and its receiver copies it out. Each block
has two words, in host memory that all ranks and their GPUs map: the use for which it was last
filled, and last drained. A stream writes each after the copy that it tells of. A sender's host
takes only a block that is drained, so a send never waits on the GPU.
"""

import contextlib
import ctypes
import struct
from collections import defaultdict, deque
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

from collectives_runtime.algorithms.launch_dimensions import KiB, MiB
from collectives_runtime.backends.cuda.device import driver
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.backends.cuda.kernels.launches import in_nanoseconds
from collectives_runtime.backends.cuda.kernels.workspace import allocate_exportable
from collectives_runtime.backends.host.segments import NoSegment, map_segment
from collectives_runtime.backends.interface import Share
from collectives_runtime.errors import ArgumentError, CollectiveError
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.windows import Region

_FILLED, _DRAINED = range(2)
_MOST_BLOCKS = 1 << 13
_SMALLEST_BLOCK = 64 * KiB
#: CUDA shares memory in pages of this size, so smaller blocks are cut from one.
_PAGE = 2 * MiB
#: Of one sender's blocks, a receiver's host may be this far ahead of its GPU.
_MOST_UNDRAINED = 256 * MiB

_TICKET = struct.Struct("64sqqq")
TICKET_BYTES = _TICKET.size


class Ticket(NamedTuple):
    """Tells a receiver where its message is."""

    handle: bytes
    offset: int
    block: int
    use: int

    def as_array(self) -> np.ndarray:
        return np.frombuffer(_TICKET.pack(*self), np.uint8)

    @classmethod
    def of(cls, array: np.ndarray) -> "Ticket":
        return cls(*_TICKET.unpack(array.tobytes()))


class Blocks:
    """One rank's, for one group. They are freed only with it, because freeing waits for the GPU."""

    def __init__(self, memory: DeviceMemory, status: int, health: Health, share: Share) -> None:
        """Collective. Raises NoSegment on all ranks or none."""
        self._memory, self._health, self._share = memory, health, share
        self._segment = map_segment(_MOST_BLOCKS * 16, health.members, health.position, share)
        self._words = [np.asarray(part).view(np.uint64).reshape(-1, 2) for part in self._segment]
        self._on_device: list[int] = []
        #: By size: each block's latest ticket, and its address.
        self._own: dict[int, list[tuple[Ticket, int]]] = defaultdict(list)
        self._allocations: list[Any] = []
        self._mapped: dict[tuple[int, bytes], int] = {}
        self._undrained: dict[int, deque[tuple[Ticket, int]]] = defaultdict(deque)
        self._status, self._values = status, [ctypes.c_int64() for _ in range(6)]
        self._await = memory.launcher(
            memory.function(KernelVariant("await_block")), 1, *self._values
        )
        problem = None
        try:
            for part in self._segment:
                self._on_device.append(driver.map_host_memory(part.address, part.nbytes))
        except CollectiveError as error:
            problem = str(error)
        if problem := next(filter(None, share(problem)), None):
            self._unmap_words()
            raise NoSegment(problem)

    def fill(self, source: Region) -> Ticket:
        size = _block_bytes(source.view.nbytes)
        blocks, words = self._own[size], self._words[self._health.position]
        free = (at for at, (last, _) in enumerate(blocks) if _has_reached(words, last, _DRAINED))
        if (index := next(free, None)) is None:
            index = len(blocks)
            blocks += self._allocate(size)
        last, address = blocks[index]
        ticket = last._replace(use=(last.use + 1) % (1 << 32))
        blocks[index] = ticket, address
        self._memory.kernels.copy(self._memory.array_at(address, source.view), source)
        self._write(self._health.position, ticket, _FILLED, source)
        return ticket

    def is_filled(self, sender: int, ticket: Ticket) -> bool:
        return _has_reached(self._words[sender], ticket, _FILLED)

    def drain(self, sender: int, ticket: Ticket, target: Region) -> None:
        self._keep_pace(sender, ticket, _block_bytes(target.view.nbytes))
        if (sender, ticket.handle) not in self._mapped:
            self._mapped[sender, ticket.handle] = runtime.ipcOpenMemHandle(ticket.handle)
        if not self.is_filled(sender, ticket):
            word, timeout = (
                self._address(sender, ticket, _FILLED),
                in_nanoseconds(self._health.timeout),
            )
            values = word, ticket.use, self._status, timeout, self._health.current, sender
            for argument, value in zip(self._values, values, strict=True):
                argument.value = value
            self._await.launch(self._memory.stream().ptr)
        address = self._mapped[sender, ticket.handle] + ticket.offset
        self._memory.kernels.copy(target, self._memory.array_at(address, target.view))
        self._write(sender, ticket, _DRAINED, target)

    def close(self) -> None:
        """Collective, with all GPUs idle."""
        for address in self._mapped.values():
            with contextlib.suppress(runtime.CUDARuntimeError):
                runtime.ipcCloseMemHandle(address)
        self._unmap_words()
        self._share(None)
        self._allocations.clear()

    def _allocate(self, size: int) -> list[tuple[Ticket, int]]:
        first, offsets = sum(map(len, self._own.values())), range(0, max(size, _PAGE), size)
        if first + len(offsets) > _MOST_BLOCKS:
            raise ArgumentError(f"{first} sends are pending; wait for some before you start more")
        self._allocations.append(own := allocate_exportable(max(size, _PAGE)))
        handle = runtime.ipcGetMemHandle(own.ptr)
        return [(Ticket(handle, at, first + n, 0), own.ptr + at) for n, at in enumerate(offsets)]

    def _keep_pace(self, sender: int, ticket: Ticket, nbytes: int) -> None:
        """Otherwise a sender would need a block for each message that the hosts are ahead."""
        undrained, words = self._undrained[sender], self._words[sender]

        def has_room() -> bool:
            while undrained and _has_reached(words, undrained[0][0], _DRAINED):
                undrained.popleft()
            return len(undrained) < 2 or sum(size for _, size in undrained) < _MOST_UNDRAINED

        self._health.wait(has_room, deadline=False)  # all that the stream holds has a deadline
        undrained.append((ticket, nbytes))

    def _address(self, owner: int, ticket: Ticket, which: int) -> int:
        return self._on_device[owner] + 8 * (2 * ticket.block + which)

    def _write(self, owner: int, ticket: Ticket, which: int, copied: Region) -> None:
        memory = self._memory
        driver.write_word(memory.stream().ptr, self._address(owner, ticket, which), ticket.use)
        memory.background.hold(copied, partial(_has_reached, self._words[owner], ticket, which))

    def _unmap_words(self) -> None:
        for part, _ in zip(self._segment, self._on_device, strict=False):
            driver.unmap_host_memory(part.address)
        self._on_device.clear()


def _has_reached(words: np.ndarray, ticket: Ticket, which: int) -> bool:
    """The word holds the use before, until it holds this one or a later one."""
    return (words.item(ticket.block, which) + 1) % (1 << 32) != ticket.use


def _block_bytes(nbytes: int) -> int:
    return max(_SMALLEST_BLOCK, 1 << (nbytes - 1).bit_length())
