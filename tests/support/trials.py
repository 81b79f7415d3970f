"""Runs a collective through every algorithm of a back end, and compares it with NumPy.

Every CuPy operation costs a compilation, so arrays are made on the host, viewed on the device, and
read back whole. That also shows any write outside the output.
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

import collectives as cc
from collectives_runtime.algorithms.catalog import kernels_for
from collectives_runtime.algorithms.launch_dimensions import kernel_obstacle
from collectives_runtime.bootstrap.launchers import is_torchrun
from collectives_runtime.ops.specs import COLLECTIVES
from tests.support import reference

EVERY_RANK = range(8)
#: Elements after an operand that must stay as they are.
MARGIN = 19
#: Long buffers repeat, with a prime period that no chunk shares.
PERIOD = 10_007
#: The flight recorder's names for the algorithms that stand for another.
RECORDED_AS = {
    "xla": "one-shot",
    "fixed-8x512": "one-shot",
    "mpi": "gloo" if is_torchrun() else "mpi",
}


def upload(group, values):
    """A copy of host `values` in the back end's memory."""
    values = np.array(values, order="C")
    return group.xp.asarray(_transferable(values)).view(values.dtype)


def download(array):
    """A host copy of a contiguous array."""
    if isinstance(array, np.ndarray):
        return np.array(array)
    return _transferable(array).get().view(array.dtype)


def overwrite(array, values):
    values = np.array(values, array.dtype, order="C")
    if isinstance(array, np.ndarray):
        array[...] = values
    else:
        _transferable(array).set(_transferable(values))


def _transferable(array):
    """CuPy holds fp8 only as a view of bytes."""
    return array.view(np.uint8) if array.dtype.name.startswith("float8") else array


def algorithms(group, kind):
    if group.backend == "simulated":
        return ("auto",)
    if group.backend == "host":
        return ("auto", "mpi")
    if kernel_obstacle(group.members, group.topology):
        return ("nccl",)
    kernels = kernels_for(COLLECTIVES[kind])
    return (*(k.name for k in kernels if group.topology.peer_atomics or k.shakes_hands), "nccl")


def uneven_algorithms(group):
    return tuple(name for name in algorithms(group, "all_gather") if name != "pull")


def transfer_algorithms(group):
    return {"simulated": ["auto"], "host": ["auto", "mpi"], "cuda": ["auto", "nccl"]}[group.backend]


