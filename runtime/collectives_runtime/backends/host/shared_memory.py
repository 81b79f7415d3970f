"""Calls within one host, by the kernels in native/."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.backends.interface import Backend, compare_calls, sharing
from collectives_runtime.backends.messages import clear
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import ByDirection, Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.wording import counts_differ
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.numerics import simplest_form
from collectives_runtime.ops.routes import Ragged, Reduction, Routing

from .extension import kernels
from .links import SharedLinks
from .segments import NoSegment, Segment, map_segment

#: Small enough for a round's cells to stay in a core's own cache.
_CELL_BYTES = 128 << 10
#: Of each of a rank's two slots, which hold a cell for every rank.
_MAX_SLOT_BYTES = 1 << 20
_LINE_BYTES = 128


def workspace_bytes(ranks: int) -> int:
    """For each rank, whatever the size of its calls."""
    return kernels.HEADER_BYTES + 2 * ranks * _cell_bytes(ranks)


def _cell_bytes(ranks: int) -> int:
    return min(_CELL_BYTES, _MAX_SLOT_BYTES // ranks // _LINE_BYTES * _LINE_BYTES)


class SharedMemoryBackend(Backend):
    """One rank's view of its group's workspace, mapped arrays and rings. Each comes with the first
    call that needs it."""

    name, algorithms = "shared-memory", ("auto", "shared-memory")
    #: Beyond this, two more copies cost more than another meeting.
    bucket_threshold = 16 << 10

    def __init__(self, bootstrap: Bootstrap, links: SharedLinks) -> None:
        self._bootstrap, self._position, self._links = bootstrap, bootstrap.health.position, links
        #: By this rank's address. All ranks add and remove together, so they share the order.
        self._segments: dict[int, Segment] = {}
        self._rows: dict[int, bytes] = {}
        #: None unless the group has its workspace.
        self._channel: Any = None
        self._obstacle: str | None = None

    def needs_opening(self, call: Call) -> bool:
        return not self._channel if call.links is None else not self._links.is_settled(call)

    def open(self, call: Call) -> None:
        if self._channel or self._obstacle:  # as a lane has found since the call was planned
            return
        health = self._bootstrap.health
        self._bootstrap.all_gather(call.fingerprint, None)
        try:
            channel = kernels.Channel(
                size=len(health.members),
                position=health.position,
                cell_bytes=_cell_bytes(len(health.members)),
                wait=partial(_wait, self._bootstrap, self._segments),
                fail=partial(_fail, health),
            )
            self._map(workspace_bytes(len(health.members)), channel)
            self._channel = channel
        except NoSegment as error:
            self._obstacle = no_shared_memory(str(error))

    def why_not(self, call: Call) -> str | None:
        return self._obstacle if call.links is None else self._links.why_not(call)

    def takes(self, routing: Routing) -> bool:
        return not isinstance(routing, Ragged) or bool(routing.row and not routing.sender_places)

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        operand, result, row = call.operand, call.result(self._position), 0
        if isinstance(routing, Ragged):
            row, routing = routing.row, routing.as_seen_from(self._position)
        collective = kernels.Collective(
            channel=self._channel,
            fingerprint=call.fingerprint,
            x_bytes=sum(x.nbytes for x in call.inputs(self._position)),
            out_bytes=result.nbytes if result else 0,
            piece_bytes=routing.piece * operand.dtype.itemsize,
            scatters=not routing.is_multicast,
            row_bytes=row * operand.dtype.itemsize,
            **_protocol(routing, operand.dtype, self._position),
        )
        gets_identity = routing.op and result and not routing.incoming(self._position)
        return (
            _WithIdentity(collective, routing) if gets_identity else _SharedMemoryThunk(collective)
        )

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        return ByDirection(calls, self._links.prepare, HostMemory(), lanes)

    def compare(self, call: Call) -> None:
        """A meeting that only compares, where a peer in any other call of the group sees it."""
        self.open(call)
        if self._channel:
            self._channel.agree(call.fingerprint)
        else:
            compare_calls(self._bootstrap, call)()

    def allocate(self, nbytes: int) -> np.ndarray | None:
        try:
            return self._map(nbytes, self._channel) if self._channel else None
        except NoSegment as error:
            raise CollectiveError(
                f"empty: {error}; ask for less, or release earlier arrays with free()"
            ) from None

    def release(self, raw: np.ndarray) -> None:
        if self._channel:
            del self._segments[raw.ctypes.data], self._rows[raw.ctypes.data]
            self._publish(self._channel)

    def abandon(self) -> None:
        # Peers have mappings of their own, so this is safe even if they are still in a call.
        if self._channel:
            self._channel.close()
        self._segments.clear()
        self._links.close()

    def _map(self, nbytes: int, channel: Any) -> np.ndarray:
        """Let calls use a new segment directly, and return this rank's part of it."""
        members, share = self._bootstrap.health.members, sharing(self._bootstrap)
        segment = map_segment(nbytes, members, self._position, share)
        own = segment[self._position]
        row = np.array([own.nbytes, *(part.address for part in segment)], np.uintp)
        self._segments[own.address], self._rows[own.address] = segment, row.tobytes()
        self._publish(channel)
        return np.asarray(own)

    def _publish(self, channel: Any) -> None:
        channel.use(b"".join(self._rows.values()), list(self._segments.values()))


