"""Sends and recvs between the GPUs of one host. The hosts pass tickets for blocks, as messages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collectives_runtime.algorithms.catalog import PEER_MEMORY, LaunchDimensions
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.monitor import DeviceMonitor
from collectives_runtime.backends.host.links import SharedLinks
from collectives_runtime.backends.interface import Backend, sharing
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import ByDirection, Regions, Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.routes import Routing
from collectives_runtime.ops.transfers import link_of

from .blocks import TICKET_BYTES, Blocks, Ticket
from .matching import Delivery, MatchedByHosts, OnNccl

_TICKET = ArrayInfo((TICKET_BYTES,), np.dtype("uint8"))


class PeerBackend(Backend):
    name, algorithms = PEER_MEMORY, ("auto", PEER_MEMORY)

    def __init__(
        self,
        memory: DeviceMemory,
        monitor: DeviceMonitor,
        bootstrap: Bootstrap,
        on_nccl: OnNccl,
        link: str,
    ) -> None:
        """Collective. Raises NoSegment on all ranks or none."""
        self._memory, self._health, self._on_nccl, self._link = (
            memory,
            bootstrap.health,
            on_nccl,
            link,
        )
        self._links = SharedLinks(bootstrap)
        self._blocks = Blocks(memory, monitor.address, bootstrap.health, sharing(bootstrap))

    def why_not(self, call: Call) -> str | None:
        if call.links is None:
            return "it carries only sends and recvs"
        return (
            "it is not chosen on PCIe" if (self._link, call.algorithm) == ("pcie", "auto") else None
        )

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        raise AssertionError(f"{self.name} was chosen for {call}")

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        of_tickets = [
            replace(call, operands=(_TICKET,), step_of=call.fingerprint) for call in calls
        ]
        scheduler = _ThroughBlocks(calls, self._on_nccl, self._memory, lanes, self._health)
        scheduler.tickets = ByDirection(
            of_tickets, self._links.prepare, HostMemory(), lanes, self._health
        )
        scheduler.blocks = self._blocks
        return scheduler

    def close(self) -> None:
        with self._memory.streams.scope(()):
            self._blocks.close()


class _ThroughBlocks(MatchedByHosts):
    tickets: Scheduler
    blocks: Blocks

    def run_eagerly(self, inputs: Regions, outputs: Regions) -> None:
        due = _blank_tickets(outputs)
        self.tickets.run(self._fill(inputs), due)
        self._drain(due, outputs)

    def start_eagerly(self, inputs: Regions, outputs: Regions) -> Request:
        due = _blank_tickets(outputs)

        def has_arrived() -> bool:
            return all(self.blocks.is_filled(*message) for message in self._messages(due))

        passing = self.tickets.start(self._fill(inputs), due)
        return Delivery(self, passing, lambda: self._drain(due, outputs), outputs, has_arrived)

    def _fill(self, inputs: Regions) -> Regions:
        return [Region(self.blocks.fill(source).as_array()) for source in inputs]

    def _drain(self, due: Regions, outputs: Regions) -> None:
        for message, target in zip(self._messages(due), outputs, strict=True):
            self.blocks.drain(*message, target)

    def _messages(self, due: Regions) -> list[tuple[int, Ticket]]:
        senders = (link.peer for link in map(link_of, self.calls) if not link.is_send)
        return [(sender, Ticket.of(t.view)) for sender, t in zip(senders, due, strict=True)]


def _blank_tickets(outputs: Regions) -> Regions:
    return [Region(np.empty(*_TICKET)) for _ in outputs]
