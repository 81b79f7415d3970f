"""From a checked call to its plan: choose a back end, and fit the call to what that one takes."""

from collections.abc import Callable, Sequence
from functools import partial

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.algorithms.choice import (
    ChosenPart,
    Transport,
    choose_algorithm,
    choose_parts,
)
from collectives_runtime.algorithms.launch_dimensions import Traffic
from collectives_runtime.algorithms.profiles import Choice, Profile
from collectives_runtime.backends.checked import Checked
from collectives_runtime.backends.interface import Backend
from collectives_runtime.backends.steps import MoveThenFold, RaggedInSteps, ReduceThenEpilogue
from collectives_runtime.backends.token_steps import TokensInSteps, WithOwnSteps
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.execution.address_computation import AddressComputationThunk, pairings_of
from collectives_runtime.execution.deferred_results import DeferredResults
from collectives_runtime.execution.lists import InParts, Packing, Part
from collectives_runtime.execution.order import Order
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.schedulers import Exchanging, Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.tensors import untraced
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.experts import TokenRouting
from collectives_runtime.ops.routes import FusedReduction, Ragged, Routing
from collectives_runtime.ops.specs import spec_of
from collectives_runtime.ops.transfers import link_of


class _Unopened(Exception):
    """Planning has chosen a back end that this call must open first."""

    def __init__(self, backend: Backend, dimensions: LaunchDimensions) -> None:
        self.backend, self.dimensions = backend, dimensions


class _Opening(Thunk):
    """Stands for a collective's thunk until its back end is open."""

    meets_on_host = True

    def __init__(self, open_and_prepare: Callable[[], Thunk]) -> None:
        self._open_and_prepare = open_and_prepare

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._open_and_prepare().launch(inputs, outputs, stream)


class Planner:
    """One group's. It compiles and loads, and sends nothing: a plan opens its back end when it is
    first run, in the group's order and under that call's deadline."""

    def __init__(self, job: WorldInfo, backends: Sequence[Backend], order: Order) -> None:
        self._job, self._memory, self._backends = job, job.memory, backends
        self._order, self._lanes, health = order, order.lanes, order.health
        self._health, self._me = health, health.position
        self._topology = job.topology_for(health.members)
        self.profile: Profile | None = None

    @untraced
    def plan(self, call: Call) -> Plan:
        self._health.check()
        if call.links is not None:
            ((backend, part),) = self._choose(call)
            is_final = not backend.needs_opening(call)
            plan = self._plan_of(call, self._transfers(backend, call), part.dimensions)
            if is_final and not backend.why_not(call):
                return plan
        else:
            try:
                return self._collective(call, *self._prepare(call))
            except _Unopened as choice:
                backend, opening = choice.backend, _Opening(partial(self._open_in_call, call))
                plan = self._collective(call, opening, [choice.dimensions])
        plan.give_way(lambda: None if _is_undecided(backend, call) else self.plan(call))
        return plan

    def open_for(self, call: Call) -> tuple[Thunk, list[LaunchDimensions]]:
        """Collective. Open the back ends that a collective needs, and prepare it."""
        while True:
            try:
                return self._prepare(call)
            except _Unopened as choice:
                backend = choice.backend
            backend.open(call)

    def check_choice(self, choice: Choice) -> None:
        """Raise ArgumentError if a profile's choice could never run in this group."""
        transports = [Transport(backend.name, backend.algorithms) for backend in self._backends]
        traffic = Traffic(spec_of(choice.collective), 0, 1, len(self._health.members))
        choose_algorithm(traffic, choice.algorithm, transports, self._topology)

    def _open_in_call(self, call: Call) -> Thunk:
        thunk, parts = self.open_for(call)
        self._health.recorder.relabel(self._health.current, parts[0])
        return thunk

    def _plan_of(self, call: Call, scheduler: Scheduler, *parts: LaunchDimensions) -> Plan:
        if self._job.backend == "simulated":
            scheduler = DeferredResults(scheduler, call, self._lanes, self._health)
        return Plan(call, parts[0], scheduler, self._memory, self._health, parts[1:])

    def _routings(self, call: Call) -> list[tuple[Call, Routing]]:
        items = (call,) if call.items is None else call.items
        return [(item, item.spec.routing(item, self._me)) for item in items]

    def _prepare(self, call: Call) -> tuple[Thunk, list[LaunchDimensions]]:
        chosen = self._choose(call)
        parts = [Part(part.indices, self._thunk(backend, part)) for backend, part in chosen]
        thunk = parts[0].thunk if call.items is None else InParts(parts)
        return thunk, [part.dimensions for _, part in chosen]

    def _collective(self, call: Call, thunk: Thunk, parts: Sequence[LaunchDimensions]) -> Plan:
        if self._job.check and self._memory.is_device:  # the host's transports all compare first
            thunk = Checked(thunk, self._order.bootstrap, call)
        routings = self._routings(call)
        pairings = [pairing for item in routings for pairing in pairings_of(*item, self._me)]
        clears = all(routing.clears for _, routing in routings)
        staging = AddressComputationThunk(thunk, self._memory, pairings, overwrites_out=clears)
        scheduler = self._order.schedule(call, staging, parts[0])
        return self._plan_of(call, scheduler, *parts)

    def _transfers(self, backend: Backend, call: Call) -> Scheduler:
        if call.items is None:
            return backend.prepare_transfers([call], self._lanes)
        with_peers = [item for item in call.items if link_of(item).peer != self._me]
        inner = backend.prepare_transfers(with_peers, self._lanes) if with_peers else None
        return Exchanging(inner, call.items, self._me, self._memory)

    def _thunk(self, backend: Backend, part: ChosenPart) -> Thunk:
        if backend.needs_opening(part.call):
            raise _Unopened(backend, part.dimensions)
        fitted = partial(self._fitted, backend, part.dimensions, part.call, part.routing)
        if part.bucket is None:
            return fitted()
        in_place = backend.prepare_bucket(part.bucket, part.routing, part.dimensions)
        return in_place or Packing(fitted(), part.bucket, self._memory, self._order.pack_natively)

    def _fitted(
        self, backend: Backend, dimensions: LaunchDimensions, call: Call, routing: Routing
    ) -> Thunk:
        plain = partial(self._fitted, backend, dimensions)
        if isinstance(routing, TokenRouting):
            exchange = backend.prepare_tokens(call, routing, dimensions)
            exchange = exchange or TokensInSteps(call, routing, plain, self._memory, self._health)
            return WithOwnSteps(call, routing, exchange, self._memory, self._me)
        if isinstance(routing, FusedReduction):
            fused = backend.prepare_fused(call, routing, dimensions)
            return fused or ReduceThenEpilogue(call, routing, plain, self._memory)
        prepare = partial(backend.prepare, dimensions=dimensions)
        if backend.takes(routing):
            return prepare(call, routing)
        if isinstance(routing, Ragged):
            return RaggedInSteps(call, routing, prepare, self._memory, self._health)
        return MoveThenFold(call, routing, prepare, self._memory, self._me)

    def _choose(self, call: Call) -> list[tuple[Backend, ChosenPart]]:
        parts = choose_parts(call, self._me, self._transports, self._topology, self.profile)
        by_name = {backend.name: backend for backend in self._backends}
        return [(by_name[part.transport.name], part) for part in parts]

    def _transports(self, call: Call) -> list[Transport]:
        return [
            Transport(b.name, b.algorithms, b.why_not(call), b.bucket_threshold)
            for b in self._backends
        ]


def _is_undecided(backend: Backend, call: Call) -> bool:
    return backend.needs_opening(call) and not backend.why_not(call)
