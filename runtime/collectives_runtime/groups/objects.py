"""Calls on Python objects and numbers. They travel as bytes, on the group's own back ends."""

import functools
import pickle
import struct
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from collectives_runtime.algorithms.catalog import parse_algorithm
from collectives_runtime.arguments import as_int, as_position
from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.slow_path import refused
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.wording import headline
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import info_of
from collectives_runtime.ops.calls import ArrayInfo, Call, Shape
from collectives_runtime.ops.scalars import (
    PLAIN_NUMBERS,
    check_op,
    combine,
    decode,
    encode,
    neutral,
)
from collectives_runtime.ops.specs import Announcement, check_call, check_scan, spec_of
from collectives_runtime.ops.uneven import (
    COUNTED,
    UNEVEN_ALL_TO_ALL,
    SwapOfCounts,
    as_counts,
    check_send_counts,
    rows_of,
)

from .communicator import Communicator
from .plan_cache import MISSES, CallKey, PlanCache

#: A fingerprint, a length, and bytes. A number or a short text needs no second step.
_HEADER = struct.Struct("qq112s")
_INLINE_BYTES = _HEADER.size - struct.calcsize("qq")


def takes_number(call_key: CallKey, x: Any) -> bool:
    return call_key[0] in ("all_reduce", "reduce", "broadcast", "scan") and (
        type(x) in PLAIN_NUMBERS or isinstance(x, int | float | complex)
    )


class _Step:
    """A small collective between two arrays on the host, wherever the group's arrays live. What a
    rank sends starts with the fingerprint, because NCCL's calls are compared only later."""

    def __init__(self, communicator: Communicator, call: Call) -> None:
        self._plan, self._memory = communicator.plan(call), communicator.memory
        self.health, self.fingerprint = communicator.health, call.fingerprint
        self.x, self.out = (np.zeros(*info) for info in (call.operand, *call.results(0)))

    def run(self, caller: FrameType) -> None:
        if self._memory.is_device:
            run = self._plan.run
            self.out[...] = _through(
                self._memory, self.health, lambda x: run(x, None, caller), self.x
            )
        else:
            self._plan.run(self.x, self.out, caller)


class _Announcement(_Step):
    """Gathers a serialised value from each rank."""

    def __init__(self, communicator: Communicator, call: Call) -> None:
        super().__init__(communicator, call)
        self._communicator, self._sent, self._got = communicator, self.x.data, self.out.data
        self._unpack = struct.Struct(_HEADER.format * communicator.size).unpack
        self._agreed = (self.fingerprint,) * communicator.size

    def gather(self, payload: bytes, caller: FrameType) -> Sequence[bytes]:
        """Zeros may follow each, which pickle and marshal ignore."""
        _HEADER.pack_into(self._sent, 0, self.fingerprint, len(payload), payload)
        self.run(caller)
        fields = self._unpack(self._got)
        if fields[::3] != self._agreed:
            self.health.give_up(Cause.MISMATCH)
        if max(fields[1::3]) <= _INLINE_BYTES:
            return fields[2::3]
        counts = [max(length - _INLINE_BYTES, 0) for length in fields[1::3]]
        rest = check_call(COUNTED["all_gather"], (sum(counts),), "u1", len(counts), counts=counts)
        resume = partial(self._communicator.plan(rest).resume, out=None)
        own = np.frombuffer(payload[_INLINE_BYTES:], "u1")
        tails = np.split(_through(self._memory, self.health, resume, own), np.cumsum(counts))
        return [head + tail.tobytes() for head, tail in zip(fields[2::3], tails, strict=False)]


class _NumberCall(NamedTuple):
    announcement: _Announcement
    #: None in a broadcast.
    op: str | None
    #: The positions whose numbers make this rank's result, or None if it gets none.
    sources: slice | None
    #: The result where those are none.
    identity: Any = None


