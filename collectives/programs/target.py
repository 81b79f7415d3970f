"""What a program is planned for."""

from typing import NamedTuple

from collectives_runtime.algorithms.topology import Topology


class Target(NamedTuple):
    """All ranks share these facts."""

    backend: str
    topology: Topology
