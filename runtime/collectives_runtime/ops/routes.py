"""How a call looks to a back end: runs of elements that go from flat inputs to flat results."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .epilogues import Epilogue
from .offset_map import Transfer

#: Its start in the source's input, its start in the target's result, and its length.
Run = tuple[int, int, int]
#: Gives the view of an array whose row-major order is the flat order.
View = Callable[[Any], Any]


class Routing:
    """Any pattern with at most one run from each rank to each, itself included.

    Every back end can run one. The subclasses are the patterns that have faster ways.
    """

    def __init__(
        self,
        size: int,
        piece: int,
        link: Callable[[int, int], Run | None],
        *,
        op: str | None = None,
        is_multicast: bool = False,
        clears: bool = True,
    ) -> None:
        """`link(source, target)` is what travels between two positions, and `piece` the longest
        run. With an `op`, the runs that reach a rank share one place, and are combined there in
        group order. It `is_multicast` if all readers of an input read the same run of it. If it
        `clears`, a result that nothing reaches is the operator's identity, or else zeros."""
        self.size, self.piece, self.link, self.op = size, piece, link, op
        self.is_multicast, self.clears = is_multicast, clears

    def incoming(self, target: int) -> list[Transfer]:
        return [t for source in range(self.size) if (t := self._transfer(source, target))]

    def outgoing(self, source: int) -> list[Transfer]:
        return [t for target in range(self.size) if (t := self._transfer(source, target))]

    def in_place_offset(self, position: int) -> int | None:
        """Elements from the input to the result, in the one way in which the two may overlap."""
        return None

    def _transfer(self, source: int, target: int) -> Transfer | None:
        run = self.link(source, target) if self.piece else None
        return Transfer(source, target, *run) if run and run[2] else None


class Reduction(Routing):
    """All ranks' inputs, combined: for every rank, for `root` alone, or a piece for each."""

    op: str

    def __init__(
        self, size: int, piece: int, op: str, *, root: int | None = None, scatters: bool = False
    ) -> None:
        def link(source: int, target: int) -> Run | None:
            return (target * piece * scatters, 0, piece) if root in (None, target) else None

        super().__init__(size, piece, link, op=op, is_multicast=not scatters)
        self.root, self.scatters = root, scatters

    def in_place_offset(self, position: int) -> int:
        return position * self.piece * self.scatters

    def slices(self, length: int) -> list[slice]:
        """By position, the part of the input that a rank reduces if each takes `length`."""
        total = self.piece * (self.size if self.scatters else 1)
        return [
            slice(p * length, max(p * length, min((p + 1) * length, total)))
            for p in range(self.size)
        ]


class FusedReduction(Reduction):
    """An all-reduce whose total goes to an epilogue, with the call's other inputs."""

    def __init__(self, size: int, piece: int, op: str, epilogue: Epilogue) -> None:
        super().__init__(size, piece, op)
        self.epilogue = epilogue


class Concatenation(Routing):
    """All ranks' inputs, one after another, for every rank."""

    def __init__(self, size: int, piece: int) -> None:
        def link(source: int, target: int) -> Run:
            return 0, source * piece, piece

        super().__init__(size, piece, link, is_multicast=True)

    def in_place_offset(self, position: int) -> int:
        return -position * self.piece


class FanOut(Routing):
    """One rank's input, for every rank."""

    def __init__(self, size: int, piece: int, root: int) -> None:
        def link(source: int, target: int) -> Run | None:
            return (0, 0, piece) if source == root else None

        super().__init__(size, piece, link, is_multicast=True)
        self.root = root

    def in_place_offset(self, position: int) -> int:
        return 0


class Pairs(Routing):
    """Whole inputs along (source, target) pairs."""

    def __init__(self, size: int, piece: int, pairs: set[tuple[int, int]]) -> None:
        def link(source: int, target: int) -> Run | None:
            return (0, 0, piece) if (source, target) in pairs else None

        super().__init__(size, piece, link, is_multicast=True)


class SliceTable(NamedTuple):
    """One rank's side of a ragged call, in rows, with equally many entries for each position."""

    input_offsets: Sequence[int]
    send_sizes: Sequence[int]
    output_offsets: Sequence[int]
    recv_sizes: Sequence[int]


class Ragged(Routing):
    """Slices of rows, of which a rank knows only its own. So it has no `link`."""

    def __init__(
        self, size: int, row: int, per_peer: int, table: SliceTable | None, *, sender_places: bool
    ) -> None:
        """`row` counts elements. Without a `table`, the call's inputs after the first hold it, on
        the GPU. If the `sender_places`, an output offset is where a slice that this rank sends goes
        in its peer's result. Otherwise it is where a slice that this rank receives goes."""
        super().__init__(size, 0, lambda source, target: None, clears=False)
        self.row, self.per_peer, self.table = row, per_peer, table
        self.sender_places = sender_places

    def as_seen_from(self, me: int) -> Routing:
        """The runs that `me` sends and receives, in which a peer's start reads 0. For a table that
        has one slice for each peer, placed by its receiver."""
        assert self.table and not self.sender_places
        (starts, sent, places, due), row = self.table, self.row

        def link(source: int, target: int) -> Run:
            start = starts[target] * row if source == me else 0
            place = places[source] * row if target == me else 0
            return start, place, (sent[target] if source == me else due[source]) * row

        return Routing(self.size, max(*sent, *due) * row, link, clears=False)


def axis_first(shape: tuple[int, ...], axis: int, pieces: int | None = None) -> View | None:
    """The flat order in which `axis`, or which of its equal `pieces`, varies slowest. None if that
    is the array's own order."""
    if math.prod(shape[:axis]) == 1 or not math.prod(shape):
        return None
    # Neither dropping axes of length 1, which makes room for another, nor splitting one copies.
    before, after = ([n for n in side if n > 1] for side in (shape[:axis], shape[axis + 1 :]))
    shape, axis = (*before, shape[axis], *after), len(before)
    if pieces:
        shape = (*shape[:axis], pieces, shape[axis] // pieces, *shape[axis + 1 :])
    order = (axis, *range(axis), *range(axis + 1, len(shape)))
    return lambda array: array.reshape(shape).transpose(order)
