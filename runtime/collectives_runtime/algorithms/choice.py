"""The one place where a call's algorithm is chosen."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from collectives_runtime.arguments import as_int
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.buckets import BUCKET_THRESHOLD, Bucket, buckets_of
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.fused import FusedAllReduce
from collectives_runtime.ops.numerics import as_dtype, check_reducible
from collectives_runtime.ops.replica_groups import format_groups, parse_groups
from collectives_runtime.ops.routes import Routing
from collectives_runtime.ops.specs import AllGatherSlice, AllReduce, spec_of

from .catalog import (
    HOST_ALGORITHMS,
    KERNEL_ALGORITHMS,
    NCCL_ALGORITHMS,
    LaunchDimensions,
    parse_algorithm,
)
from .launch_dimensions import Traffic, kernel_dimensions, kernel_obstacle
from .profiles import Profile
from .topology import Topology

#: The one transport whose calls have a grid.
KERNELS = "kernels"


class Transport(NamedTuple):
    """One of a group's back ends, as planning sees it."""

    name: str
    #: The names that it answers to.
    algorithms: Collection[str]
    #: Why it cannot run this call.
    obstacle: str | None = None
    bucket_threshold: int = BUCKET_THRESHOLD


class ChosenPart(NamedTuple):
    """How a whole call runs, or of a list one large array or one bucket."""

    call: Call
    routing: Routing
    transport: Transport
    dimensions: LaunchDimensions
    #: Of its arrays in the list.
    indices: tuple[int, ...] = ()
    bucket: Bucket | None = None


def choose_parts(
    call: Call,
    position: int,
    transports_for: Callable[[Call], Sequence[Transport]],
    topology: Topology,
    profile: Profile | None = None,
) -> list[ChosenPart]:
    """In the order in which they run. Only a collective on a list has several."""

    def choose(part: Call) -> ChosenPart:
        routing, transports = part.spec.routing(part, position), transports_for(part)
        traffic = Traffic.of(part, routing)
        return ChosenPart(
            part, routing, *choose_algorithm(traffic, part.algorithm, transports, topology, profile)
        )

    if call.items is None or call.links is not None:
        return [choose(call)]
    small, parts = [], []
    for index, item in enumerate(call.items):
        alone = choose(item)
        if item.operand.nbytes < alone.transport.bucket_threshold:
            small.append(index)
        else:
            step = replace(item, step_of=call.fingerprint)
            parts.append(alone._replace(call=step, indices=(index,)))
    buckets = buckets_of(call, small)
    return parts + [choose(b.call)._replace(indices=b.indices, bucket=b) for b in buckets]


def choose_algorithm(
    traffic: Traffic,
    algorithm: str,
    transports: Sequence[Transport],
    topology: Topology,
    profile: Profile | None = None,
) -> tuple[Transport, LaunchDimensions]:
    """The first of `transports` that answers to `algorithm` and takes the call, and how it runs."""
    asked = parse_algorithm(algorithm, traffic.spec)
    if algorithm == "auto" and profile and not traffic.spec.is_uneven:
        tuned_choice = _tuned(traffic, profile)
        if any(not t.obstacle for t in answering(tuned_choice.algorithm, transports)):
            asked = tuned_choice
    candidates = answering(asked.algorithm, transports)
    for transport in candidates:
        if transport.obstacle:
            continue
        if transport.name != KERNELS:
            return transport, LaunchDimensions(transport.name)
        if dimensions := kernel_dimensions(traffic, asked, topology):
            return transport, dimensions
    obstacle = candidates[0].obstacle or "the GPUs have no native atomics on each other's memory"
    raise ArgumentError(f"algorithm {algorithm!r} cannot run: {obstacle}; use 'auto'")


def _tuned(traffic: Traffic, profile: Profile) -> LaunchDimensions:
    """With an epilogue, a call gets the algorithm of its all-reduce, on a grid for its rows."""
    is_fused = isinstance(traffic.spec, FusedAllReduce)
    name = profile.algorithm_for(AllReduce.name if is_fused else traffic.spec.name, traffic.nbytes)
    choice = parse_algorithm(name, traffic.spec)
    return LaunchDimensions(choice.algorithm) if is_fused else choice


def answering(algorithm: str, transports: Sequence[Transport]) -> list[Transport]:
    if found := [transport for transport in transports if algorithm in transport.algorithms]:
        return found
    home, here = ("host", "cuda") if algorithm in HOST_ALGORITHMS else ("cuda", "host")
    raise ArgumentError(
        f"algorithm {algorithm!r} is not on the {here} back end, but on the {home} back end; "
        "use 'auto'"
    )


def launch_dimensions(
    num_elements: int,
    dtype: Any,
    replica_groups: Any,
    *,
    topology: Topology | None = None,
    collective: str = "all_reduce",
    op: str = "sum",
    rank: int = 0,
    algorithm: str = "auto",
    slice_elements: int | None = None,
    profile: Profile | None = None,
) -> LaunchDimensions:
    """The algorithm, blocks and threads for `rank`'s group, given the length of one rank's input.

    `slice_elements` is the length of `all_gather_slice`'s result; by default, that of its input.

    >>> launch_dimensions(4096, "float32", [[0, 1, 2, 3]])
    LaunchDimensions(algorithm='one-shot', blocks=5, threads=256)
    """
    dtype = as_dtype(dtype)
    num_elements, spec = as_int(num_elements, "num_elements", minimum=0), spec_of(collective)
    if spec.reduces:
        check_reducible(dtype, op)
    if slice_elements is not None:
        if not isinstance(spec, AllGatherSlice):
            raise ArgumentError(f"slice_elements is for all_gather_slice; drop it for {spec.name}")
        num_elements = min(num_elements, as_int(slice_elements, "slice_elements", minimum=0))
    if not isinstance(topology, Topology | None):
        raise ArgumentError(f"topology must be a cc.Topology, not {topology!r}")
    topology = topology or Topology()
    group = _group_of(as_int(rank, "rank"), replica_groups)
    traffic = Traffic(spec, num_elements, dtype.itemsize, len(group))
    return choose_algorithm(traffic, algorithm, _on_gpus(group, topology), topology, profile)[1]


def parts_on_gpus(call: Call, group: tuple[int, ...], topology: Topology) -> list[LaunchDimensions]:
    """How each part of a collective would run on the GPUs of `group`, untuned."""
    parts = choose_parts(call, 0, lambda _: _on_gpus(group, topology), topology)
    return [part.dimensions for part in parts]


def _on_gpus(group: tuple[int, ...], topology: Topology) -> list[Transport]:
    if len(group) == 1:
        return [Transport("local", (*KERNEL_ALGORITHMS, *NCCL_ALGORITHMS))]
    kernels = Transport(KERNELS, KERNEL_ALGORITHMS, kernel_obstacle(group, topology))
    return [kernels, Transport("nccl", NCCL_ALGORITHMS)]


def _group_of(rank: int, replica_groups: Any) -> tuple[int, ...]:
    groups = parse_groups(replica_groups)
    for group in groups:
        if rank in group:
            return group
    raise ArgumentError(f"rank {rank} is in none of {format_groups(groups)}; pass rank= a member")
