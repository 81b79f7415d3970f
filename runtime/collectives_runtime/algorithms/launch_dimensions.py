"""Which of our GPU kernels runs a call, and on what grid."""

from dataclasses import replace
from typing import NamedTuple

from collectives_runtime.arguments import ceil_div
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import Call, OpSpec
from collectives_runtime.ops.experts import ExpertSpec, TokenRouting
from collectives_runtime.ops.routes import FusedReduction, Routing
from collectives_runtime.ops.specs import AllReduce

from .catalog import (
    MAX_THREADS,
    ONE_SHOT,
    PACKET,
    RAGGED,
    TOKEN_DIRECT,
    TOKEN_POST,
    TOKEN_PUSH,
    TWO_SHOT,
    TWO_SHOT_PUSH,
    WARP,
    Kernel,
    LaunchDimensions,
    kernels_for,
)
from .rows import MAX_FUSED_PACKETS, MAX_FUSED_THREADS, MAX_TEAM, RowShape
from .topology import Topology

KiB, MiB = 1 << 10, 1 << 20

CACHE_LINE = 128
MAX_KERNEL_RANKS = 8
#: The workspace has barrier flags for this many blocks.
MAX_BLOCKS = 512
#: On a GPU of its own, a waiting kernel leaves the rest to the user's computation.
UNSHARED_BLOCKS = 32
XLA_THREADS = 512
_SPREAD_THREADS = 128

#: The tokens that all ranks could push, or post, must fit the workspace's slots.
_MOST_TOKEN_BYTES = {TOKEN_PUSH: 7 * MiB, TOKEN_POST: 4 * MiB}

#: XLA's limits on bytes x group size. They are the NVLink defaults, which we have not measured.
XLA_ONE_SHOT_LIMIT, XLA_TWO_SHOT_LIMIT = 2 * MiB, 32 * MiB


