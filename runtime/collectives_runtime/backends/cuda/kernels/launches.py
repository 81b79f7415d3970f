"""From a call and its launch dimensions to a kernel and its arguments. This needs no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from collectives_runtime.algorithms.catalog import (
    CATALOG,
    MAX_THREADS,
    PACKET,
    Kernel,
    LaunchDimensions,
)
from collectives_runtime.algorithms.launch_dimensions import CACHE_LINE, MiB, Traffic
from collectives_runtime.algorithms.rows import RowShape
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.arguments import ceil_div
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.offset_map import Transfer
from collectives_runtime.ops.routes import FusedReduction, Reduction, Routing

from . import abi
from .compiler import KernelVariant

#: Kernels address a piece with 32 bits, so a longer one takes several launches.
MAX_SPAN = 1024 * MiB
#: What the ranks of a GPU stage at a time, together. More would push it out of the L2 cache.
_STAGED_BYTES_PER_GPU = 24 * MiB
_LOCAL_THREADS, _MOST_LOCAL_BLOCKS = 256, 1 << 16


class LaunchAddresses(NamedTuple):
    """For C code to launch a kernel: cuLaunchKernelEx, and what to pass it."""

    launch: int
    config: int
    #: Within `config`.
    stream: int
    function: int
    parameters: int
    #: native/queue.h's Queue, if the kernel uses that group's workspace.
    queue: object = None


@dataclass(frozen=True)
class Peers:
    """A group's shared memory, as one rank addresses it."""

    position: int
    workspaces: Sequence[int]
    status: int
    topology: Topology

    def arguments(self) -> abi.Arguments:
        return abi.Arguments(
            position=self.position,
            own=self.workspaces[self.position],
            peers=tuple((workspace,) for workspace in self.workspaces),
            status=self.status,
        )


def mailbox_room(size: int) -> int:
    """The bytes that one rank can push to another at a time."""
    return abi.MAILBOX_BYTES // (size * abi.STRIPE_BYTES) * abi.STRIPE_BYTES


def exchange_room(size: int) -> int:
    """The same in a reduction."""
    return abi.MAILBOX_BYTES // (2 * size * abi.CHUNK_BYTES) * abi.CHUNK_BYTES


