"""Expert dispatch and combine on our kernels. It needs no GPU, so the emulator runs it too."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from collectives_runtime.algorithms.catalog import (
    CATALOG,
    MAX_THREADS,
    PACKET,
    TOKEN_POST,
    WARP,
    LaunchDimensions,
)
from collectives_runtime.algorithms.launch_dimensions import MiB, Traffic
from collectives_runtime.arguments import ceil_div
from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.experts import OwnStep, TokenRouting
from collectives_runtime.ops.row_steps import RowStep, scatter_rows, sum_rows

from . import abi
from .compiler import KernelVariant, TokenShape
from .epilogue_source import type_name
from .launches import Peers, local_grid
from .thunks import KernelLaunch, KernelThunk, ListThunk

#: The packets that a thread of row_steps.cu takes at a time, in the kernels that go over rows.
_DEPTHS = {scatter_rows: 4, sum_rows: 2}
#: Between these sizes of its outbox, a combine gains if its rows pass through the L2 cache.
_STREAMS_OVER, _STREAMS_UP_TO = 1 * MiB, 32 * MiB
#: Loads the kernel of that name, and gives the thunk that launches it with these parameters.
Load = Callable[[KernelVariant, str, abi.Arguments, abi.TokenSizes], KernelThunk]


class TokenThunk(Thunk):
    """Each launch counts the tokens: the rows of a dispatch's `x`, or of a combine's `out`.

    Its kernel is for aligned arrays if the rows allow that. Others get their own when they come."""

    def __init__(
        self,
        call: Call,
        routing: TokenRouting,
        dimensions: LaunchDimensions,
        peers: Peers,
        memory: Memory,
        load: Load,
    ) -> None:
        self._routing, self._memory = routing, memory
        experts, returns = routing.experts, routing.returns
        arguments = peers.arguments()
        arguments.fingerprint = call.fingerprint
        self._table = table = (abi.Combine if returns else abi.Dispatch)(0, experts.max_tokens)
        table.id_words = 0 if returns else call.operands[1].dtype.itemsize // 4
        name = "combine_tokens" if returns else "dispatch_tokens"

        @functools.cache
        def kernel(is_whole: bool) -> ListThunk:
            variant = _variant(call, routing, dimensions, peers, is_whole)
            return ListThunk(load(variant, name, arguments, table), [table], routing.counts, memory)

        self._kernel = kernel
        self._is_whole = routing.row_bytes[0] % PACKET == 0
        self.native = native.for_tokens(
            kernel(self._is_whole).native,
            ctypes.addressof(table) + abi.TokenSizes.tokens.offset,
            experts.hidden * experts.dtype.itemsize if returns else routing.row_bytes[0],
            PACKET if self._is_whole else 1,
            returns,
        )

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        rows = [outputs[1]] if self._routing.returns else [inputs[0], *inputs[3:]]
        self._table.tokens = len(rows[0].view)
        is_aligned = not any(self._memory.address(each.view) % PACKET for each in rows)
        self._kernel(self._is_whole and is_aligned).launch(inputs, outputs, stream)


def _variant(
    call: Call, routing: TokenRouting, dimensions: LaunchDimensions, peers: Peers, is_whole: bool
) -> KernelVariant:
    kernel, experts = CATALOG[dimensions.algorithm], routing.experts
    threads = (dimensions.blocks or 1) * (dimensions.threads or 1)
    traffic = Traffic.of(call, routing)
    sweeps_once = not kernel.shakes_hands and traffic.num_elements <= threads
    posts = kernel is TOKEN_POST and not routing.returns
    row_bytes, *scale_bytes = routing.row_bytes
    sizes = experts.top_k, experts.per_rank, row_bytes, sum(scale_bytes)
    return KernelVariant(
        kernel.moving_source,
        routing.size,
        element=type_name(experts.outbox.dtype),
        result=type_name(experts.dtype),
        position=-1 if kernel.shakes_hands else peers.position,
        streams=routing.returns and _STREAMS_OVER < traffic.busiest_link <= _STREAMS_UP_TO,
        peer_atomics=peers.topology.peer_atomics,
        token=TokenShape(*sizes, is_whole, sweeps_once, posts),
    )


class StepLaunch(NamedTuple):
    """Of a kernel of row_steps.cu."""

    variant: KernelVariant
    name: str
    grid: tuple[int, int]
    arguments: list[Any]

    @classmethod
    def of(cls, step: RowStep, addresses: Sequence[ctypes.c_uint64]) -> "StepLaunch":
        """Each launch reads its arrays from `addresses`."""
        extents = [
            abi.Extent(shape[0], ArrayInfo(shape[1:], dtype).nbytes) for shape, dtype in step.arrays
        ]
        arguments: list[Any] = [*chain(*zip(addresses, extents, strict=True))]
        arguments += map(ctypes.c_uint32, step.numbers)
        source, second = extents[:2]
        if depth := _DEPTHS.get(step.function):
            grid = local_grid(
                second.rows * WARP * ceil_div(source.row_bytes, depth * WARP * PACKET)
            )
        else:
            grid = second.rows, min(MAX_THREADS, WARP * ceil_div(source.rows, WARP))
        variant = KernelVariant("row_steps")
        if step.function is sum_rows:
            element, result = (type_name(step.arrays[at].dtype) for at in (0, -1))
            variant = KernelVariant("row_steps", element=element, result=result)
        return cls(variant, step.function.__name__, grid, arguments)


def adjoined(
    inner: object,
    steps: Sequence[OwnStep],
    counts: tuple[int, int],
    precede: bool,
    bind: Callable[[StepLaunch], KernelLaunch],
) -> object:
    """See `LocalKernels.adjoin`."""
    table = (ctypes.c_uint64 * sum(counts))()
    words = [ctypes.c_uint64.from_buffer(table, 8 * index) for index in range(len(table))]
    for step, indices in steps[:: -1 if precede else 1]:
        kernel = bind(StepLaunch.of(step, [words[index] for index in indices]))
        inner = native.for_adjoining(inner, kernel.addresses, precede, kernel)
    sides = (ctypes.addressof(words[index]) for index in (0, counts[0]))
    return native.for_list(inner, *counts, *sides) if steps else inner
