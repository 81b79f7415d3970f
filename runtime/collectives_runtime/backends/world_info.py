"""What all groups of one world have in common."""

from dataclasses import dataclass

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

    def topology_for(self, members: tuple[int, ...]) -> Topology:
        return self.topology or topology_of(self.placements, members)