def every_call(size, length):
    """(kind, options) of each collective, for inputs whose first axis has `length` entries."""
    return [
        ("all_reduce", {}),
        ("reduce", {"root": size - 1}),
        ("reduce_scatter", {}),
        ("all_gather", {}),
        ("all_to_all", {}),
        ("gather", {"root": size // 2}),
        ("scatter", {"root": size - 1}),
        ("scan", {}),
        ("broadcast", {"root": size // 2}),
        ("permute", {"pairs": [(p, p + 1) for p in range(size - 1)]}),
        ("all_gather_slice", {"offsets": [p * length - 1 for p in range(size)], "size": length}),
    ]


def on_rank(value, rank):
    return value(rank) if callable(value) else value


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where an operand lies in a flat buffer. A function in a field gives each rank's value."""

    at: int | Callable = 0
    #: "dense", "stepped", "reversed" or "fortran"
    layout: str | Callable = "dense"
    #: The positions whose buffer comes from `group.empty`.
    mapped: Container[int] = ()

    def end(self, shape, rank):
        step = 2 if on_rank(self.layout, rank) == "stepped" else 1
        return on_rank(self.at, rank) + step * math.prod(shape)

    def view(self, buffer, shape, rank):
        span = buffer[on_rank(self.at, rank) : Place.end(self, shape, rank)]
        match on_rank(self.layout, rank):
            case "dense":
                return span.reshape(shape)
            case "stepped":
                return span.reshape(*shape, 2)[..., 0]
            case "reversed":
                return span.reshape(shape)[::-1]
            case "fortran":
                return span.reshape(shape[::-1]).T

    def operand(self, group, buffer, shape):
        return self.view(buffer, shape, group.rank)


@dataclass(frozen=True, kw_only=True)
class WindowPlace(Place):
    """A window on a parent array, which lies as a Place does. A start that is a NumPy scalar
    becomes a 0-d array in the back end's memory."""

    parent: tuple[int, ...]
    starts: Sequence | Callable

    def end(self, shape, rank):
        return super().end(self.parent, rank)

    def view(self, buffer, shape, rank):
        parent = super().view(buffer, self.parent, rank)
        return reference.window(parent, on_rank(self.starts, rank), shape)

    def operand(self, group, buffer, shape):
        starts = on_rank(self.starts, group.rank)
        starts = [upload(group, s) if isinstance(s, np.generic) else s for s in starts]
        return cc.dynamic_slice(super().view(buffer, self.parent, group.rank), starts, shape)


DENSE = Place()


class Trials:
    """`with Trials(group) as check:` reports all faults at the end, so that ranks stay in step."""

    def __init__(self, group):
        self.group, self.faults, self.count = group, [], 0

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if error is None:
            assert not self.faults, "\n".join(self.faults)
        for fault in self.faults:
            error.add_note(fault)

    def __call__(
        self,
        kind,
        shape,
        dtype="float32",
        *,
        x=DENSE,
        out=None,
        one_buffer=False,
        through=None,
        values=None,
        **options,
    ):
        """`values(rng, length, position)` fills the input's buffer in place of random data."""
        group, me = self.group, self.group.rank
        positions = range(group.size)
        self.count += 1

        def filled(length, position, seed):
            rng = np.random.default_rng([self.count, position, seed])
            if values:
                period = np.asarray(values(rng, min(length, PERIOD), position), dtype)
            elif kind in reference.REDUCTIONS:
                period = reference.exact_values(rng, min(length, PERIOD), dtype, options.get("op"))
            else:
                period = reference.random_bits(rng, min(length, PERIOD), dtype)
            return np.resize(period, length)

        sample = [np.zeros(shape, bool)] * group.size
        holder = options.get("root", 0)
        out_shape = reference.result_of(kind, sample, holder, **options | {"op": "or"}).shape
        ends = [x.end(shape, p) for p in positions]
        out_ends = [out.end(out_shape, p) for p in positions] if out else []
        length = max(ends + out_ends if one_buffer else ends) + MARGIN
        buffers = [filled(length, position, 0) for position in positions]
        inputs = [x.view(buffer, shape, p) for p, buffer in enumerate(buffers)]
        result = reference.result_of(kind, inputs, me, **options)

        before, places = [buffers[me]], [x]
        if out and not one_buffer:
            before.append(filled(max(out_ends) + MARGIN, me, 1))
            places.append(out)
        after = [buffer.copy() for buffer in before]
        if out and result is not None:
            out.view(after[-1], out_shape, me)[...] = result

        mapped = [
            group.empty(buffer.shape, dtype) if place.mapped else None
            for buffer, place in zip(before, places, strict=True)
        ]
        # A store changes the host's library alone, and the run under MPI tries shared memory.
        only_gloo = ("mpi",) if group.backend == "host" and is_torchrun() else ()
        for algorithm in through or only_gloo or algorithms(group, kind):
            label = f"{kind} {np.dtype(dtype)}{list(shape)} {options} by {algorithm} on {group}"
            label += f", x={x}, out={out}, one_buffer={one_buffer}"
            arrays = list(map(self._load, before, places, mapped))
            source = x.operand(group, arrays[0], shape)
            target = out.operand(group, arrays[-1], out_shape) if out else None
            try:
                got = getattr(group, kind)(source, out=target, algorithm=algorithm, **options)
                group.synchronize()
            except Exception as error:
                error.add_note(label)
                raise
            exact_bits = kind not in reference.REDUCTIONS
            if result is None or out:
                self.expect(got is (None if result is None else target), f"{label}: return value")
            else:
                self.compare(download(got), result, f"{label}: result", exact_bits)
            for array, wanted in zip(arrays, after, strict=True):
                self.compare(download(array), wanted, f"{label}: buffer", exact_bits)
            self._expect_that_it_ran(algorithm, label)
        for array in mapped:
            if array is not None:
                group.free(array)

    def expect(self, holds, what):
        if not holds:
            self.faults.append(what)

    def compare(self, got, wanted, label, exact_bits=False):
        wanted = np.asarray(wanted)
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            self.faults.append(
                f"{label} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
            )
        elif got.tobytes() != wanted.tobytes():
            got, wanted = got.ravel(), wanted.ravel()
            if exact_bits:
                wrong = got.view(f"V{got.itemsize}") != wanted.view(f"V{got.itemsize}")
            else:  # the sign of a zero and the payload of a NaN are open
                wrong = (got != wanted) & ((got == got) | (wanted == wanted))
            at = np.flatnonzero(wrong)
            self.expect(
                not at.size,
                f"{label}: {at.size} of {got.size} wrong, from {at[:4]} to {at[-1:]}: "
                f"{got[at[:4]]}, not {wanted[at[:4]]}",
            )

    def _load(self, buffer, place, mapped):
        if self.group.rank not in place.mapped:
            return upload(self.group, buffer)
        overwrite(mapped, buffer)
        return mapped

    def _expect_that_it_ran(self, algorithm, label):
        group = self.group
        if group.size > 1 and group.backend != "simulated" and algorithm != "auto":
            ran = group.recent_calls(1)[-1].algorithm
            wanted = RECORDED_AS.get(algorithm, algorithm.partition("@")[0])
            self.expect(ran == wanted, f"{label}: ran {ran}")