class Traffic(NamedTuple):
    """All that planning asks of a call."""

    spec: OpSpec
    #: The elements of one rank's input that travel. All ranks must find the same, so an exchange
    #: of tokens counts the most that there could be, and another uneven call 0.
    num_elements: int
    itemsize: int
    group_size: int
    #: Of an epilogue that a kernel can take. Their padding then counts among the elements.
    rows: RowShape | None = None

    @classmethod
    def of(cls, call: Call, routing: Routing) -> "Traffic":
        itemsize = call.operand.dtype.itemsize
        if isinstance(routing, FusedReduction) and routing.piece:
            rows = RowShape.of(routing.epilogue)
            packets = routing.piece // routing.epilogue.width * rows.packets
            if rows.team <= MAX_TEAM and packets <= MAX_FUSED_PACKETS:
                return cls(call.spec, packets * PACKET // itemsize, itemsize, call.group_size, rows)
        if isinstance(routing, TokenRouting):
            packets = sum(ceil_div(nbytes, PACKET) for nbytes in routing.row_bytes)
            packets += 0 if routing.returns else routing.experts.top_k
            warps = routing.experts.max_tokens * ceil_div(packets, WARP)
            return cls(call.spec, warps * WARP, PACKET, call.group_size)
        pieces = 0 if call.spec.is_uneven else call.group_size if call.spec.splits else 1
        return cls(call.spec, pieces * routing.piece, itemsize, call.group_size)

    @property
    def nbytes(self) -> int:
        return self.num_elements * self.itemsize

    @property
    def busiest_link(self) -> int:
        """Bytes in or out of the busiest rank, if every piece goes straight to its readers."""
        return self.nbytes * (self.group_size if self.spec.fans_out else 1)

    def piece_bytes(self, kernel: Kernel) -> int:
        """The most that `kernel` hands from one rank to one peer, which its grid strides over."""
        if kernel.slices:  # each rank's slice starts on a cache line, and a row
            unit = max(CACHE_LINE, self.rows.team * PACKET if self.rows else 0)
            return ceil_div(self.nbytes, self.group_size * unit) * unit
        return ceil_div(self.nbytes, self.group_size) if self.spec.splits else self.nbytes

    def fuses_on(self, dimensions: LaunchDimensions) -> bool:
        """Whether one kernel runs both the all-reduce and its epilogue."""
        threads = (dimensions.blocks or 0) * (dimensions.threads or 0)
        return self.rows is not None and self.rows.team <= threads <= MAX_FUSED_THREADS


def kernel_dimensions(
    traffic: Traffic, asked: LaunchDimensions, topology: Topology
) -> LaunchDimensions | None:
    """None where the rule that was `asked` for leaves the call to NCCL."""
    found = _by_rule(traffic, asked, topology)
    if not found or topology.peer_atomics or (found.kernel and found.kernel.shakes_hands):
        return found
    stand_ins = [k for k in kernels_for(traffic.spec) if k.shakes_hands]  # with the same bits
    return replace(found, algorithm=stand_ins[0].name) if stand_ins else None


def _by_rule(
    traffic: Traffic, asked: LaunchDimensions, topology: Topology
) -> LaunchDimensions | None:
    resident = resident_blocks(topology)
    if asked.algorithm == "xla":
        return _xla_rule(traffic, resident)
    if asked.algorithm == "fixed-8x512":
        asked = replace(asked, blocks=8, threads=512)
    elif asked.algorithm == "auto":
        too_large = traffic.busiest_link > XLA_TWO_SHOT_LIMIT and not traffic.spec.is_uneven
        if topology.link == "pcie" or (topology.link == "nvlink" and too_large):
            return None
    kernel = asked.kernel or _best_kernel(traffic, topology)
    if RAGGED.serves(traffic.spec):
        kernel = RAGGED
    elif (most := _MOST_TOKEN_BYTES.get(kernel)) and traffic.busiest_link > most:
        raise ArgumentError(
            f"{kernel.name!r} takes up to {most // MiB} MiB of tokens from all ranks; lower "
            "max_tokens, or use 'auto'"
        )
    if asked.blocks is None:
        return _grid(kernel, traffic, topology)
    if asked.blocks > resident:
        raise ArgumentError(
            f"{asked.blocks} blocks of {kernel.name!r} would deadlock: only {resident} of "
            "each rank fit on the GPU together; ask for fewer"
        )
    return replace(asked, algorithm=kernel.name)


def resident_blocks(topology: Topology) -> int:
    """The most blocks per rank that are sure to run side by side.

    Each block counts as a whole multiprocessor. Two could fit on one, but then ranks that wait on
    a shared GPU could hold a part of every one, and starve the computation that they wait for.
    """
    return min(MAX_BLOCKS, topology.multiprocessors // topology.ranks_per_gpu)


def kernel_obstacle(group: tuple[int, ...], topology: Topology) -> str | None:
    """Why our kernels cannot serve `group`, if they cannot."""
    if topology.host_count(group) > 1:
        return "the group spans several hosts"
    if len(group) > MAX_KERNEL_RANKS:
        return f"the group has {len(group)} ranks, and our kernels take {MAX_KERNEL_RANKS} at most"
    if not resident_blocks(topology):
        return "more ranks share a GPU than it can run side by side"
    return None


def _best_kernel(traffic: Traffic, topology: Topology) -> Kernel:
    spec, nbytes, size = traffic.spec, traffic.nbytes, traffic.group_size
    kernels = kernels_for(spec)
    smallest, largest = kernels[0], kernels[-1]
    if topology.link != "shared":
        return smallest if traffic.busiest_link <= XLA_ONE_SHOT_LIMIT else largest
    if isinstance(spec, ExpertSpec):
        return _token_kernel(traffic.busiest_link, size, returns=spec.returns)
    # Measured with all ranks on one H100, where pushes win while all of them fit well in its L2.
    if not spec.has_one_total:
        per_rank = nbytes * size if spec.joins and not spec.splits else nbytes
        return smallest if per_rank * size <= 6 * MiB else largest
    pushed = nbytes * size * (size - 1)
    if traffic.rows and traffic.rows.team > 1:
        # Two-shot gives a few long rows to few blocks, and has no direct way for an epilogue.
        if pushed <= (6 if traffic.rows.team > XLA_THREADS and size > 2 else 3) * MiB:
            return smallest
        fits = nbytes <= 2 * MiB * size and nbytes * size <= 32 * MiB
        return TWO_SHOT_PUSH if fits else largest
    if pushed <= 3 * MiB:
        return smallest
    return TWO_SHOT_PUSH if nbytes <= 3 * MiB and nbytes * size <= 10 * MiB else largest


def _token_kernel(inbox_bytes: int, size: int, *, returns: bool) -> Kernel:
    """Measured with all ranks on one H200. A post saves writes only where several peers read it."""
    if returns:
        fits = inbox_bytes <= 4 * MiB and inbox_bytes * (size - 1) <= 6 * MiB
        return TOKEN_PUSH if fits else TOKEN_DIRECT
    if inbox_bytes * max(size, 4) > 14 * MiB:
        return TOKEN_DIRECT
    return TOKEN_POST if size > 2 and inbox_bytes > 768 * KiB else TOKEN_PUSH


def _grid(kernel: Kernel, traffic: Traffic, topology: Topology) -> LaunchDimensions:
    """One packet a thread where the budget allows, spread over many multiprocessors."""
    budget, most_threads = resident_blocks(topology), MAX_THREADS
    if topology.link != "shared" or topology.ranks_per_gpu == 1:
        budget, most_threads = min(budget, UNSHARED_BLOCKS), XLA_THREADS
    if kernel.is_ragged:
        return LaunchDimensions(kernel.name, budget, most_threads)
    packets = ceil_div(traffic.piece_bytes(kernel), PACKET)
    threads = max(kernel.fewest_threads, _even_threads(packets, budget, most_threads))
    if traffic.rows:
        threads = _threads_for_rows(traffic, traffic.rows.team, threads, budget)
    # In a push, one warp compares the ranks' calls. With no data of its own it delays nothing.
    wanted = packets if kernel.shakes_hands else packets + WARP
    return LaunchDimensions(kernel.name, min(budget, ceil_div(wanted, threads) or 1), threads)


def _even_threads(packets: int, blocks: int, most: int) -> int:
    """So many that each of a few sweeps fills the grid. In a long call the last one matters less
    than the loads in flight."""
    sweeps = ceil_div(packets, blocks * most) or 1
    if sweeps > 4:
        return most
    even = WARP * ceil_div(packets, blocks * sweeps * WARP)
    # Two smaller blocks can land on one multiprocessor, which then has twice the others' work.
    return even if sweeps == 1 else max(even, most * 5 // 8)


def _threads_for_rows(traffic: Traffic, team: int, wanted: int, budget: int) -> int:
    """A block takes whole rows, and reduces them in shared memory. Only where one multiprocessor
    would have much to store while others are idle is a row spread over small blocks."""
    if team * traffic.group_size >= 4096 and traffic.nbytes < _SPREAD_THREADS * PACKET * budget:
        return _SPREAD_THREADS
    wanted = 1 << (wanted - 1).bit_length()  # or rounding down to whole rows would add a sweep
    if team > MAX_THREADS:
        return max(wanted, min(MAX_THREADS, WARP * ceil_div(team, WARP * budget)))
    return max(1, wanted // team) * team


def _xla_rule(traffic: Traffic, resident: int) -> LaunchDimensions | None:
    """XLA's size limits and grid. Its limits on type, length and group size are not applied."""
    if not isinstance(traffic.spec, AllReduce) or traffic.busiest_link > XLA_TWO_SHOT_LIMIT:
        return None
    one_shot = traffic.busiest_link <= XLA_ONE_SHOT_LIMIT
    elements = traffic.num_elements // (1 if one_shot else traffic.group_size)
    wanted = WARP * max(1, ceil_div(elements, 4 * WARP))
    threads = min(XLA_THREADS, 1 << (wanted - 1).bit_length())
    blocks = min(32, resident, ceil_div(wanted, threads))
    return LaunchDimensions((ONE_SHOT if one_shot else TWO_SHOT).name, blocks, threads)
