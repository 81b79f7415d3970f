"""Any routing over a library that only has to carry messages, with the arithmetic our own."""

from collections.abc import Callable, Sequence

import numpy as np

from collectives_runtime.arguments import ceil_div
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.interface import Memory, as_bytes
from collectives_runtime.ops.numerics import identity, simplest_form
from collectives_runtime.ops.offset_map import Transfer
from collectives_runtime.ops.routes import Reduction, Routing

#: The most scratch memory that a reduction takes.
CHUNK_BYTES = 16 << 20

#: A peer's position and some bytes.
Message = tuple[int, Array]
#: Posts sends and receives together. At most one message goes each way between two ranks.
Exchange = Callable[[Sequence[Message], Sequence[Message]], None]
#: Takes a flat input and a flat result, each None on a rank that has none.
Body = Callable[[Array, Array], None]


def library_form(dtype: np.dtype, op: str) -> tuple[np.dtype, str, bool]:
    """The type and operator to ask a library for, and whether to divide its result.

    A sum divided once is exact where a library's average, which scales first, is not."""
    form, op = simplest_form(dtype, op)
    divides = op == "avg" and form.itemsize >= 4
    return form, "sum" if divides else op, divides


def clear(routing: Routing, out: Array, memory: Memory) -> None:
    """A result that nothing reaches."""
    if routing.op and out.size:
        memory.kernels.fill(out, identity(out.dtype, routing.op))
    elif routing.clears:
        memory.kernels.zero(out)


def move_locally(
    routing: Routing, incoming: Sequence[Transfer], x: Array, out: Array, memory: Memory
) -> None:
    """The part of a routing that involves no peer."""
    if not incoming:
        clear(routing, out, memory)
    for t in incoming:
        if t.source == t.target:
            source, target = x[t.source_span], out[t.target_span]
            if memory.address(source) != memory.address(target):
                memory.kernels.copy(target, source)


def moving(routing: Routing, me: int, exchange: Exchange, memory: Memory) -> Body:
    incoming, outgoing = routing.incoming(me), routing.outgoing(me)

    def move(x: Array, out: Array) -> None:
        if out is not None:
            move_locally(routing, incoming, x, out, memory)
        sends = [(t.target, x[t.source_span]) for t in outgoing if t.target != me]
        receives = [(t.source, out[t.target_span]) for t in incoming if t.source != me]
        post(exchange, sends, receives)

    return move


class Folding:
    """Each rank collects the runs that it is to combine, and folds them in group order.

    Where several ranks want one total, or one wants all of it, each folds a slice and hands it on.
    """

    def __init__(
        self, routing: Routing, dtype: np.dtype, me: int, exchange: Exchange, memory: Memory
    ) -> None:
        assert routing.op
        self._routing, self._me, self._exchange, self._memory = routing, me, exchange, memory
        self._form, self._op = simplest_form(dtype, routing.op)
        self._dtype, self._length = dtype, routing.piece
        self._readers: list[int] = []
        self._handed_on: dict[int, slice] = {}
        if isinstance(routing, Reduction) and not routing.scatters:
            self._length = ceil_div(routing.piece, routing.size)
            self._sent = dict(enumerate(routing.slices(self._length)))
            self._sources, self._folded = list(self._sent), self._sent[me]
            self._readers = [t.target for t in routing.outgoing(me) if t.target != me]
            if routing.incoming(me):
                self._handed_on = {p: span for p, span in self._sent.items() if p != me}
        else:
            incoming = routing.incoming(me)
            self._sent = {t.target: t.source_span for t in routing.outgoing(me)}
            self._sources = [t.source for t in incoming]
            self._folded = incoming[0].target_span if incoming else slice(0, 0)
        self._step = max(1, min(self._length, CHUNK_BYTES // (routing.size * dtype.itemsize)))

    def __call__(self, x: Array, out: Array) -> None:
        if out is not None and not self._sources:
            clear(self._routing, out, self._memory)
        with self._memory.scratch((len(self._sources) * self._step,), self._dtype) as scratch:
            for begin in range(0, self._length, self._step):
                self._fold_chunk(slice(begin, begin + self._step), x, out, scratch)

    def _fold_chunk(self, chunk: slice, x: Array, out: Array, scratch: Array) -> None:
        me, memory, rows = self._me, self._memory, len(self._sources)
        length = len(range(self._folded.stop)[self._folded][chunk])
        parts = scratch[: rows * length].reshape(rows, length)
        post(
            self._exchange,
            [(p, x[span][chunk]) for p, span in self._sent.items() if p != me],
            [(p, parts[row]) for row, p in enumerate(self._sources) if p != me],
        )
        total = scratch[:length] if out is None else out[self._folded][chunk]
        if length:
            if me in self._sent:
                memory.kernels.copy(parts[self._sources.index(me)], x[self._sent[me]][chunk])
            memory.kernels.fold(parts.view(self._form), self._op, total.view(self._form))
        post(
            self._exchange,
            [(p, total) for p in self._readers],
            [(p, out[span][chunk]) for p, span in self._handed_on.items()],
        )


def post(exchange: Exchange, sends: Sequence[Message], receives: Sequence[Message]) -> None:
    sends, receives = (
        [(peer, as_bytes(array)) for peer, array in messages if array.size]
        for messages in (sends, receives)
    )
    if sends or receives:
        exchange(sends, receives)
