"""From a call's arguments to its plan, quickly if it has been made before."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from collectives_runtime.arguments import as_ints
from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.plan import NO_PLAN, Attempts, Plan
from collectives_runtime.execution.slow_path import is_sequence, refused
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.foreign import borrow, inspect
from collectives_runtime.memory.windows import info_of
from collectives_runtime.ops.calls import ArrayInfo, Call, OpSpec, check_axis
from collectives_runtime.ops.experts import (
    ExpertCombine,
    ExpertDispatch,
    ExpertOptions,
    check_combine,
    check_dispatch,
)
from collectives_runtime.ops.fused import RMS_NORM, check_rms_norm
from collectives_runtime.ops.routes import SliceTable
from collectives_runtime.ops.specs import COLLECTIVES, check_call, check_list
from collectives_runtime.ops.transfers import EXCHANGE, RECV, SEND, check_exchange
from collectives_runtime.ops.uneven import (
    COUNTED,
    RAGGED_ALL_TO_ALL,
    UNEVEN_ALL_TO_ALL,
    as_counts,
    check_ragged,
    whole_of,
)

from .communicator import Communicator

#: A call's name, the algorithm, and the options in its spec's order.
CallKey = tuple[Any, ...]

#: Shapes may change on every call, so the cache has a bound.
_MAX_PLANS = 1024
#: Trying that many costs less than looking one up by all its shapes.
_MAX_EXCHANGES = 8
#: What looking up a plan raises, also for an argument that has no shape or cannot be hashed.
MISSES = (KeyError, AttributeError, TypeError, RuntimeError)


class PlanCache:
    """One group's. A bad argument raises ArgumentError, which names the call and the rank."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._size = communicator, communicator.size
        #: Those on one array are under `(x.shape, x.dtype, *call_key)`. The latest on a list is
        #: also under `(len(x), call_key)`, and the latest uneven one, which may take any
        #: counts, under `(x.shape[1:], x.dtype, call_key)`.
        self.plans: dict[Hashable, Plan] = {}
        #: The latest few under `(len(sends), len(recvs), algorithm)`, the very latest first.
        self.exchanges: dict[Hashable, list[Plan]] = {}
        #: Uneven calls keep only the latest plan of each kind.
        self._latest: dict[OpSpec, tuple[object, Plan]] = {}
        #: The first of each exchange of tokens, whose back end is open. Its thunk serves them all.
        self._for_any_tokens: dict[OpSpec, Plan] = {}

    def clear(self) -> None:
        self.plans.clear()
        self.exchanges.clear()
        self._latest.clear()
        self._for_any_tokens.clear()

    def checking(self, name: str) -> "_Checking":
        return _Checking(name, self._communicator.health)

    def find(self, call_key: CallKey, x: Any) -> Plan:
        """For an array or a list that has no plan under its shape and type. A recv's is `out`."""
        name, algorithm, *values = call_key
        spec = COLLECTIVES.get(name) or {SEND.name: SEND, RECV.name: RECV}[name]
        if spec.takes_lists and is_sequence(x):
            return self._for_list(spec, call_key, x)
        with self.checking(name):
            info = info_of(x, "out" if spec.needs_out else "x")
            options = dict(zip(spec.options, values, strict=True))
            plan = self._communicator.plan(
                check_call(spec, *info, self._size, algorithm, **options)
            )
        with contextlib.suppress(AttributeError):  # DLPack promises neither attribute
            self._keep((x.shape, x.dtype, *call_key), plan)
        return plan

    def for_message(self, x: Any, name: str, algorithm: Any, peer: int, tag: int) -> Plan:
        """Of a "send", or of a "recv" into `x`."""
        try:
            return self.plans[x.shape, x.dtype, name, algorithm, peer, tag]
        except MISSES:
            pass
        return self.find((name, algorithm, peer, tag), x)

    def latest_list(self, call_key: CallKey, length: int) -> Attempts:
        try:
            return self.plans[length, call_key]
        except MISSES:
            return NO_PLAN

    def for_scattered(self, call_key: CallKey, out: Any) -> Plan:
        """Of a scatter, on a rank that has only its piece."""
        name, algorithm, root, axis = call_key

        def check() -> Call:
            shape, dtype = info_of(self._piece(out, root), "out")
            at = check_axis(axis, "axis", shape)
            whole = (*shape[:at], shape[at] * self._size, *shape[at + 1 :])
            return check_call(name, whole, dtype, self._size, algorithm, root=root, axis=axis)

        return self._cached(name, lambda: ("out", *_keys([out]), *call_key), check)

    def for_counts(self, call_key: CallKey, x: Any, out: Any, counts: Any) -> Plan:
        name, algorithm, *values = call_key
        spec, position = COUNTED[name], self._communicator.position

        def check() -> Call:
            options = dict(zip(spec.options, (*values, counts), strict=True))
            if x is None and "root" in options and not spec.gathers:
                piece = info_of(self._piece(out, options["root"]), "out")
                whole = whole_of(piece, position, options["axis"], counts)
            elif spec.gathers:
                whole = whole_of(info_of(x, "x"), position, options["axis"], counts)
            else:
                whole = info_of(x, "x")
            return check_call(spec, *whole, self._size, algorithm, **options)

        with self.checking(name):
            counts = as_counts(counts, "counts", self._size)
            array = out if x is None else x
            plan = self._reused(spec, [array], (call_key, x is None, counts), check)
        self._keep_uneven(call_key, array, plan)
        return plan

    def latest_uneven(self, call_key: CallKey, x: Any) -> Attempts:
        """Of a rank that has no `x`, that is its `out`."""
        try:
            return self.plans[x.shape[1:], x.dtype, call_key]
        except MISSES:
            return NO_PLAN

    def for_uneven_all_to_all(self, x: Any, sent: Any, due: Any, algorithm: Any) -> Plan:
        spec = UNEVEN_ALL_TO_ALL

        def check() -> Call:
            return check_call(spec, *info_of(x, "x"), self._size, algorithm, **options)

        with self.checking(spec.name):
            options = {
                name: as_counts(counts, name, self._size)
                for name, counts in (("send_counts", sent), ("recv_counts", due))
            }
            plan = self._reused(spec, [x], (algorithm, options), check)
        self._keep_uneven((spec.name, algorithm), x, plan)
        return plan

    def for_ragged(
        self, x: Any, out: Any, indices: Sequence[Any], algorithm: Any
    ) -> tuple[Plan, Any]:
        """Also returns the plan's `x`."""

        def check() -> Call:
            table = list(map(info_of, on_gpu, names)) or SliceTable(*on_host)
            return check_ragged(info_of(x, "x"), info_of(out, "out"), table, self._size, algorithm)

        with self.checking(RAGGED_ALL_TO_ALL.name):
            names, memory = SliceTable._fields, self._communicator.memory
            on_host: list[Any] = list(map(_host_values, indices, names))
            on_gpu = list(indices) if None in on_host else []
            for at, values in enumerate(on_host if on_gpu else ()):
                if values is not None:
                    with memory.streams.scope((x, out, *indices)):
                        on_gpu[at] = memory.from_host(np.array(values))
            plan = self._reused(RAGGED_ALL_TO_ALL, [x, out, *on_gpu], (algorithm, on_host), check)
        return plan, [x, *on_gpu] if on_gpu else x

    def for_exchange(
        self,
        sends: Sequence[Any],
        recvs: Sequence[Any],
        peers: Sequence[int],
        algorithm: Any,
        tags: Sequence[int] = (),
    ) -> Plan:
        """`peers` and `tags` are those of the sends, and then those of the recvs."""

        def check() -> Call:
            infos = [*_infos(sends, "sends"), *_infos(recvs, "recvs")]
            messages = list(zip(infos, peers, strict=True))
            return check_exchange(
                messages[: len(sends)], messages[len(sends) :], self._size, algorithm, tags
            )

        plan = self._cached(
            EXCHANGE.name, lambda: (_keys(sends), _keys(recvs), algorithm, *peers, *tags), check
        )
        if len(self.exchanges) > _MAX_PLANS // _MAX_EXCHANGES:
            self.exchanges.clear()
        key = len(sends), len(recvs), algorithm
        if plan not in (latest := self.exchanges.get(key, [])):
            self.exchanges[key] = [plan, *latest][:_MAX_EXCHANGES]
        return plan

    def for_rms_norm(self, inputs: Sequence[Any], eps: Any, algorithm: Any) -> Plan:
        def check() -> Call:
            x, residual, weight = map(info_of, inputs, ("x", "residual", "weight"))
            return check_rms_norm(x, residual, weight, eps, self._size, algorithm)

        return self._cached(RMS_NORM, lambda: (_keys(inputs), repr(eps), algorithm), check)

    def for_dispatch(
        self, experts: ExpertOptions, inputs: Sequence[Any], is_backward: bool
    ) -> Plan:
        def check() -> Call:
            infos = list(map(info_of, inputs, ExpertDispatch.INPUTS))
            return check_dispatch(experts, infos, is_backward)

        return self._cached(
            ExpertDispatch.name, lambda: (experts, is_backward, _keys(inputs)), check
        )

    def for_combine(self, experts: ExpertOptions, tokens: int, results: Sequence[Any]) -> Plan:
        """`results` is empty if they are in the outbox."""

        def check() -> Call:
            info = info_of(results[0], "results") if results else None
            return check_combine(experts, tokens, info)

        return self._cached(ExpertCombine.name, lambda: (experts, tokens, _keys(results)), check)

    def _for_list(self, spec: OpSpec, call_key: CallKey, xs: Sequence[Any]) -> Plan:
        name, algorithm, *values = call_key

        def check() -> Call:
            if any(
                isinstance(x, int | float | complex | list) and not hasattr(x, "shape") for x in xs
            ):
                raise ArgumentError(
                    "x is a list, but not of arrays; convert it with world.xp.asarray"
                )
            options = dict(zip(spec.options, values, strict=True))
            return check_list(spec, _infos(xs, "x"), self._size, algorithm, **options)

        plan = self._cached(name, lambda: (_keys(xs), call_key), check)
        self._keep((len(xs), call_key), plan)
        return plan

    def _cached(self, name: str, key: Callable[[], Hashable], check: Callable[[], Call]) -> Plan:
        with contextlib.suppress(*MISSES):
            return self.plans[key()]
        with self.checking(name):
            plan = self._plan(check())
        with contextlib.suppress(AttributeError):
            self._keep(key(), plan)
        return plan

    def _plan(self, call: Call) -> Plan:
        if not call.spec.routes_tokens:
            return self._communicator.plan(call)
        if call.spec not in self._for_any_tokens:
            self._for_any_tokens[call.spec] = self._communicator.plan(call)
        return self._for_any_tokens[call.spec].resized(call)

    def _keep(self, key: Hashable, plan: Plan) -> None:
        with contextlib.suppress(TypeError):  # another library's type need not be hashable
            self.plans[key] = plan
        if len(self.plans) > _MAX_PLANS:
            del self.plans[next(iter(self.plans))]

    def _keep_uneven(self, call_key: CallKey, x: Any, plan: Plan) -> None:
        with contextlib.suppress(AttributeError):
            self._keep((x.shape[1:], x.dtype, call_key), plan)

    def _reused(
        self, spec: OpSpec, arrays: Sequence[Any], arguments: object, check: Callable[[], Call]
    ) -> Plan:
        key = None
        try:
            key = _keys(arrays), arguments
            latest_key, plan = self._latest[spec]
            if latest_key == key:
                return plan
        except (*MISSES, ValueError):
            pass
        plan = self._communicator.plan(check())
        self._latest[spec] = key, plan
        return plan

    def _piece(self, out: Any, root: int) -> Any:
        if root == self._communicator.position:
            raise ArgumentError("x is None on the root; pass the array to scatter")
        if out is None:
            raise ArgumentError("a rank that passes no x must pass out, to give the shape and type")
        return out


class _Checking:
    """A class, because a generator would cost every uneven call two microseconds."""

    def __init__(self, name: str, health: Health) -> None:
        self._name, self._health = name, health

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ArgumentError):
            raise refused(self._name, self._health, error) from None


def _keys(arrays: Sequence[Any]) -> tuple[Hashable, ...]:
    return tuple([(array.shape, array.dtype) for array in arrays])


def _infos(arrays: Sequence[Any], name: str) -> list[ArrayInfo]:
    return [info_of(array, f"{name}[{index}]") for index, array in enumerate(arrays)]


def _host_values(indices: Any, name: str) -> tuple[int, ...] | None:
    """None if they are on a GPU."""
    if hasattr(indices, "__dlpack__"):
        if inspect(indices, name)[1]:
            return None
        indices = borrow(indices, name).tolist()
    return as_ints(indices, name)
