"""Which instructions share a kernel. Each group grows from its root towards the inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from collectives.programs.array_type import HLO_NAMES
from collectives.programs.fusion.indices import Axis, Coordinates, Index, axes_of, ravel
from collectives.programs.fusion.loop_choice import MAX_RESIDENT_ELEMENTS
from collectives.programs.fusion.operands import multiplied_dtype, only_widens
from collectives.programs.fusion.reads import operand_reads, summed_axis, summed_reads
from collectives.programs.fusion.tiling import MAX_REGIONS, next_power_of_two
from collectives.programs.ir import Computation, Instruction, ancestors, copy_missing, parameter
from collectives_runtime.ops.pointwise import POINTWISE

# These bound a kernel's compile time, and the depth to which its generator recurses.
MAX_OPS = 96
_MAX_READS = 256
# Each reshape of a transpose doubles the length of an index.
_MAX_INDEX_LEAVES = 32
_GENERATORS = frozenset({"constant", "iota", "broadcast"})
_VIEWS = frozenset({"reshape", "transpose", "reverse", "slice", "dynamic-slice"})
_TILED = frozenset({*POINTWISE, *_GENERATORS, *_VIEWS, "concatenate", "pad", "reduce", "dot"})
_UNTILED = frozenset({"reduce-window", "sort", "take", "put"})


@dataclass(frozen=True)
class FusionGroup:
    """The instructions that one kernel computes on the way to `root`."""

    root: Instruction
    members: frozenset[Instruction]

    def contents(self) -> list[Instruction]:
        """The members that the root needs and their inputs, in running order."""
        return ancestors([self.root], stop=lambda x: x not in self.members)

    def inputs(self) -> list[Instruction]:
        return [x for x in self.contents() if x not in self.members]

    def arrays(self) -> list[Instruction]:
        """All that the kernel reads or writes."""
        return [*self.inputs(), self.root]

    def body(self) -> Computation:
        copies = {x: parameter(x.type, x.name) for x in self.inputs()}
        parameters = list(copies.values())
        copy_missing(self.contents(), copies)
        return Computation(parameters, [copies[self.root]])


def obstacle(x: Instruction) -> str | None:
    """Why an op that does arithmetic cannot be tiled, if it cannot."""
    if x.opcode in _UNTILED:
        return f"there is no tiling rule for {x.opcode}"
    if x.opcode not in _TILED or x.opcode in ("constant", "reshape"):
        return None
    for dtype in (y.dtype for y in (x, *x.operands)):
        if dtype.kind == "c" or HLO_NAMES[dtype].startswith("f8"):
            return f"generated kernels do not compute in {HLO_NAMES[dtype]}"
    if x.type.size == 0 or (x.opcode in ("reduce", "dot") and x.operands[0].type.size == 0):
        return "it has no elements to tile"
    if x.opcode == "reduce" and not isinstance(x.attributes["combiner"], str):
        return "its combiner is more than one op"
    if x.opcode == "concatenate" and len(x.operands) > MAX_REGIONS:
        return f"it has over {MAX_REGIONS} operands"
    if x.opcode == "dot" and multiplied_dtype(x) is None:
        types = " by ".join(HLO_NAMES[y.dtype] for y in x.operands)
        return f"tensor cores do not multiply {types} into {HLO_NAMES[x.dtype]}"
    return None


def find_groups(computation: Computation) -> list[FusionGroup]:
    """Visit users before operands. What no group takes in is written to memory by its own."""
    growing: list[_Growing] = []
    wanted: dict[Instruction, dict[_Growing, set[Coordinates]]] = defaultdict(dict)
    stored = set(computation.results)
    #: The async-done of each collective that is under way.
    dones: dict[Instruction, Instruction] = {}
    for x in reversed(computation.instructions):
        readers = wanted.pop(x, {})
        dones.pop(x, None)
        if x.opcode == "async-done":
            dones[x.operands[0]] = x
        if not _can_tile(x):
            stored.update(x.operands)
            continue
        # Work beside a collective must not move into a kernel that runs after its done.
        waits = dones and not _costs_nothing(x)
        latest = next(reversed(dones.values())).serial if waits else math.inf
        takers = {
            group: places
            for group, places in readers.items()
            if group.root.serial < latest and group.accepts(x, places)
        }
        if len(takers) < len(readers) or (len(readers) > 1 and not _costs_nothing(x)):
            stored.add(x)
        if x in stored:
            if x.opcode not in _GENERATORS:
                takers = {}
            if x.opcode in ("constant", "reshape"):  # in memory already, or another view of it
                stored.update(x.operands)
            else:
                growing.append(own := _Growing(x))
                takers[own] = {own.place}
        for group, places in takers.items():
            for operand, place in group.take(x, places):
                wanted[operand].setdefault(group, set()).add(place)
    return [FusionGroup(group.root, frozenset(group.members)) for group in reversed(growing)]


def _can_tile(x: Instruction) -> bool:
    if x.opcode in ("constant", "reshape"):
        return x.type.size == 1 if x.opcode == "constant" else x.type.size > 0
    return x.opcode in _TILED and obstacle(x) is None


def _costs_nothing(x: Instruction) -> bool:
    """Whether several kernels may each repeat it."""
    return x.opcode in _GENERATORS or x.opcode in _VIEWS or only_widens(x)


@dataclass(eq=False)
class _Growing:
    root: Instruction
    members: set[Instruction] = field(default_factory=set)
    reads: int = 0
    #: The root's axes that a tile must span, because a reduction is broadcast along them.
    resident: frozenset[Axis] = frozenset()
    #: "reduce" or "dot", once the group holds one.
    sums: str = ""

    def __post_init__(self) -> None:
        self.axes = tuple(Axis(f"i{d}", length) for d, length in enumerate(self.root.shape))
        self.place = tuple(map(Index.of, self.axes))

    def accepts(self, x: Instruction, places: set[Coordinates]) -> bool:
        # A full group still takes generators, or a broadcast would be written out in full.
        spare = MAX_OPS // 3 if x.opcode in _GENERATORS else 0
        reads = self.reads + len(places) * len(x.operands)
        if len(self.members) >= MAX_OPS + spare or reads > _MAX_READS + spare:
            return False
        if x.opcode == "reshape":
            lengths = (sum(1 for index in place for _ in index.leaves()) for place in places)
            return max(lengths) <= _MAX_INDEX_LEAVES
        if x.opcode == "dot":
            offsets = {ravel(place, x.shape) for place in places}
            aligned = offsets == {ravel(self.place, self.root.shape)}
            return not self.sums and aligned and x.type.size == self.root.type.size
        if x.opcode == "reduce":
            return self.sums != "dot" and self._reduces_once(x, places)
        return True

    def take(
        self, x: Instruction, places: set[Coordinates]
    ) -> list[tuple[Instruction, Coordinates]]:
        """Make `x` a member, and return where it reads its operands."""
        self.members.add(x)
        self.reads += len(places) * len(x.operands)
        if x.opcode not in ("reduce", "dot"):
            return [read[:2] for at in places for read in operand_reads(x, at)]
        self.sums, self.resident = x.opcode, self._resident_with(places)
        return [
            read[:2]
            for at in places
            for read in summed_reads(x, at, summed_axis(x, axes_of(at), self.axes))
        ]

    def _resident_with(self, places: set[Coordinates]) -> frozenset[Axis]:
        return self.resident.union(*(set(self.axes) - axes_of(place) for place in places))

    def _reduces_once(self, x: Instruction, places: set[Coordinates]) -> bool:
        """Whether each element of `x` would be computed by one block, and by one lane of it."""
        for used in map(axes_of, places):
            if not used <= set(self.axes) or math.prod(a.extent for a in used) > x.type.size:
                return False
        lengths = (next_power_of_two(axis.extent) for axis in self._resident_with(places))
        return math.prod(lengths) <= MAX_RESIDENT_ELEMENTS
