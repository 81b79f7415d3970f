"""What all groups of one world have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from collectives_runtime.algorithms.topology import Placement, Topology, topology_of
from collectives_runtime.memory.interface import Memory


@dataclass(frozen=True)
class WorldInfo:
    backend: str
    memory: Memory
    #: By world rank.
    placements: tuple[Placement, ...]
    #: Whether NCCL calls are compared between ranks before they start.
    check: bool = False
    #: Whether to use the profiles of `collectives tune`.
    tuned: bool = False
    #: Plan for this in place of the hardware that was found.
    topology: Topology | None = None
    #: The files of `collectives tune`, as rank 0 read them in init.
    profiles: Mapping[str, bytes | OSError] = field(default_factory=dict, compare=False)

    def topology_for(self, members: tuple[int, ...]) -> Topology:
        return self.topology or topology_of(self.placements, members)