def no_shared_memory(reason: str) -> str:
    return f"this group has no shared memory ({reason})"


class _SharedMemoryThunk(Thunk):
    def __init__(self, collective: Any) -> None:
        self._collective, self.native = collective, collective.launcher()

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._collective.run(
            inputs[0].view if inputs else None, outputs[0].view if outputs else None
        )


class _WithIdentity(_SharedMemoryThunk):
    def __init__(self, collective: Any, routing: Routing) -> None:
        self._collective, self._routing = collective, routing

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        super().launch(inputs, outputs, stream)
        clear(self._routing, outputs[0].view, HostMemory())


def _protocol(routing: Routing, dtype: np.dtype, position: int) -> dict[str, Any]:
    kernel: dict[str, Any] = {}
    if routing.op:
        form, op = simplest_form(dtype, routing.op)
        kernel = {"kernel": f"{form.name}_{op}", "vectors": kernels.WIDEST_VECTORS}
    if isinstance(routing, Reduction):
        return kernel | ({} if routing.root is None else {"root": routing.root})
    table = np.zeros((routing.size, 2, 3), np.uintp)  # a `struct route` for each position
    for t in routing.incoming(position):
        table[t.source, 0] = t.source_start, t.target_start, t.length
    for t in routing.outgoing(position):
        table[t.target, 1] = t.source_start, t.target_start, t.length
    return kernel | {"routes": (table * dtype.itemsize).tobytes(), "clears": routing.clears}


def _wait(bootstrap: Bootstrap, segments: dict[int, Segment], channel: Any, out: int) -> None:
    """The rest of a wait that has grown long. Being in Python lets Ctrl-C and failures end it.

    `out` is the address to which peers may be writing, or 0."""
    health = bootstrap.health

    def absent() -> list[int]:
        return [p for p in range(len(health.members)) if not channel.has_arrived(p)]

    def done() -> bool:
        if channel.doze():
            return True
        bootstrap.progress()
        return False

    mappings = [segment[health.position] for segment in segments.values()] if out else []
    try:
        health.wait(done, absent)
    except BaseException:
        for own in mappings:
            if own.address <= out < own.address + own.nbytes:
                own.make_private()
        raise


def _fail(health: Health, is_mismatch: bool, sender: int = -1, sent: int = 0, due: int = 0) -> None:
    if is_mismatch:
        health.give_up(Cause.MISMATCH)
    if sent != due:
        detail = counts_differ(health.members[sender], health.rank, sent, due)
        health.give_up(Cause.COUNTS, detail=detail)
    health.check()
    raise CollectiveError(
        "this rank is already in a call of this group; give each thread a group of its own"
    )
