"""Where ranks run, reduced to the facts that planning needs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from collectives_runtime.arguments import as_flag, as_int, as_ints, one_of
from collectives_runtime.errors import ArgumentError

LINKS = ("nvlink", "pcie", "shared")


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The hardware under a job. The default is one H100 per rank, on NVLink."""

    #: Of the smallest GPU.
    multiprocessors: int = 132
    #: On the most crowded GPU, counting ranks of every group.
    ranks_per_gpu: int = 1
    #: The slowest link between two GPUs of a host; "shared" where all ranks are on one GPU.
    link: str = "nvlink"
    #: A host number for each world rank. Empty means one host.
    hosts: tuple[int, ...] = ()
    #: Whether the GPUs of a host have native atomics on each other's memory. Without them 16 bytes
    #: need not arrive whole, so our kernels that push are not used.
    peer_atomics: bool = True

    def __post_init__(self) -> None:
        # Plain values, because ranks compare topologies by their text.
        for name in ("multiprocessors", "ranks_per_gpu"):
            object.__setattr__(self, name, as_int(getattr(self, name), name, minimum=1))
        object.__setattr__(self, "link", one_of(self.link, LINKS, "link"))
        object.__setattr__(self, "hosts", as_ints(self.hosts, "hosts"))
        object.__setattr__(self, "peer_atomics", as_flag(self.peer_atomics, "peer_atomics"))

    def host_count(self, ranks: Sequence[int]) -> int:
        if not self.hosts:
            return 1
        if max(ranks) >= len(self.hosts):
            raise ArgumentError(
                f"the topology gives hosts for {len(self.hosts)} ranks, but rank {max(ranks)} "
                "is in the group; give one host number for each rank"
            )
        return len({self.hosts[rank] for rank in ranks})


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    multiprocessors: int
    #: UUIDs of the GPUs that this one reaches over NVLink.
    nvlink_peers: frozenset[str] = frozenset()
    #: Of those on whose memory it has native atomics.
    atomic_peers: frozenset[str] = frozenset()
    #: Why its rank may not map a peer's memory.
    why_no_peer_access: str | None = None


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    host: str
    gpu: Gpu | None = None


def rank_on_host(rank: int, hosts: Sequence[str], announced: Sequence[int | None]) -> int:
    """The launcher's number for `rank`, which also counts processes outside the world.

    Numbers that repeat on a host are not the launcher's: all ranks inherit Slurm's for a batch
    script.
    """
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    numbers = [number for other in neighbours if (number := announced[other]) is not None]
    index = neighbours.index(rank)
    return numbers[index] if len(set(numbers)) == len(neighbours) else index


def topology_of(placements: Sequence[Placement], members: Sequence[int]) -> Topology:
    """The topology that the group of world ranks `members` sees."""
    numbers: dict[str, int] = {}
    hosts = tuple(numbers.setdefault(place.host, len(numbers)) for place in placements)
    host_of = {p.gpu: p.host for p in (placements[rank] for rank in members) if p.gpu}
    if not host_of:
        return Topology(hosts=hosts)
    crowd = Counter(place.gpu.uuid for place in placements if place.gpu)
    by_host: dict[str, list[Gpu]] = {}
    for gpu, host in host_of.items():
        by_host.setdefault(host, []).append(gpu)
    neighbours = (pair for gpus in by_host.values() for pair in permutations(gpus, 2))
    pairs = [(a, b) for a, b in neighbours if a.uuid != b.uuid]
    if len({gpu.uuid for gpu in host_of}) == 1:
        link = "shared"
    else:
        link = "nvlink" if all(b.uuid in a.nvlink_peers for a, b in pairs) else "pcie"
    return Topology(
        multiprocessors=min(gpu.multiprocessors for gpu in host_of),
        ranks_per_gpu=max(crowd[gpu.uuid] for gpu in host_of),
        link=link,
        hosts=hosts,
        peer_atomics=all(b.uuid in a.atomic_peers for a, b in pairs),
    )
