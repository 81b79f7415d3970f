"""One rank's end of a group: a bootstrap, and back ends in order of preference."""

import contextlib
import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from collectives_runtime.algorithms.profiles import Profile, load_profile
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.arguments import as_ints, as_shape
from collectives_runtime.backends.interface import Backend, Connect, sharing
from collectives_runtime.backends.world_info import WorldInfo
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.errors import ArgumentError, CollectiveError
from collectives_runtime.execution.order import Order
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.work import AllOf, Work
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.faults.health import Key
from collectives_runtime.faults.wording import name_group
from collectives_runtime.memory.foreign import Array
from collectives_runtime.ops.calls import ArrayInfo, Call, fingerprint_of
from collectives_runtime.ops.numerics import as_dtype
from collectives_runtime.ops.replica_groups import check_ids, format_groups, parse_groups
from collectives_runtime.ops.specs import Barrier
from collectives_runtime.ops.transfers import RollCall

from .planner import Planner

#: How long `abort` lets calls that are under way go on.
_ABORT_SECONDS = 1.0


class Communicator:
    def __init__(
        self,
        job: WorldInfo,
        bootstrap: Bootstrap,
        connect: Connect,
        parent: "Communicator | None" = None,
    ) -> None:
        """Local: its back ends get their resources in the first call that needs them."""
        self.job, self.memory, self.bootstrap = job, job.memory, bootstrap
        self.health = health = bootstrap.health
        self.members, self.position = health.members, health.position
        self.size = len(self.members)
        #: Gives every rank's value, as a step of a call on which the ranks have agreed.
        self.share = sharing(bootstrap)
        self.order, self.backends = Order(bootstrap), list[Backend]()
        #: Each drops graphs that hold the group's calls, when an array is freed or the group ends.
        self.before_teardown: list[Callable[[], None]] = []
        self._connect, self._parent = connect, parent
        self._children: list[Communicator] = []
        self._subgroups_made: Counter[int] = Counter()
        #: By address: the order number that all ranks share, and the array.
        self._allocations: dict[int, tuple[int, Array]] = {}
        if parent:
            parent._children.append(self)
        try:
            self.order, self.backends = connect(job, bootstrap)
            health.pending = self.order.lanes
            self._planner = planner = Planner(job, self.backends, self.order)
            if job.tuned and self.size > 1:
                planner.profile = load_profile(
                    self.profile_key, planner.check_choice, job.profiles, warns=self.position == 0
                )
        except BaseException as error:
            health.interrupted(error)
            self.abandon()
            raise

    @cached_property
    def topology(self) -> Topology:
        return self.job.topology_for(self.members)

    @property
    def usable(self) -> bool:
        return self.health.refusal is None

    @property
    def profile_key(self) -> str:
        """Names what a tuning profile depends on."""
        topology, gpu = self.topology, self.job.placements[self.members[0]].gpu
        key = f"{self.job.backend}, {self.size} ranks, {topology.host_count(self.members)} hosts"
        if gpu:
            key += f", {gpu.name}, {topology.multiprocessors} SMs"
            key += f", {topology.link}, {topology.ranks_per_gpu} per GPU"
        return key

    @property
    def profile(self) -> Profile | None:
        return self._planner.profile

    def plan(self, call: Call) -> Plan:
        """Choose, compile and load."""
        return self._planner.plan(call)

    def plan_ahead(self, call: Call) -> Plan:
        """Collective. Also open the back end now, so that no run of the plan loads or connects."""
        self.order.lanes.drain(None)
        with self._in_step():
            self._planner.open_for(call)
        return self.plan(call)

    def barrier(self) -> Plan:
        """Gives its plan. On the host, running that is all that it does."""
        self._block_on(self._barrier)
        return self._barrier

    def start_barrier(self) -> Work:
        work, comparison = self._barrier.start(None, None, user_frame()), self.health.comparison
        earlier = comparison and comparison.pending()
        return Work(AllOf([work, earlier]), None) if earlier else work

    def agree_on(self, name: str, detail: str = "") -> None:
        """A barrier that raises MismatchError unless all ranks give the same name and detail."""
        self._block_on(self.plan(Call(Barrier(name, detail), (), self.size)))

    def split(self, replica_groups: Any) -> "Communicator | None":
        groups = parse_groups(replica_groups)
        if not groups and not isinstance(replica_groups, str):
            raise ArgumentError("no replica groups were given; list them, as in [[0, 1], [2, 3]]")
        groups = groups or (tuple(range(self.size)),)  # XLA's {}
        check_ids(groups, self.size, "positions in the group")
        self.agree_on("split", format_groups(groups))
        own = next((positions for positions in groups if self.position in positions), None)
        return self.part(own) if own else None

    def part(self, positions: Sequence[int]) -> "Communicator":
        """This rank's, among groups that do not overlap, on which all ranks have just agreed."""
        return self._child(positions, (self.health.recorder.count, positions[0]))

    def subgroup(self, members: Any, timeout: float | None = None) -> "Communicator":
        positions = as_ints(members, "members")
        check_ids((positions,), self.size, "positions in the group")
        if self.position not in positions or len(set(positions)) < len(positions):
            raise ArgumentError(
                f"members {list(positions)} must hold this rank's position, {self.position}, and "
                "none twice; ranks that are not members do not call it"
            )
        others = tuple(position for position in positions if position != self.position)
        self._wait_for_collectives()
        self.health.check()
        call = Call(RollCall("subgroup", str(list(positions)), others), (), 0)
        digest = _short_digest(str(call))
        name = -1 - self._subgroups_made[digest], digest
        fingerprint, recorder = fingerprint_of(str(name)), self.health.recorder
        activity = recorder.activity(
            call.spec.name, str(call), links=call.links, fingerprint=fingerprint
        )
        recorder.record(activity, user_frame())
        peers = others if self.position == min(positions) else [min(positions)]
        with self._in_step():
            for _ in range(2):  # the first member hears from all, and then they from it
                self.bootstrap.roll_call(fingerprint, peers)
        self._subgroups_made[digest] += 1
        return self._child(positions, name, timeout)

    def side_group(self, positions: Sequence[int], purpose: str) -> "Communicator | None":
        """A subgroup for sends and recvs, which each member makes when it likes, without waiting.
        None where the ranks would have to meet for it."""
        self.health.check()
        if self.bootstrap.meets_for_subgroups:
            return None
        digest = _short_digest(f"{purpose} {list(positions)}")
        bootstrap = self.bootstrap.subgroup(positions, (-1, digest))
        return Communicator(self.job, bootstrap, self._connect, self)

    def empty(self, shape: Any, dtype: Any) -> Array:
        shape, dtype = as_shape(shape), as_dtype(dtype)
        try:
            nbytes = np.broadcast_to(np.empty((), dtype), shape).nbytes
        except ValueError as error:
            raise ArgumentError(
                f"no array can have shape {shape} ({error}); ask for less"
            ) from None
        self.agree_on("empty", str(ArrayInfo(shape, dtype)))
        # Never zero bytes, so that each array has an address of its own.
        with self._in_step():
            raw = self._allocate(max(nbytes, dtype.itemsize))
        self._allocations[self.memory.address(raw)] = self.health.recorder.count, raw
        return self.memory.view_as(raw, shape, dtype)

    def free(self, array: Any) -> None:
        self.health.check()
        address = self.memory.address(self.memory.locate(array, "the array").view)
        if address not in self._allocations:
            raise ArgumentError(
                "the array is not from this group's empty(), or is already freed; "
                "pass the array that empty() returned"
            )
        number, raw = self._allocations[address]
        self.agree_on("free", f"the array from call {number}")
        del self._allocations[address]
        with self._in_step():
            self._drop_graphs()  # a later array at this address would replay with stale mappings
            for backend in self.backends:
                backend.release(raw)

    def synchronize(self) -> None:
        """Wait for this rank's calls, and raise any failure, also of groups split from this one."""
        self.finish_pending()
        self._wait_for_device()
        self.health.check()
        self._raise_unseen_failures()

    def finish_pending(self) -> None:
        """Wait for the non-blocking calls that nobody has waited for, as far as the host must."""
        self.order.lanes.finish()
        for child in self._children:
            child.finish_pending()

    def close(self) -> None:
        """Finish this rank's own calls, and leave. Raises only if one of those has failed."""
        errors = []
        try:
            while self._children:
                try:
                    self._children[-1].close()
                except CollectiveError as error:  # this group may be sound, and need not leak
                    errors.append(error)
            self._finish_own_calls()
            if self.usable:
                self._drop_graphs()
                self.health.monitor = None
                with self._in_step():
                    for backend in self.backends:
                        backend.close()
                self._allocations.clear()
        finally:
            self.abandon()
        if errors:
            raise errors[0]

    def abort(self) -> None:
        """Close, but give up on the calls that do not end at once, and raise nothing for them."""
        timer = threading.Timer(_ABORT_SECONDS, self._cut_short)
        timer.start()
        try:
            with contextlib.suppress(CollectiveError):
                self.close()
        finally:
            timer.cancel()
            timer.join()

    def abandon(self) -> None:
        """Leave at once. The GPU goes on with its calls, and keeps all that peers might touch."""
        for child in self._children[::-1]:
            child.abandon()
        health, was_closed = self.health, self.health.is_closed
        if health.monitor:
            health.still_mapped = self
        health.close(unfinished=self.order.lanes.collectives.value)
        for backend in self.backends:
            backend.abandon()
        self._drop_graphs()
        if self._parent:
            self._parent._children.remove(self)
            self._parent = None
        if not was_closed:
            self.bootstrap.flush()

    def _finish_own_calls(self) -> None:
        health = self.health
        if health.observed or health.is_closed:
            if health.hides_garbage:
                health.check()
            return
        self.order.lanes.finish()
        self._wait_for_device()
        health.poll()
        monitor = health.monitor
        if health.failed_at is not None and (
            health.has_lost_a_call or (monitor and (not monitor.is_idle() or monitor.lost_results))
        ):
            health.check()

    def _cut_short(self) -> None:
        for child in self._children.copy():
            child._cut_short()
        health = self.health
        unfinished = max(self.order.lanes.collectives.value, health.monitor is not None)
        if self.usable:
            health.adopt(CollectiveError(f"{name_group(self.members)} was aborted"))
            health.observed = True
            health.leave(unfinished=unfinished)

    def _child(
        self, positions: Sequence[int], name: Key, timeout: float | None = None
    ) -> "Communicator":
        self._wait_for_collectives()
        with self._in_step():
            bootstrap = self.bootstrap.subgroup(positions, name)
        bootstrap.health.timeout = timeout or self.health.timeout
        return Communicator(self.job, bootstrap, self._connect, self)

    def _drop_graphs(self) -> None:
        for drop in self.before_teardown:
            drop()

    def _raise_unseen_failures(self) -> None:
        self.health.raise_unobserved()
        for child in self._children:
            child._raise_unseen_failures()

    @cached_property
    def _barrier(self) -> Plan:
        return self.plan(Call(Barrier(), (), self.size))

    def _block_on(self, plan: Plan) -> None:
        self._wait_for_collectives()  # which also covers graphs on streams that we have not seen
        plan.run(None, None, user_frame())
        self._wait_for_device()
        if self.health.comparison:
            self.health.comparison.finish()

    def _wait_for_collectives(self) -> None:
        self.order.lanes.drain(None)
        self._wait_for_device()

    def _wait_for_device(self) -> None:
        if (monitor := self.health.monitor) and self.usable:
            self.health.wait(monitor.is_idle, deadline=False)  # each call has its own deadline
            self.health.check()

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """Around the later steps of an agreed call. Only our own errors reach all ranks alike."""
        try:
            yield
        except CollectiveError:
            raise
        except BaseException as error:
            self.health.interrupted(error)
            raise

    def _allocate(self, nbytes: int) -> Array:
        """Collective, and fails on all ranks or none."""
        for backend in self.backends:
            if (raw := backend.allocate(nbytes)) is not None:
                return raw
        with contextlib.suppress(MemoryError, OverflowError), self.memory.streams.scope(()):
            raw = self.memory.allocate((nbytes,), np.dtype("uint8"))
        for rank, has_room in zip(self.members, self.share(raw is not None), strict=True):
            if not has_room:
                raise CollectiveError(
                    f"empty: rank {rank} could not allocate {nbytes} bytes; ask for less, or "
                    "release earlier arrays with free()"
                )
        return raw


def _short_digest(text: str) -> int:
    """For a group's name, which every message in that group carries."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