def local_grid(work: int, team: int = 1) -> tuple[int, int]:
    """Blocks and threads that stride over `work` items. A block holds whole teams of threads."""
    threads = max(1, _LOCAL_THREADS // team) * team
    return min(_MOST_LOCAL_BLOCKS, ceil_div(work, threads)), threads


def variant_for(
    call: Call, routing: Routing, dimensions: LaunchDimensions, peers: Peers
) -> KernelVariant:
    kernel = CATALOG[dimensions.algorithm]
    gains_by_position = isinstance(routing, FusedReduction) or not kernel.shakes_hands
    position = peers.position if gains_by_position else -1
    atomics = peers.topology.peer_atomics
    if not isinstance(routing, Reduction):
        source = kernel.moving_source
        return KernelVariant(source, call.group_size, position=position, peer_atomics=atomics)
    # All ranks find the same, as flagged.cuh needs.
    on_gpu = call.operand.nbytes * peers.topology.ranks_per_gpu
    variant = KernelVariant.reducing(
        kernel.reducing_source,
        call.operand.dtype,
        routing.op,
        ranks=call.group_size,
        position=position,
        scatter=routing.scatters,
        # Without data, only the headers keep a rank from running two calls ahead.
        checked=kernel.is_checked or not routing.piece,
        streams=on_gpu >= kernel.streams_from,
        streams_input=on_gpu >= kernel.streams_input_from,
        peer_atomics=atomics,
    )
    if not isinstance(routing, FusedReduction):
        return variant
    threads, half = dimensions.threads or 1, MAX_THREADS // 2
    return replace(
        variant,
        epilogue=routing.epilogue,
        spans_blocks=RowShape.of(routing.epilogue).spans_blocks(threads),
        # In two-shot a thread holds a packet of a row from every rank.
        most_threads=half if threads <= half and kernel.slices else MAX_THREADS,
    )


def arguments_for(
    call: Call, routing: Routing, dimensions: LaunchDimensions, peers: Peers
) -> list[abi.Arguments]:
    """For each launch, everything but the arrays. There are several if the pieces are too long."""
    size, itemsize = call.group_size, call.operand.dtype.itemsize
    kernel, traffic, stride = CATALOG[dimensions.algorithm], Traffic.of(call, routing), PACKET
    piece_bytes = traffic.piece_bytes(kernel)
    if traffic.rows and routing.op:
        routing = Reduction(size, traffic.num_elements, routing.op)  # of the padded rows
        stride = traffic.rows.stride(dimensions.threads or 1)
    outgoing, incoming = _transfers(routing, piece_bytes // itemsize, kernel, peers.position)
    if kernel.shakes_hands:
        room = MAX_SPAN
    elif routing.op:
        room, stride = exchange_room(size), max(stride, abi.CHUNK_BYTES)
    else:
        room = mailbox_room(size)
    room -= room % stride

    rows = 1 if kernel.shakes_hands and _each_sends_one_piece(routing) else size
    staged_peer = next((t.target for t in outgoing if t.target != t.source), peers.position)

    launches = []
    for begin in range(0, max(piece_bytes, 1), room):

        def within(total_bytes: int, begin: int = begin) -> int:
            return min(max(total_bytes - begin, 0), room)

        arguments = peers.arguments()
        arguments.fingerprint = call.fingerprint
        arguments.span = ceil_div(within(piece_bytes), stride) * stride
        arguments.rows, arguments.staged_peer = rows, staged_peer
        arguments.round = _round(rows, dimensions, stride, peers.topology.ranks_per_gpu)
        arguments.only_source = incoming[0].source if len(incoming) == 1 else -1
        if not incoming and routing.clears and call.results(peers.position):
            arguments.zero_start, arguments.zero_bytes = begin, within(piece_bytes)
        for transfer in outgoing:
            peer = arguments.peers[transfer.target]
            peer.send_start = transfer.source_start * itemsize + begin
            peer.send_bytes = within(transfer.length * itemsize)
        for transfer in incoming:
            peer = arguments.peers[transfer.source]
            peer.source_start = transfer.source_start * itemsize + begin
            peer.receive_start = transfer.target_start * itemsize + begin
            peer.receive_bytes = within(transfer.length * itemsize)
        arguments.alignment = arguments.zero_bytes
        for peer in arguments.peers:
            starts = peer.send_start | peer.receive_start | peer.source_start
            arguments.alignment |= starts | peer.send_bytes | peer.receive_bytes
        launches.append(arguments)
    return launches


def _transfers(
    routing: Routing, length: int, kernel: Kernel, me: int
) -> tuple[list[Transfer], list[Transfer]]:
    """This rank's outgoing and incoming pieces, of at most `length`."""
    if not isinstance(routing, Reduction):
        return routing.outgoing(me), routing.incoming(me)
    is_sliced = routing.scatters or kernel.slices
    slices = routing.slices(length) if is_sliced else [slice(0, length)] * routing.size
    outgoing, incoming = [], []
    for peer, span in enumerate(slices):
        count = span.stop - span.start
        outgoing.append(Transfer(me, peer, span.start, 0, count))
        incoming.append(Transfer(peer, me, 0, 0 if routing.scatters else span.start, count))
    return outgoing, incoming


def _each_sends_one_piece(routing: Routing) -> bool:
    """Whether every rank's readers all want the same piece, so that it is staged only once."""
    by_source = map(routing.outgoing, range(routing.size))
    return not routing.op and all(
        len({(t.source_start, t.length) for t in transfers if t.target != t.source}) <= 1
        for transfers in by_source
    )


def _round(rows: int, dimensions: LaunchDimensions, stride: int, ranks_per_gpu: int) -> int:
    """Bytes of each piece to stage at a time: a whole number of packets for each thread."""
    buffers = 2 * rows
    sweep = (dimensions.blocks or 1) * (dimensions.threads or 1) * PACKET // stride * stride
    wanted = _STAGED_BYTES_PER_GPU // (ranks_per_gpu * buffers)
    sweeps = 1 << max(0, (wanted // sweep).bit_length() - 1)  # a power of two fills unrolled loops
    unit = max(stride, CACHE_LINE)
    return min(sweeps * sweep, abi.STAGING_BYTES // (buffers * unit) * unit)
