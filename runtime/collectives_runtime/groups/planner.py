"""From a checked call to its plan: choose a back end, and fit the call to what that one takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.algorithms.choice import Transport, choose_algorithm
from collectives_runtime.algorithms.launch_dimensions import Traffic
from collectives_runtime.algorithms.profiles import Choice, Profile
from collectives_runtime.backends.interface import Backend
from collectives_runtime.backends.steps import MoveThenFold, RaggedInSteps, ReduceThenEpilogue
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.execution.address_computation import AddressComputationThunk, pairings_of
from collectives_runtime.execution.deferred_results import DeferredResults
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.lists import InParts, Packing, Part
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.schedulers import Exchanging, InLane, OnStream, Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.health import Health
from collectives_runtime.ops.buckets import buckets_of
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import FusedReduction, Ragged, Routing
from collectives_runtime.ops.specs import spec_of
from collectives_runtime.ops.transfers import link_of


class Planner:
    """One group's. It compiles and loads, and sends nothing unless a back end must be opened."""

    def __init__(
        self,
        job: WorldInfo,
        backends: Sequence[Backend],
        lanes: Lanes,
        health: Health,
        agree_on: Callable[[str, str], None],
    ) -> None:
        self._agree_on = agree_on
        self._job, self._memory, self._backends = job, job.memory, backends
        self._lanes, self._health, self._me = lanes, health, health.position
        self._topology = job.topology_for(health.members)
        self.profile: Profile | None = None
        #: Counts play no part in the choice, so each kind of uneven call needs only one.
        self._uneven: dict[tuple[object, str], tuple[Backend, LaunchDimensions]] = {}

    def plan(self, call: Call) -> Plan:
        self._health.check()
        scheduler, dimensions = (
            self._collective(call) if call.links is None else self._transfers(call)
        )
        if self._job.backend == "simulated":
            scheduler = DeferredResults(scheduler, call, self._lanes, self._health)
        return Plan(call, dimensions, scheduler, self._memory, self._health)

    def check_choice(self, choice: Choice) -> None:
        """Raise ArgumentError if a profile's choice could never run in this group."""
        transports = [Transport(backend.name, backend.algorithms) for backend in self._backends]
        traffic = Traffic(spec_of(choice.collective), 0, 1, len(self._health.members))
        choose_algorithm(traffic, choice.algorithm, transports, self._topology)

    def _collective(self, call: Call) -> tuple[Scheduler, LaunchDimensions]:
        items = (call,) if call.items is None else call.items
        routings = [item.spec.routing(item, self._me) for item in items]
        if call.items is None:
            thunk, dimensions = self._thunk(call, *routings)
        else:
            thunk, dimensions = self._in_parts(call, routings)
        by_item = map(pairings_of, items, routings, repeat(self._me))
        pairings = list(chain.from_iterable(by_item))
        clears = all(routing.clears for routing in routings)
        staging = AddressComputationThunk(thunk, self._memory, pairings, overwrites_out=clears)
        if thunk.blocks_host or not self._memory.is_device:
            return InLane(staging, self._lanes, self._health), dimensions
        after = self._lanes if self._job.check else None
        return OnStream(staging, self._memory, self._health, after), dimensions

    def _transfers(self, call: Call) -> tuple[Scheduler, LaunchDimensions]:
        backend, dimensions = self._choose(call, call.spec.routing(call, self._me))
        if call.items is None:
            return backend.prepare_transfers([call], self._lanes), dimensions
        with_peers = [item for item in call.items if link_of(item).peer != self._me]
        inner = backend.prepare_transfers(with_peers, self._lanes) if with_peers else None
        return Exchanging(inner, call.items, self._me, self._memory), dimensions

    def _in_parts(self, call: Call, routings: Sequence[Routing]) -> tuple[Thunk, LaunchDimensions]:
        """The dimensions are those of the first part."""
        small, parts = [], []
        for index, (item, routing) in enumerate(zip(call.items or (), routings, strict=True)):
            if item.operand.nbytes < self._choose(item, routing)[0].bucket_threshold:
                small.append(index)
            else:
                thunk, dimensions = self._thunk(replace(item, step_of=call.fingerprint), routing)
                parts.append((Part((index,), thunk), dimensions))
        for bucket in buckets_of(call, small):
            routing = call.spec.routing(bucket.call, self._me)
            backend, dimensions = self._choose(bucket.call, routing)
            thunk = backend.prepare_bucket(bucket, routing, dimensions) or Packing(
                self._fitted(backend, dimensions, bucket.call, routing), bucket, self._memory
            )
            parts.append((Part(bucket.indices, thunk), dimensions))
        return InParts([part for part, _ in parts]), parts[0][1]

    def _thunk(self, call: Call, routing: Routing) -> tuple[Thunk, LaunchDimensions]:
        backend, dimensions = self._choose(call, routing)
        return self._fitted(backend, dimensions, call, routing), dimensions

    def _fitted(
        self, backend: Backend, dimensions: LaunchDimensions, call: Call, routing: Routing
    ) -> Thunk:
        if isinstance(routing, FusedReduction):
            plain = partial(self._fitted, backend, dimensions)
            fused = backend.prepare_fused(call, routing, dimensions)
            return fused or ReduceThenEpilogue(call, routing, plain, self._memory)
        prepare = partial(backend.prepare, dimensions=dimensions)
        if backend.takes(routing):
            return prepare(call, routing)
        if isinstance(routing, Ragged):
            return RaggedInSteps(call, routing, prepare, self._memory, self._health)
        return MoveThenFold(call, routing, prepare, self._memory, self._me)

    def _choose(self, call: Call, routing: Routing) -> tuple[Backend, LaunchDimensions]:
        key = call.spec, str(call.algorithm)
        if key in self._uneven:
            return self._uneven[key]
        transports = [Transport(b.name, b.algorithms, b.why_not(call)) for b in self._backends]
        name, dimensions = choose_algorithm(
            Traffic.of(call, routing), call.algorithm, transports, self._topology, self.profile
        )
        backend = next(backend for backend in self._backends if backend.name == name)
        if not backend.is_open:
            self._memory.refuse_capture()
            self._agree_on("connect", name)
            backend.open()
            return self._choose(call, routing)
        if call.spec.is_uneven:
            self._uneven[key] = backend, dimensions
        return backend, dimensions
