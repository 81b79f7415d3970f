"""Expert dispatch and combine as steps: a rank's own, and for a back end that has no exchange of
tokens, an all-gather of their ids and an uneven all-to-all of their rows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.wording import bad_expert
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import ArrayInfo, Call, OpSpec
from collectives_runtime.ops.experts import INT32, ExpertSpec, TokenRouting
from collectives_runtime.ops.numerics import FLOAT32
from collectives_runtime.ops.row_steps import RowStep, scatter_rows, sum_rows
from collectives_runtime.ops.specs import AllGather, check_call
from collectives_runtime.ops.uneven import UNEVEN_ALL_TO_ALL

from .steps import Prepare


class WithOwnSteps(Thunk):
    def __init__(
        self, call: Call, routing: TokenRouting, exchange: Thunk, memory: Memory, me: int
    ) -> None:
        assert isinstance(call.spec, ExpertSpec)
        self._routing, self._exchange, steps = routing, exchange, call.spec.own_steps(call, me)
        self._steps = [(memory.kernels.load_row_step(step), indices) for step, indices in steps]
        if exchange.native:
            counts = len(call.operands), len(call.results(me))
            self.native = memory.kernels.adjoin(exchange.native, steps, counts, routing.returns)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        (input_count, output_count), returns = self._routing.counts, self._routing.returns
        operands = [region.view for region in (*inputs, *outputs)]
        if not returns:
            self._exchange.launch(inputs[:input_count], outputs[:output_count], stream)
        for run, indices in self._steps:
            run(*(operands[index] for index in indices))
        if returns:
            self._exchange.launch(inputs[:input_count], outputs[:output_count], stream)


class TokensInSteps(Thunk):
    """The host reads the routing, and so waits for a GPU.

    A mask has an entry for each position and token: whether this rank's token `goes` to that
    position, or that position's `comes` here."""

    def __init__(
        self, call: Call, routing: TokenRouting, prepare: Prepare, memory: Memory, health: Health
    ) -> None:
        self._call, self._routing, self._experts = call, routing, routing.experts
        self._prepare, self._memory, self._health = prepare, memory, health

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        run = self._combine if self._routing.returns else self._dispatch
        run(*([region.view for region in side] for side in (inputs, outputs)))

    def _dispatch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (x, own_ids, own_weights, *scales), memory = inputs, self._memory
        experts, me = self._experts, self._health.position
        origin = _origin(self._read(scales.pop())) if self._routing.is_backward else 0
        ids, weights = self._all_choices(self._read(own_ids), self._read(own_weights), origin)
        owners = ids // experts.per_rank
        goes = (owners[me] == np.arange(experts.group_size)[:, None, None]).any(axis=2)
        comes = (owners == me).any(axis=2)
        slots = np.arange(experts.slots, dtype=INT32).reshape(comes.shape)
        number = np.full(experts.group_size, self._health.recorder.count)
        tables = (
            np.where(owners == me, ids, -1),
            np.where(comes[:, :, None], weights, 0),
            np.vstack([np.where(goes, slots[me], -1).T, number], dtype=INT32),
            np.where(comes, slots, -1),
        )
        for target, values in zip(outputs, tables, strict=False):
            memory.kernels.copy(target, self._written(values.reshape(target.shape)))
        packed, unpacked = _numbered(goes).T[: len(x)], slots[comes][:, None]
        for rows, inbox in zip((x, *scales), outputs[len(tables) :], strict=True):
            with self._swapped(rows, packed, goes, comes, origin) as received:
                self._run(scatter_rows, received, self._written(unpacked), inbox)

    def _combine(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        (went, came), (outbox, out) = map(self._read, inputs), outputs
        goes = went[:-1].T >= 0
        comes, places = came.reshape(goes.shape) >= 0, _numbered(goes).T[: len(out)]
        packed = _numbered(comes).reshape(-1, 1)
        with self._swapped(outbox, packed, comes, goes, _origin(went)) as received:
            self._memory.kernels.zero(out)
            ones = np.ones(places.shape, FLOAT32)
            self._run(sum_rows, received, self._written(places), self._written(ones), out)

    def _all_choices(
        self, ids: np.ndarray, weights: np.ndarray, origin: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of every position, with -1 for the tokens that it lacks."""
        experts = self._experts
        for token, k in np.argwhere((ids < -1) | (ids >= experts.num_experts)):
            raise ArgumentError(
                bad_expert(self._health.rank, token, ids[token, k], experts.num_experts)
            )
        own = np.full((1, 2, experts.max_tokens, experts.top_k), -1, INT32)
        own[0, :, : len(ids)] = ids, weights.view(INT32)
        with self._collective(AllGather(), self._written(own), origin) as gathered:
            every = self._read(gathered)
        return every[:, 0], every[:, 1].view(FLOAT32)

    @contextlib.contextmanager
    def _swapped(
        self, rows: Array, places: np.ndarray, sent: np.ndarray, due: np.ndarray, origin: int
    ) -> Iterator[Array]:
        """Pack `rows` into their `places`, and give the rows of the mask `due`."""
        send_counts, recv_counts = (mask.sum(axis=1).tolist() for mask in (sent, due))
        with self._memory.scratch((sum(send_counts), *rows.shape[1:]), rows.dtype) as packed:
            self._run(scatter_rows, rows, self._written(places), packed)
            with self._collective(
                UNEVEN_ALL_TO_ALL, packed, origin, send_counts=send_counts, recv_counts=recv_counts
            ) as received:
                yield received

    @contextlib.contextmanager
    def _collective(
        self, spec: OpSpec, x: Array, origin: int, **options: list[int]
    ) -> Iterator[Array]:
        me, memory = self._health.position, self._memory
        call = check_call(spec, x.shape, x.dtype, self._experts.group_size, "auto", **options)
        call = replace(call, step_of=self._call.fingerprint ^ origin)
        thunk = self._prepare(call, spec.routing(call, me))
        with memory.scratch(*call.results(me)[0]) as result:
            thunk.launch([Region(x)], [Region(result)], memory.streams.current())
            yield result

    def _run(self, function: Callable[..., None], *arrays: Array) -> None:
        if all(array.size for array in arrays):
            infos = tuple(ArrayInfo(array.shape, array.dtype) for array in arrays)
            self._memory.kernels.load_row_step(RowStep(function, infos))(*arrays)

    def _read(self, array: Array) -> np.ndarray:
        values = self._memory.to_host(array)
        self._health.check()
        return values

    def _written(self, values: np.ndarray) -> Array:
        return self._memory.from_host(np.ascontiguousarray(values))


def _origin(went: np.ndarray) -> int:
    return int(went[-1, 0].view(np.uint32))


def _numbered(mask: np.ndarray) -> np.ndarray:
    """The entries that are set get 0, 1, 2 and so on, and the others -1."""
    return np.where(mask, mask.cumsum(dtype=INT32).reshape(mask.shape) - 1, -1)