class Objects:
    """One group's. Each method raises ArgumentError only before it has sent anything."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._memory = communicator, communicator.memory
        self._me, self._size = communicator.position, communicator.size
        cached = functools.lru_cache(64)
        self._announcement = cached(self._plan_announcement)
        self._swap_of_counts = cached(self._plan_swap_of_counts)
        self._number_calls: dict[tuple[type, CallKey], _NumberCall] = {}
        self._scalar_plans = PlanCache(communicator)

    def clear(self) -> None:
        self._announcement.cache_clear()
        self._swap_of_counts.cache_clear()
        self._number_calls.clear()
        self._scalar_plans.clear()

    def all_gather(self, obj: Any, name: str = "all_gather_object", detail: str = "") -> list[Any]:
        payloads = self._announcement(name, detail).gather(_pickled(obj), user_frame())
        return list(map(pickle.loads, payloads))

    def broadcast(self, obj: Any, root: Any) -> Any:
        root = as_position(root, "root", self._size)
        payload = _pickled(obj) if root == self._me else b""
        announcement = self._announcement("broadcast_object", f"root={root}")
        return pickle.loads(announcement.gather(payload, user_frame())[root])

    def on_number(
        self, call_key: CallKey, x: Any, out: Any, async_op: bool, caller: FrameType
    ) -> Any:
        try:
            call = None if out is not None or async_op else self._number_calls[type(x), call_key]
        except MISSES:
            call = None
        if not call and isinstance(x, np.generic) and (out is not None or async_op):
            return self._as_array(call_key, x, out, async_op, caller)
        try:
            announcement, op, sources, identity = call or self._plan_number(
                call_key, x, out, async_op
            )
            payloads = announcement.gather(encode(x, _pickled), caller)
        except ArgumentError as error:
            raise refused(call_key[0], self._communicator.health, error) from None
        if sources is None:
            return None
        given = payloads[sources]
        return identity if not given else combine(given, op) if op else decode(given[0])

    def of_color(self, color: Any, key: Any) -> list[int]:
        """The positions that give this rank's color, in order."""
        if not isinstance(color, bool | np.bool_ | None):
            color = as_int(color, "color")
        given = self.all_gather((color, as_int(key, "key")), "split", "color, key")
        alike = [
            at for at, (theirs, _) in enumerate(given) if theirs == color and color is not None
        ]
        return sorted(alike, key=lambda at: given[at][1])

    def check_all_to_all(self, x: Any, sent: list[int], out: Any, algorithm: Any) -> None:
        """As far as can be done without `recv_counts`."""
        info = info_of(x, "x")
        check_send_counts(info, sent)
        alone = [count * (position == self._me) for position, count in enumerate(sent)]
        options = {"send_counts": sent, "recv_counts": alone}
        self._communicator.plan(
            check_call(UNEVEN_ALL_TO_ALL, *info, self._size, algorithm, **options)
        )
        with self._memory.streams.scope((x, out)):
            self._memory.locate(x, "x")
            if out is not None:
                room = info_of(self._memory.locate(out, "out", written=True).view, "out")
                if not room.shape or rows_of(room) != rows_of(info):
                    raise ArgumentError(f"out is {room}, but must be {rows_of(info)}; pass that")

    def recv_counts(self, x: Any, sent: Any, out: Any, caller: FrameType) -> list[int]:
        """For an all_to_all that has been checked."""
        shape, dtype = (x.shape, x.dtype) if type(x) is np.ndarray else info_of(x, "x")
        swap, counts = self._swap_of_counts(shape[1:], dtype)
        counts[...] = sent if type(sent) in (list, np.ndarray) else as_counts(sent, "", self._size)
        swap.run(caller)
        words, health = swap.out.tolist(), swap.health
        if words[::2].count(swap.fingerprint) < self._size:
            health.give_up(Cause.MISMATCH)
        due = words[1::2]
        if out is not None and (room := info_of(out, "out").shape[0]) != sum(due):
            trouble = f"rank {health.rank} is sent {due} rows, but its out has {room}"
            health.give_up(Cause.COUNTS, detail=trouble)
        return due

    def _as_array(
        self, call_key: CallKey, x: Any, out: Any, async_op: bool, caller: FrameType
    ) -> Any:
        """In a call that needs an array, a NumPy scalar is one of no dimensions."""
        try:
            plan = self._scalar_plans.plans[((), x.dtype, *call_key)]
        except MISSES:
            plan = self._scalar_plans.find(call_key, x)
        return (plan.start if async_op else plan.run)(x, out, caller)

    def _plan_number(self, call_key: CallKey, x: Any, out: Any, async_op: bool) -> _NumberCall:
        if out is not None or async_op:
            raise ArgumentError("out and async_op need an array; convert x with world.xp.asarray")
        name, algorithm, *values = call_key
        spec = spec_of(name)
        parse_algorithm(algorithm, spec)
        options = dict(zip(spec.options, values, strict=True))
        root = as_position(options.get("root", self._me), "root", self._size)
        if spec.reduces:
            op, exclusive = options["op"], options.get("exclusive")
            check_op(x, op)
            check_scan(op, bool(exclusive))
            words = ["a number", *(f"{option}={value!r}" for option, value in options.items())]
            sources = slice(None if exclusive is None else self._me + 1 - exclusive)
            call = _NumberCall(
                self._announcement(name, ", ".join(words)),
                op,
                sources if root == self._me else None,
                neutral(x, op) if exclusive else None,
            )
        else:
            call = _NumberCall(
                self._announcement(name, f"root={root}"), None, slice(root, root + 1)
            )
        self._number_calls[type(x), call_key] = call
        return call

    def _plan_announcement(self, name: str, detail: str) -> _Announcement:
        call = check_call(Announcement(name, detail), (_HEADER.size,), "u1", self._size)
        return _Announcement(self._communicator, call)

    def _plan_swap_of_counts(self, row: Shape, dtype: np.dtype) -> tuple[_Step, np.ndarray]:
        """Also gives the place for this rank's counts."""
        spec = SwapOfCounts(f"{rows_of(ArrayInfo((0, *row), dtype))}, recv_counts=None")
        swap = _Step(self._communicator, check_call(spec, (2 * self._size,), "i8", self._size))
        swap.x[::2] = swap.fingerprint
        return swap, swap.x[1::2]


def _through(
    memory: Memory, health: Health, run: Callable[[Any], Any], values: np.ndarray
) -> np.ndarray:
    with memory.streams.scope(()):
        result = memory.to_host(run(memory.from_host(values)))
    health.check()
    return result


def _pickled(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise ArgumentError(
            f"the object cannot be pickled ({headline(error)}); pass plain data"
        ) from error
