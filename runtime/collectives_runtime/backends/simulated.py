"""The simulated back end: one thread does a call's work for all, once all have arrived."""

from collections.abc import Sequence

import numpy as np

from collectives_runtime.algorithms.catalog import ALGORITHMS, LaunchDimensions
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.bootstrap.threads import ThreadBootstrap
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.order import Order
from collectives_runtime.execution.schedulers import ByDirection, Scheduler
from collectives_runtime.execution.thunks import Thunk, flat_array
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.numerics import reduce_in_order
from collectives_runtime.ops.offset_map import Transfer
from collectives_runtime.ops.routes import Routing
from collectives_runtime.ops.transfers import link_of

from .interface import Backend
from .local import LocalBackend
from .messages import clear
from .world_info import WorldInfo


def connect(job: WorldInfo, bootstrap: Bootstrap) -> tuple[Order, list[Backend]]:
    assert isinstance(bootstrap, ThreadBootstrap)
    is_alone = len(bootstrap.health.members) == 1
    backend = LocalBackend(job.memory) if is_alone else SimulatedBackend(bootstrap, job.memory)
    return Order(bootstrap), [backend]


class SimulatedBackend(Backend):
    """Takes any back end's `algorithm=`, so that code written for a cluster runs unchanged."""

    name, algorithms = "simulated", ALGORITHMS

    def __init__(self, bootstrap: ThreadBootstrap, memory: Memory) -> None:
        self._bootstrap, self._memory = bootstrap, memory

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        return _Collective(call, routing, self._bootstrap, self._memory)

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        def prepare(some: Sequence[Call]) -> Thunk | None:
            return _Transfer(some[0], self._bootstrap) if len(some) == 1 else None

        return ByDirection(calls, prepare, self._memory, lanes)


class _Transfer(Thunk):
    def __init__(self, call: Call, bootstrap: ThreadBootstrap) -> None:
        self._call, self._bootstrap = call, bootstrap

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        array = flat_array(inputs or outputs)
        self._bootstrap.carry(link_of(self._call), self._call.fingerprint, array)


class _Collective(Thunk):
    def __init__(
        self, call: Call, routing: Routing, bootstrap: ThreadBootstrap, memory: Memory
    ) -> None:
        self._routing, self._bootstrap, self._memory = routing, bootstrap, memory
        self._fingerprint = call.fingerprint
        self._incoming = routing.incoming(bootstrap.health.position)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        own = flat_array(inputs), flat_array(outputs), self._incoming
        self._bootstrap.meet(self._fingerprint, own, self._run_for_all)
        if outputs and not self._incoming:
            clear(self._routing, own[1], self._memory)

    def _run_for_all(self, ranks: list[tuple[np.ndarray, np.ndarray, list[Transfer]]]) -> None:
        op, writes = self._routing.op, []
        totals: dict[tuple[tuple[int, int], ...], np.ndarray] = {}
        for _, out, transfers in ranks:
            runs = [ranks[t.source][0][t.source_span] for t in transfers]
            if op and transfers:
                key = tuple((t.source, t.source_start) for t in transfers)
                if key not in totals:
                    totals[key] = reduce_in_order(runs, op)
                writes.append((out[transfers[0].target_span], totals[key]))
            else:
                writes += [
                    (out[t.target_span], run) for t, run in zip(transfers, runs, strict=True)
                ]
        for target, values in writes:  # only now, because a result may lie on an input
            target[...] = values
