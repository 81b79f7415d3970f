"""Calls on Python objects and numbers. They travel as bytes, on the group's own back ends."""

import functools
import operator
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives_runtime.algorithms.catalog import parse_algorithm
from collectives_runtime.arguments import as_int, as_position
from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.plan import Plan
from collectives_runtime.faults.diagnosis import Cause
from collectives_runtime.faults.wording import headline
from collectives_runtime.memory.windows import info_of
from collectives_runtime.ops.numerics import check_reducible, identity, simplest_form
from collectives_runtime.ops.specs import Announcement, check_call, check_scan, spec_of
from collectives_runtime.ops.uneven import COUNTED, UNEVEN_ALL_TO_ALL, check_send_counts, rows_of

from .communicator import Communicator
from .plan_cache import CallKey

#: A fingerprint, a length, and bytes. A number or a short text needs no second step.
_HEADER = struct.Struct("qq112s")
_INLINE_BYTES = _HEADER.size - struct.calcsize("qq")

_NUMBERS = (bool, int, float, complex)
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: b if b < a or b != b else a,  # NaN wins
    "max": lambda a, b: b if b > a or b != b else a,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def takes_number(call_key: CallKey, x: Any) -> bool:
    """NumPy's scalars are arrays."""
    is_number = isinstance(x, _NUMBERS) and not isinstance(x, np.generic)
    return is_number and call_key[0] in ("all_reduce", "reduce", "broadcast", "scan")


class Objects:
    """One group's. Each method raises ArgumentError only before it has sent anything."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._memory = communicator, communicator.memory
        self._me, self._size = communicator.position, communicator.size
        self._announcement = functools.lru_cache(64)(self._plan_announcement)

    def clear(self) -> None:
        self._announcement.cache_clear()

    def all_gather(self, obj: Any, name: str = "all_gather_object", detail: str = "") -> list[Any]:
        return list(map(pickle.loads, self._gather_bytes(name, detail, _pickled(obj))))

    def broadcast(self, obj: Any, root: Any, name: str = "broadcast_object") -> Any:
        root = as_position(root, "root", self._size)
        payload = _pickled(obj) if root == self._me else b""
        return pickle.loads(self._gather_bytes(name, f"root={root}", payload)[root])

    def on_number(self, call_key: CallKey, x: Any, out: Any, async_op: bool) -> Any:
        """In Python's own arithmetic, so that an int never wraps."""
        if out is not None or async_op:
            raise ArgumentError("out and async_op need an array; convert x with world.xp.asarray")
        name, algorithm, *values = call_key
        spec = spec_of(name)
        parse_algorithm(algorithm, spec)
        options = dict(zip(spec.options, values, strict=True))
        if not spec.reduces:
            return self.broadcast(x, options["root"], name)
        dtype = np.dtype(next(kind for kind in _NUMBERS if isinstance(x, kind)))
        op, exclusive = options["op"], options.get("exclusive")
        check_reducible(np.dtype(float) if op == "avg" and dtype.kind == "i" else dtype, op)
        check_scan(op, bool(exclusive))
        reader = as_position(options.get("root", self._me), "root", self._size)
        words = ["a number", *(f"{option}={value!r}" for option, value in options.items())]
        numbers = self.all_gather(x, name, ", ".join(words))
        if reader != self._me:
            return None
        numbers = numbers if exclusive is None else numbers[: self._me + 1 - exclusive]
        return _fold(numbers, op) if numbers else identity(dtype, op).item()

    def of_color(self, color: Any, key: Any) -> list[int]:
        """The positions that give this rank's color, in order."""
        if not isinstance(color, bool | np.bool_ | None):
            color = as_int(color, "color")
        given = self.all_gather((color, as_int(key, "key")), "split", "color, key")
        alike = [
            at for at, (theirs, _) in enumerate(given) if theirs == color and color is not None
        ]
        return sorted(alike, key=lambda at: given[at][1])

    def recv_counts(self, x: Any, sent: list[int], out: Any, algorithm: Any) -> list[int]:
        """For an all_to_all, which is first checked as far as it can be."""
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
        detail = f"{rows_of(info)}, recv_counts=None"
        due = [theirs[self._me] for theirs in self.all_gather(sent, "all_to_all", detail)]
        if out is not None and room.shape[0] != sum(due):
            health = self._communicator.health
            trouble = f"rank {health.rank} is sent {due} rows, but its out has {room.shape[0]}"
            health.give_up(Cause.COUNTS, detail=trouble)
        return due

    def _gather_bytes(self, name: str, detail: str, payload: bytes) -> list[bytes]:
        plan, health = self._announcement(name, detail), self._communicator.health
        header = _HEADER.pack(plan.call.fingerprint, len(payload), payload[:_INLINE_BYTES])
        gathered = self._run(lambda x: plan(x, out=None), header)
        fingerprints, lengths, heads = zip(*_HEADER.iter_unpack(gathered), strict=True)
        if set(fingerprints) != {plan.call.fingerprint}:  # which NCCL does not compare
            health.give_up(Cause.MISMATCH)
        counts, tails = [max(length - _INLINE_BYTES, 0) for length in lengths], b""
        if any(counts):
            rest = check_call(
                COUNTED["all_gather"], (sum(counts),), "u1", self._size, counts=counts
            )
            resume = self._communicator.plan(rest).resume
            tails = self._run(lambda x: resume(x, None), payload[_INLINE_BYTES:])
        payloads, start = [], 0
        for head, length, count in zip(heads, lengths, counts, strict=True):
            payloads.append(head[:length] + tails[start : start + count])
            start += count
        return payloads

    def _run(self, gather: Callable[[Any], Any], data: bytes) -> bytes:
        memory = self._memory
        with memory.streams.scope(()):
            gathered = memory.to_host(gather(memory.from_host(np.frombuffer(data, np.uint8))))
        self._communicator.health.check()
        return gathered.tobytes()

    def _plan_announcement(self, name: str, detail: str) -> Plan:
        call = check_call(Announcement(name, detail), (_HEADER.size,), "u1", self._size)
        return self._communicator.plan(call)


def _pickled(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise ArgumentError(
            f"the object cannot be pickled ({headline(error)}); pass plain data"
        ) from error


def _fold(numbers: Sequence[Any], op: str) -> Any:
    if all(isinstance(number, bool) for number in numbers):
        op = simplest_form(np.dtype(bool), op)[1]
    total = functools.reduce(_COMBINE[op], numbers)
    return total / len(numbers) if op == "avg" else total
