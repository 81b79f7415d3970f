"""Routings that a back end does not take, as several steps that it does."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from collectives_runtime.execution.thunks import Thunk, flat_array
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.wording import bad_slice, counts_differ
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.numerics import simplest_form
from collectives_runtime.ops.routes import FusedReduction, Ragged, Routing, Run, SliceTable
from collectives_runtime.ops.specs import AllReduce, check_call

from .messages import clear

Prepare = Callable[[Call, Routing], Thunk]

#: The most scratch memory that a fold takes.
FOLD_BYTES = 64 << 20
#: No array has this many rows.
_MOST_ROWS = 1 << 62


class MoveThenFold(Thunk):
    """Each rank collects the runs that reach it, a chunk at a time, and folds them."""

    def __init__(
        self, call: Call, routing: Routing, prepare: Prepare, memory: Memory, me: int
    ) -> None:
        assert routing.op
        self._routing, self._memory, dtype = routing, memory, call.operand.dtype
        self._form, self._op = simplest_form(dtype, routing.op)
        memory.kernels.load_fold(dtype, routing.op)
        incoming = routing.incoming(me)
        self._span = incoming[0].target_span if incoming else None
        self._chunks: list[tuple[slice, ArrayInfo, Thunk]] = []
        step = max(1, FOLD_BYTES // (routing.size * dtype.itemsize))
        for begin in range(0, max(routing.piece, 1), step):
            move = _collecting(routing, begin, step)
            due = move.incoming(me)
            parts = ArrayInfo((len(due), due[0].length if due else 0), dtype)
            thunk = prepare(call.step(call.operand, parts), move)
            self._chunks.append((slice(begin, begin + step), parts, thunk))

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        memory, out = self._memory, flat_array(outputs)
        for chunk, info, move in self._chunks:
            with memory.scratch(*info) as parts:
                move.launch(inputs, [Region(parts)], stream)
                if info.size:
                    total = out[self._span][chunk].view(self._form)
                    memory.kernels.fold(parts.view(self._form), self._op, total)
        if outputs and not self._span:
            clear(self._routing, out, memory)


def _collecting(routing: Routing, begin: int, most: int) -> Routing:
    """Puts a chunk of each run in a row of its own."""

    def link(source: int, target: int) -> Run | None:
        if not (run := routing.link(source, target)):
            return None
        length = min(max(run[2] - begin, 0), most)
        row = sum(bool(routing.link(earlier, target)) for earlier in range(source))
        return run[0] + begin, row * length, length

    piece = min(routing.piece - begin, most)
    return Routing(routing.size, piece, link, is_multicast=routing.is_multicast, clears=False)


class ReduceThenEpilogue(Thunk):
    def __init__(
        self, call: Call, routing: FusedReduction, prepare: Prepare, memory: Memory
    ) -> None:
        self._total, self._memory = call.operand, memory
        plain = check_call(AllReduce.name, *call.operand, routing.size, op=routing.op)
        plain = replace(plain, step_of=call.fingerprint)
        self._reduce = prepare(plain, plain.spec.routing(plain, 0))
        self._epilogue = memory.kernels.load_epilogue(routing.epilogue) if routing.piece else None
        self._fits_in_result = routing.epilogue.may_overwrite(0)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        arrays, results = ([region.view for region in side] for side in (inputs, outputs))
        if self._fits_in_result:
            place: Any = nullcontext(results[0].reshape(-1).view(self._total.dtype))
        else:
            place = self._memory.scratch(*self._total)
        with place as total:
            self._reduce.launch(inputs[:1], [Region(total)], stream)
            if self._epilogue:
                self._epilogue([total, *arrays[1:]], results)


class RaggedInSteps(Thunk):
    """The hosts tell each other their slices, and check them. Then each move takes one slice for
    each peer."""

    def __init__(
        self, call: Call, routing: Ragged, prepare: Prepare, memory: Memory, health: Health
    ) -> None:
        self._call, self._routing, self._prepare = call, routing, prepare
        self._memory, self._health = memory, health
        self._x, (self._out,) = call.operand, call.results(health.position)
        self._offers = ArrayInfo((routing.size, routing.per_peer, 4), np.dtype("int64"))
        piece = self._offers.size // routing.size
        swap = Routing(routing.size, piece, lambda s, t: (t * piece, s * piece, piece))
        self._swap = prepare(call.step(self._offers, self._offers), swap)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        memory, routing = self._memory, self._routing
        table = routing.table or SliceTable(*(memory.to_host(i.view).tolist() for i in inputs[1:]))
        self._health.check()
        ours = self._offer(table)
        with memory.scratch(*self._offers) as received:
            source = memory.from_host(ours)
            self._swap.launch([Region(source)], [Region(received)], stream)
            theirs = memory.to_host(received)
        self._health.check()
        if not routing.sender_places:
            theirs[:, 0, 1] = table.output_offsets
        self._accept(theirs, table)
        for index in range(routing.per_peer):
            if longest := int(theirs[:, index, 3].max()) * routing.row:
                move = self._move(ours[:, index, :3], theirs[:, index, :3], longest)
                thunk = self._prepare(self._call.step(self._x, self._out), move)
                thunk.launch(inputs[:1], outputs, stream)

    def _offer(self, table: SliceTable) -> np.ndarray:
        """For each slice: its start, place and size, and the largest size that its move sends."""
        health, slices = self._health, []
        for index, (start, size, place, _) in enumerate(zip(*table, strict=True)):
            if size and not (size > 0 and 0 <= start <= self._x.shape[0] - size):
                self._refuse(health.rank, index, "x", start, size)
            if size and not 0 <= place < _MOST_ROWS:
                self._refuse(health.rank, index, "out", place, size)
            slices.append((start, place, size, 0) if size else (0, 0, 0, 0))
        offers = np.array(slices, np.int64).reshape(self._offers.shape)
        offers[:, :, 3] = offers[:, :, 2].max(axis=0)
        return offers

    def _accept(self, offers: np.ndarray, table: SliceTable) -> None:
        health, per_peer, filled = self._health, self._routing.per_peer, []
        for index, (_, place, size, _) in enumerate(offers.reshape(-1, 4).tolist()):
            sender = health.members[index // per_peer]
            theirs = health.position * per_peer + index % per_peer
            if size != (due := table.recv_sizes[index]):
                health.give_up(Cause.COUNTS, detail=counts_differ(sender, health.rank, size, due))
            if size and place + size > self._out.shape[0]:
                self._refuse(sender, theirs, "out", place, size)
            if size:
                filled.append((place, size, sender, theirs))
        for (start, length, *_), (place, size, sender, theirs) in pairwise(sorted(filled)):
            if place < start + length:
                self._refuse(sender, theirs, "out", place, size, overlaps=True)

    def _refuse(self, *slice_: Any, overlaps: bool = False) -> None:
        self._health.give_up(Cause.RANGE, detail=bad_slice(*slice_, overlaps=overlaps))

    def _move(self, sent: np.ndarray, due: np.ndarray, longest: int) -> Routing:
        me, row = self._health.position, self._routing.row
        outgoing, incoming = (sent * row).tolist(), (due * row).tolist()

        def link(source: int, target: int) -> Run:
            return tuple(incoming[source] if target == me else outgoing[target])

        return Routing(self._routing.size, longest, link, clears=False)
