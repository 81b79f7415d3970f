"""Expert dispatch and combine on our kernels. It needs no GPU, so the emulator runs it too."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from collectives_runtime.algorithms.catalog import CATALOG, MAX_THREADS, PACKET, WARP
from collectives_runtime.arguments import ceil_div
from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.experts import OwnStep, TokenRouting
from collectives_runtime.ops.row_steps import RowStep, scatter_rows, sum_rows

from . import abi
from .compiler import KernelVariant
from .epilogue_source import type_name
from .launches import Peers, local_grid
from .thunks import KernelLaunch, KernelThunk, ListThunk

#: The packets that a thread of row_steps.cu takes at a time, in the kernels that go over rows.
_DEPTHS = {scatter_rows: 4, sum_rows: 2}


def exchange_kernel(
    routing: TokenRouting, algorithm: str, peers: Peers
) -> tuple[KernelVariant, str]:
    """One module serves both calls."""
    kernel = CATALOG[algorithm]
    variant = KernelVariant(
        kernel.moving_source,
        routing.size,
        element=type_name(routing.experts.outbox.dtype),
        result=type_name(routing.experts.dtype),
        position=-1 if kernel.shakes_hands else peers.position,
        peer_atomics=peers.topology.peer_atomics,
    )
    return variant, "combine_tokens" if routing.returns else "dispatch_tokens"


def exchange_arguments(
    call: Call, routing: TokenRouting, peers: Peers
) -> tuple[abi.Arguments, abi.TokenSizes]:
    """All but the arrays and the number of tokens."""
    arguments, experts = peers.arguments(), routing.experts
    arguments.fingerprint = call.fingerprint
    sizes = 0, experts.max_tokens, experts.top_k, experts.per_rank, *routing.row_bytes
    if routing.returns:
        return arguments, abi.Combine(*sizes)
    return arguments, abi.Dispatch(*sizes, id_bytes=call.operands[1].dtype.itemsize)


class TokenThunk(ListThunk):
    """Each launch counts the tokens: the rows of a dispatch's `x`, or of a combine's `out`."""

    def __init__(
        self, kernel: KernelThunk, table: abi.TokenSizes, routing: TokenRouting, memory: Memory
    ) -> None:
        super().__init__(kernel, [table], routing.counts, memory)
        self._table, self._returns, experts = table, routing.returns, routing.experts
        row_bytes = experts.hidden * experts.dtype.itemsize if self._returns else table.row_bytes
        tokens = ctypes.addressof(table) + abi.TokenSizes.tokens.offset
        self.native = native.for_tokens(self.native, tokens, row_bytes, self._returns)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._table.tokens = len((outputs[1] if self._returns else inputs[0]).view)
        super().launch(inputs, outputs, stream)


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
