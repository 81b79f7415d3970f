"""A group of ranks, and the calls that it makes."""

from collections.abc import Callable, Sequence
from sys import _getframe
from types import EllipsisType, FrameType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, Self

from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.arguments import (
    NO_DEADLINE,
    as_flag,
    as_int,
    as_ints,
    as_messages,
    as_timeout,
)
from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.plan import NO_PLAN, Attempts
from collectives_runtime.execution.work import Work
from collectives_runtime.faults.flight_recorder import CallRecord, Counter
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.groups.objects import PLAIN_NUMBERS, Objects, takes_number
from collectives_runtime.groups.plan_cache import MISSES, CallKey, PlanCache
from collectives_runtime.groups.token_buffers import TokenBuffers
from collectives_runtime.ops.experts import check_experts
from collectives_runtime.ops.specs import as_pairs
from collectives_runtime.ops.uneven import as_counts

from .experts import MoeAllToAll
from .group_numbers import new_number

if TYPE_CHECKING:
    from collectives.programs import Executable, Program

Counts = Sequence[int] | None

#: Asking these for a shape would raise, which takes longer than a small call.
_SHAPELESS = PLAIN_NUMBERS | {list}


class Group:
    """Ranks that make the same calls in the same order. From `cc.init`, `split` or `subgroup`.

    `x` and `out` are arrays, PyTorch tensors or windows. `root`, `peer` and `pairs` are positions
    in the group. A call returns `out` if it is given, and otherwise a new array. With
    `async_op=True` it returns a `cc.Work` at once, whose `wait` gives that result.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        #: Gives the frame that a call is recorded with, from its depth.
        self._caller: Callable[[int], FrameType] = _getframe
        self._cache, self._objects = PlanCache(communicator), Objects(communicator)
        self._plans, self._checking = self._cache.plans, self._cache.checking
        self._last_all_reduce: tuple[str, str, Attempts] = "", "", NO_PLAN
        self._last_rms_norm: tuple[object, str, Attempts] = "", "", NO_PLAN
        self._last_send: tuple[object, str, Attempts] = "", "", NO_PLAN
        self._last_recv: tuple[object, str, Attempts] = "", "", NO_PLAN
        self._barrier = NO_PLAN
        self._number = new_number(self)

    @property
    def rank(self) -> int:
        """This rank's position in the group."""
        return self._communicator.position

    @property
    def size(self) -> int:
        return self._communicator.size

    @property
    def members(self) -> tuple[int, ...]:
        """World ranks, by position."""
        return self._communicator.members

    @property
    def backend(self) -> str:
        return self._communicator.job.backend

    @property
    def xp(self) -> ModuleType:
        """numpy or cupy: the module whose arrays this back end takes."""
        return self._communicator.memory.xp

    @property
    def topology(self) -> Topology:
        return self._communicator.topology

    @property
    def hosts(self) -> tuple[str, ...]:
        """Host names, by position."""
        return tuple(self._communicator.job.placements[rank].host for rank in self.members)

    @property
    def device_name(self) -> str | None:
        """The model of this rank's GPU."""
        gpu = self._communicator.job.placements[self.members[self.rank]].gpu
        return gpu.name if gpu else None

    @property
    def timeout(self) -> float | None:
        """The deadline of every wait in seconds, or None. A group made from this one starts with
        it. A new one also holds in compiled programs and graphs, and may in pending calls."""
        seconds = self._communicator.health.timeout
        return None if seconds == NO_DEADLINE else seconds

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._communicator.order.set_timeout(as_timeout(seconds))

    def __repr__(self) -> str:
        return f"<Group {list(self.members)} on {self.backend}, position {self.rank}>"

    def all_reduce(
        self,
        x: Any,
        *,
        op: str = "sum",
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Combine all ranks' `x` element by element. Every rank gets the same bits.

        `x` may be a list of arrays, or a Python number.

        >>> on_ranks(3, lambda g: g.all_reduce(np.array([g.rank, 10])))
        [[3, 30], [3, 30], [3, 30]]
        """
        # This is the call for which a tenth of a microsecond counts, and it is often repeated.
        last_op, last_algorithm, last = self._last_all_reduce
        if op is last_op and algorithm is last_algorithm:
            result = (last.attempt_start if async_op else last.attempt)(x, out, self._caller(1))
            if result is not NotImplemented:
                return result
        call_key = "all_reduce", algorithm, op
        if type(x) in PLAIN_NUMBERS:
            return self._objects.on_number(call_key, x, out, async_op, self._caller(1))
        if type(x) is not list:
            try:
                plan = self._plans[x.shape, x.dtype, "all_reduce", algorithm, op]
            except MISSES:
                pass
            else:
                self._last_all_reduce = op, algorithm, plan
                return (plan.start if async_op else plan.run)(x, out, self._caller(1))
        return self._run(call_key, x, out, async_op)

    def all_reduce_rms_norm(
        self,
        x: Any,
        residual: Any,
        weight: Any,
        *,
        eps: float = 1e-6,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """`(normed, summed)`, where `summed` is `all_reduce(x) + residual`, and `normed` is its
        RMSNorm along the last axis, times `weight`. On the GPUs of one host it is one kernel.

        `out` is a pair, and may be `(x, residual)`.

        >>> x, residual, weight = np.array([1.0, 1.0]), np.array([1.0, -5.0]), np.array([1.0, 2.0])
        >>> on_ranks(2, lambda g: g.all_reduce_rms_norm(x, residual, weight, eps=7)[0])
        [[0.75, -1.5], [0.75, -1.5]]
        """
        inputs = x, residual, weight
        last_eps, last_algorithm, last = self._last_rms_norm
        if type(eps) is float and eps == last_eps and algorithm is last_algorithm:
            attempt = last.attempt_start if async_op else last.attempt
            result = attempt(inputs, out, self._caller(1))
            if result is not NotImplemented:
                return result
        plan = self._cache.for_rms_norm(inputs, eps, algorithm)
        self._last_rms_norm = float(eps), algorithm, plan
        return (plan.start if async_op else plan.run)(inputs, out, self._caller(1))

    def reduce(
        self,
        x: Any,
        *,
        op: str = "sum",
        root: int = 0,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Like `all_reduce`, for `root` alone. The others get None, and their `out` is not used.

        >>> on_ranks(3, lambda g: g.reduce(np.array([g.rank]), op="max", root=1))
        [None, [2], None]
        """
        return self._run(("reduce", algorithm, op, as_int(root, "root")), x, out, async_op)

    def scan(
        self,
        x: Any,
        *,
        op: str = "sum",
        exclusive: bool = False,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Combine the `x` of all positions up to this one. If `exclusive`, this one is left out,
        and position 0 gets the operator's identity.

        >>> on_ranks(3, lambda g: g.scan(np.array([g.rank + 1]), exclusive=True))
        [[0], [1], [3]]
        """
        return self._run(("scan", algorithm, op, as_flag(exclusive, "exclusive")), x, out, async_op)

    def reduce_scatter(
        self,
        x: Any,
        *,
        op: str = "sum",
        axis: int = 0,
        counts: Counts = None,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Reduce, cut the result along `axis`, and give piece j to position j.

        `x` may be a list of arrays. `counts` gives the lengths of pieces that are not equal.

        >>> on_ranks(2, lambda g: g.reduce_scatter(np.array([1, 2, 3, 4])))
        [[2, 4], [6, 8]]
        """
        call_key = "reduce_scatter", algorithm, op, as_int(axis, "axis")
        return self._run(call_key, x, out, async_op, counts)

    def all_gather(
        self,
        x: Any,
        *,
        axis: int = 0,
        counts: Counts = None,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Concatenate all ranks' `x` along `axis`, in group order.

        `x` may be a list of arrays. `counts` gives every rank's length, if they differ.

        >>> on_ranks(2, lambda g: g.all_gather(np.full(g.rank + 1, g.rank), counts=[1, 2]))
        [[0, 1, 1], [0, 1, 1]]
        """
        return self._run(("all_gather", algorithm, as_int(axis, "axis")), x, out, async_op, counts)

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        axis: int = 0,
        counts: Counts = None,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Like `all_gather`, for `root` alone. The others get None, and their `out` is not used.

        >>> on_ranks(3, lambda g: g.gather(np.array([g.rank]), root=1))
        [None, [0, 1, 2], None]
        """
        call_key = "gather", algorithm, as_int(root, "root"), as_int(axis, "axis")
        return self._run(call_key, x, out, async_op, counts)

    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        axis: int = 0,
        counts: Counts = None,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Cut `root`'s `x` along `axis`, and give piece j to position j. The others pass None and
        `out`, or an `x` of the same shape and type.

        >>> on_ranks(2, lambda g: g.scatter(None if g.rank else np.arange(4), out=np.empty(2, int)))
        [[0, 1], [2, 3]]
        """
        call_key = "scatter", algorithm, as_int(root, "root"), as_int(axis, "axis")
        if x is not None or counts is not None:
            return self._run(call_key, x, out, async_op, counts)
        plan = self._cache.for_scattered(call_key, out)
        return (plan.start if async_op else plan.run)(x, out, self._caller(1))

    def all_gather_slice(
        self,
        x: Any,
        offsets: Sequence[int],
        size: int,
        *,
        axis: int = 0,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """`size` entries of what `all_gather` would give, from this position's clamped offset.

        Only those entries travel. Every rank passes the whole table of `offsets`.

        >>> on_ranks(2, lambda g: g.all_gather_slice(np.arange(3) + 10 * g.rank, [1, 99], 3))
        [[1, 2, 10], [10, 11, 12]]
        """
        options = as_ints(offsets, "offsets"), as_int(size, "size"), as_int(axis, "axis")
        return self._run(("all_gather_slice", algorithm, *options), x, out, async_op)

    def all_to_all(
        self,
        x: Any,
        *,
        split_axis: int = 0,
        concat_axis: int = 0,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Send piece j of `x` to position j, which concatenates what it gets in group order.

        Uneven pieces are cut along axis 0, by this rank's own `send_counts`. Without `recv_counts`
        the ranks first tell each other their counts, for which the host waits.

        >>> on_ranks(2, lambda g: g.all_to_all(np.array([0, 1]) + 10 * g.rank))
        [[0, 10], [1, 11]]
        """
        axes = as_int(split_axis, "split_axis"), as_int(concat_axis, "concat_axis")
        if send_counts is None and recv_counts is None:
            return self._run(("all_to_all", algorithm, *axes), x, out, async_op)
        caller, latest = self._caller(1), self._cache.latest_uneven(("all_to_all", algorithm), x)
        if send_counts is None or axes != (0, 0):
            with self._checking("all_to_all"):
                raise ArgumentError("uneven pieces need send_counts, and lie along axis 0")
        if recv_counts is None:
            with self._checking("all_to_all"):
                if latest.takes_counts(x, out, send_counts) is not True:
                    send_counts = as_counts(send_counts, "send_counts", self.size)
                    self._objects.check_all_to_all(x, send_counts, out, algorithm)
                recv_counts = self._objects.recv_counts(x, send_counts, out, caller)
        result = latest.attempt_counts(x, out, caller, async_op, send_counts, recv_counts)
        if result is not NotImplemented:
            return result
        plan = self._cache.for_uneven_all_to_all(x, send_counts, recv_counts, algorithm)
        return (plan.start if async_op else plan.run)(x, out, caller)

    def ragged_all_to_all(
        self,
        x: Any,
        out: Any,
        input_offsets: Any,
        send_sizes: Any,
        output_offsets: Any,
        recv_sizes: Any,
        *,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Send slices of the rows of `x` into the peers' `out`, like `jax.lax.ragged_all_to_all`.

        The four index arrays have equally many entries for each position, and may be on the GPU.
        An output offset is a row of the receiver's `out`. Rows that nothing reaches are kept.

        >>> def swap(g):
        ...     x, out, peer = np.array([g.rank + 1]), np.zeros(3, int), np.arange(2) != g.rank
        ...     return g.ragged_all_to_all(x, out, [0, 0], 1 * peer, [2, 1], 1 * peer)
        >>> on_ranks(2, swap)
        [[0, 0, 2], [0, 1, 0]]
        """
        indices = input_offsets, send_sizes, output_offsets, recv_sizes
        plan, inputs = self._cache.for_ragged(x, out, indices, algorithm)
        return (plan.start if async_op else plan.run)(inputs, out, self._caller(1))

    def moe_all_to_all(
        self,
        *,
        num_experts: int,
        top_k: int,
        max_tokens: int,
        hidden: int,
        dtype: Any,
        layout: str = "rank",
        align: int = 1,
        algorithm: str = "auto",
    ) -> MoeAllToAll:
        """Buffers, with calls that take up to `max_tokens` tokens of each rank to their experts and
        back. Collective. Each position has an equal run of the experts.

        In the `layout` "rank" a token gets one row on each rank that it goes to. In the layout
        "expert" it gets one for each expert, whose rows start at a multiple of `align`."""
        with self._checking("moe_all_to_all"):
            experts = check_experts(
                num_experts=num_experts,
                top_k=top_k,
                max_tokens=max_tokens,
                hidden=hidden,
                dtype=dtype,
                layout=layout,
                align=align,
                algorithm=algorithm,
                group_size=self.size,
                number=collectives_issued(self) + 1,
            )
            buffers = TokenBuffers(self._communicator, experts)
        return MoeAllToAll(self, buffers, PlanCache(self._communicator))

    def broadcast(
        self,
        x: Any,
        *,
        root: int = 0,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """`root`'s `x`. The others pass an array of the same shape and type.

        `x` may be a list of arrays, or a Python number.

        >>> on_ranks(3, lambda g: g.broadcast(np.array([g.rank]), root=2))
        [[2], [2], [2]]
        """
        return self._run(("broadcast", algorithm, as_int(root, "root")), x, out, async_op)

    def permute(
        self,
        x: Any,
        pairs: Sequence[Sequence[int]],
        *,
        out: Any = None,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Send `x` along each (source, target) pair. A rank that is no target gets zeros.

        >>> on_ranks(3, lambda g: g.permute(np.array([g.rank + 1]), [(0, 1), (1, 2)]))
        [[0], [1], [2]]
        """
        return self._run(("permute", algorithm, as_pairs(pairs)), x, out, async_op)

    def send(self, x: Any, peer: int, *, algorithm: str = "auto", async_op: bool = False) -> Any:
        """Send to `peer`'s `recv`, for which this may wait. Those to one peer match in order."""
        last_peer, last_algorithm, last = self._last_send
        if peer is last_peer and algorithm is last_algorithm:
            result = (last.attempt_start if async_op else last.attempt)(x, None, self._caller(1))
            if result is not NotImplemented:
                return result
        plan = self._cache.for_message(x, "send", algorithm, as_int(peer, "peer"), 0)
        self._last_send = peer if type(peer) is int else "", algorithm, plan
        return (plan.start if async_op else plan.run)(x, None, self._caller(1))

    def recv(self, out: Any, peer: int, *, algorithm: str = "auto", async_op: bool = False) -> Any:
        """Fill `out` from `peer`'s `send` of the same shape and type, and return it."""
        last_peer, last_algorithm, last = self._last_recv
        if peer is last_peer and algorithm is last_algorithm:
            result = (last.attempt_start if async_op else last.attempt)(out, out, self._caller(1))
            if result is not NotImplemented:
                return result
        plan = self._cache.for_message(out, "recv", algorithm, as_int(peer, "peer"), 0)
        self._last_recv = peer if type(peer) is int else "", algorithm, plan
        return (plan.start if async_op else plan.run)(out, out, self._caller(1))

    def exchange(
        self,
        sends: Sequence[tuple[Any, int]] = (),
        recvs: Sequence[tuple[Any, int]] = (),
        *,
        algorithm: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Send each `(x, peer)` and fill each `(out, peer)`, all together. Returns the outs.

        Only the peers take part, and one may be this rank.

        >>> def shift(g):
        ...     left, right = (g.rank - 1) % 3, (g.rank + 1) % 3
        ...     return g.exchange([(np.array([g.rank]), right)], [(np.empty(1, int), left)])[0]
        >>> on_ranks(3, shift)
        [[2], [0], [1]]
        """
        return self._exchange(sends, recvs, algorithm, async_op, False, self._caller(1))

    def all_gather_object(self, obj: Any) -> list[Any]:
        """Every rank's `obj`, by position. They are pickled, so ranks must trust each other.

        >>> import collectives as cc
        >>> cc.simulate(lambda g: g.all_gather_object("ab"[g.rank]), 2)
        [['a', 'b'], ['a', 'b']]
        """
        with self._checking("all_gather_object"):
            return self._objects.all_gather(obj)

    def broadcast_object(self, obj: Any = None, *, root: int = 0) -> Any:
        """A copy of `root`'s `obj`. It is pickled, so ranks must trust each other."""
        with self._checking("broadcast_object"):
            return self._objects.broadcast(obj, root)

    def barrier(self, *, async_op: bool = False) -> Work | None:
        """Block until all ranks are here, with their earlier collectives finished."""
        if async_op:
            return self._communicator.start_barrier()
        if self._barrier.attempt(None, None, self._caller(1)) is NotImplemented:
            self._barrier = self._communicator.barrier()
        return None

    def synchronize(self) -> None:
        """Block until this rank's calls have finished, and raise if any has failed."""
        self._communicator.synchronize()

    def split(
        self,
        replica_groups: Sequence[Sequence[int]] | str | EllipsisType = ...,
        *,
        color: int | EllipsisType | None = ...,
        key: int = 0,
    ) -> "Group | None":
        """This rank's group among lists of positions, or None if it is in none. Collective.

        Or, as in MPI, the ranks that give the same `color`, in the order of their `key` and then
        of their position. The color None gives None.

        >>> on_ranks(3, lambda g: getattr(g.split([[2, 0]]), "rank", None))
        [1, None, 0]
        """
        with self._checking("split"):
            if (replica_groups is ...) == (color is ...) or (color is ... and key):
                raise ArgumentError("give either lists of positions, or color= and perhaps key=")
            if color is ...:
                communicator = self._communicator.split(replica_groups)
            else:
                positions = self._objects.of_color(color, key)
                communicator = self._communicator.part(positions) if positions else None
        return Group(communicator) if communicator else None

    def subgroup(self, members: Sequence[int]) -> "Group":
        """The group of these positions, in this order. Only they call it.

        >>> on_ranks(3, lambda g: g.rank and g.subgroup([2, 1]).rank)
        [0, 1, 0]
        """
        with self._checking("subgroup"):
            return Group(self._communicator.subgroup(members))

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """A new array that peers map, so that calls on it can skip staging. Collective."""
        with self._checking("empty"):
            return self._communicator.empty(shape, dtype)

    def free(self, array: Any) -> None:
        """Unmap an array from `empty`. Collective. Its memory goes with its last reference."""
        with self._checking("free"):
            self._communicator.free(array)

    def compile(self, program: "Program", *, optimize: bool = True) -> "Executable":
        """Prepare `program` to run on this group's ranks. Collective."""
        from collectives.programs import compile_program

        return compile_program(self._communicator, program, optimize=optimize)

    def recent_calls(self, limit: int = 16) -> list[CallRecord]:
        """This rank's latest calls in this group, oldest first, with the algorithms that ran."""
        recorder = self._communicator.health.recorder
        return recorder.recent_with_times(as_int(limit, "limit", minimum=0))

    def counters(self) -> dict[tuple[str, str], Counter]:
        """By (collective, algorithm): the `.calls` issued and their input `.bytes`; and how many
        have `.finished` in how many `.seconds`, which also count the replays of graphs."""
        return self._communicator.health.recorder.totals()

    def close(self) -> None:
        """Finish this rank's calls, and leave this group and those split from it.

        It waits for no other rank, and a second close does nothing."""
        self._cache.clear()
        self._objects.clear()
        self._last_all_reduce = self._last_rms_norm = "", "", NO_PLAN
        self._last_send = self._last_recv = self._last_rms_norm
        self._barrier = NO_PLAN
        self._communicator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:  # waiting for calls that may never end would hide the error
            self._communicator.abandon()

    def _run(
        self, call_key: CallKey, x: Any, out: Any, async_op: bool, counts: Counts = None
    ) -> Any:
        caller = self._caller(2)
        if counts is not None:
            return self._run_uneven(call_key, x, out, async_op, counts, caller)
        try:
            plan = None if type(x) in _SHAPELESS else self._plans[(x.shape, x.dtype, *call_key)]
        except MISSES:
            plan = None
        if not plan:
            if type(x) is list:  # reading its shapes here would outlast the call
                last = self._cache.latest_list(call_key, len(x))
                result = (last.attempt_start if async_op else last.attempt)(x, out, caller)
                if result is not NotImplemented:
                    return result
            elif takes_number(call_key, x):
                return self._objects.on_number(call_key, x, out, async_op, caller)
            plan = self._cache.find(call_key, x)
        return (plan.start if async_op else plan.run)(x, out, caller)

    def _run_uneven(
        self, call_key: CallKey, x: Any, out: Any, async_op: bool, counts: Any, caller: FrameType
    ) -> Any:
        latest = self._cache.latest_uneven(call_key, out if x is None else x)
        result = latest.attempt_counts(x, out, caller, async_op, counts, None)
        if result is not NotImplemented:
            return result
        plan = self._cache.for_counts(call_key, x, out, counts)
        return (plan.start if async_op else plan.run)(x, out, caller)

    def _exchange(
        self,
        sends: Any,
        recvs: Any,
        algorithm: str,
        async_op: bool,
        has_tags: bool,
        caller: FrameType,
    ) -> Any:
        try:
            latest = self._cache.exchanges[len(sends), len(recvs), algorithm]
        except MISSES:
            latest = []
        for plan in latest:
            result = plan.attempt_messages(sends, recvs, caller, async_op, has_tags)
            if result is not NotImplemented:
                return result
        tags = []
        if has_tags:
            tags = [as_int(tag, "a tag") for *_, tag in (*sends, *recvs)]
            sends, recvs = ([message[:2] for message in side] for side in (sends, recvs))
        (xs, targets), (outs, sources) = as_messages(sends, "sends"), as_messages(recvs, "recvs")
        plan = self._cache.for_exchange(xs, outs, targets + sources, algorithm, tags)
        return (plan.start if async_op else plan.run)(xs, outs, caller)


def is_usable(group: Group) -> bool:
    """Whether `group` has neither failed nor been closed."""
    return group._communicator.usable


def abandon(group: Group) -> None:
    """Leave `group` at once, whatever calls are pending."""
    group._communicator.abandon()


def abort(group: Group) -> None:
    """Close `group`, but give up on the calls that do not end within a second."""
    group._communicator.abort()


def gpu_of(group: Group) -> int:
    """The number of this rank's GPU, in a group on the cuda back end."""
    hooks = group._communicator.memory.streams.device_hooks
    assert hooks
    return hooks.index_


def collectives_issued(group: Group) -> int:
    return group._communicator.health.recorder.count


def subgroup_with_timeout(group: Group, members: Sequence[int], timeout: float) -> Group:
    return Group(group._communicator.subgroup(members, as_timeout(timeout)))


def side_group(group: Group, members: Sequence[int], purpose: str) -> Group | None:
    communicator = group._communicator.side_group(members, purpose)
    return Group(communicator) if communicator else None
