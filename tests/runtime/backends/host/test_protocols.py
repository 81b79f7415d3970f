"""Results of the shared-memory path."""

import itertools
import time
from unittest import mock

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.backends.host.extension import kernels
from collectives_runtime.ops.numerics import reduce_in_order
from tests.support import reference
from tests.support.processes import on_processes
from tests.support.trials import EVERY_RANK, Place, Trials, every_call

SHARED = ("shared-memory",)


def misaligned(values, by):
    copy = np.empty(values.nbytes + by, np.uint8)[by:].view(values.dtype)
    copy[...] = values
    return copy


def awkward_values(rng, length, dtype):
    """Any bits at all, then floats so close in size that the order and rounding show."""
    values = reference.random_bits(rng, length, dtype)
    if dtype in reference.FLOATS + reference.COMPLEX:
        parts = values.view(values.real.dtype) if dtype in reference.COMPLEX else values
        third = parts.size // 3
        parts[:third] = rng.normal(size=third)
        parts[third : third + third // 2] = rng.choice([np.inf, -np.inf, np.nan, 0, 1], third // 2)
    return values


def assert_keeps_the_contract(group, inputs, op):
    x = misaligned(inputs[group.rank], group.rank)
    got = group.all_reduce(x, op=op, out=misaligned(x, 3), algorithm="shared-memory")
    wanted, label = reduce_in_order(inputs, op), f"{op} of {x.dtype}[{x.size}]"
    assert len(set(group._communicator.share(got.tobytes()))) == 1, label
    if x.dtype.name in reference.FLOATS + reference.COMPLEX:  # which NaN comes out is open
        for array in (got, wanted):
            parts = array.view(array.real.dtype) if x.dtype.kind == "c" else array
            with np.errstate(invalid="ignore"):
                parts[parts != parts] = np.nan
    np.testing.assert_array_equal(got.view(np.uint8), wanted.view(np.uint8), label)


@on_processes(3)
def test_every_type_and_operator_gives_the_bits_of_the_contract_on_all_vectors(world):
    for vectors in range(kernels.WIDEST_VECTORS + 1):
        with mock.patch.object(kernels, "WIDEST_VECTORS", vectors), cc.init(backend="host") as new:
            try_every_type_and_operator(new)


def try_every_type_and_operator(world):
    rng = np.random.default_rng(0)
    for op, dtypes in reference.TYPES_BY_OPERATOR.items():
        for dtype, length in itertools.product(dtypes, (1, 201, 5003)):
            inputs = [awkward_values(rng, length, dtype) for _ in range(world.size)]
            assert_keeps_the_contract(world, inputs, op)

    every_half = np.arange(1 << 16, dtype=np.uint16)
    for dtype, op in itertools.product(("float16", "bfloat16"), ("sum", "prod", "avg", "min")):
        inputs = [rng.permutation(every_half).view(dtype) for _ in range(world.size)]
        assert_keeps_the_contract(world, inputs, op)
        neutral = np.full(every_half.size, op == "prod", dtype)
        assert_keeps_the_contract(world, [every_half.view(dtype), neutral, neutral], op)


@on_processes(3)
def test_ranks_may_mix_mapped_and_ordinary_arrays(world):
    mixtures = [
        ((), ()),
        (EVERY_RANK, EVERY_RANK),
        ([0], [1]),
        (EVERY_RANK, [2]),
        ([1], EVERY_RANK),
    ]
    with Trials(world) as check:
        # Nothing, one meeting, one round, and several rounds with a ragged last one.
        for length, (inputs, outputs) in itertools.product((0, 33, 4101, 150_003), mixtures):
            x, out = Place(at=lambda rank: rank, mapped=inputs), Place(at=5, mapped=outputs)
            for kind, options in every_call(world.size, length):
                check(kind, (length,), x=x, out=out, through=SHARED, **options)


@on_processes(2)
def test_input_and_output_may_overlap_in_any_way(world):
    with Trials(world) as check:
        for length, mapped in itertools.product((10, 70_002), ((), [0], EVERY_RANK)):
            starts = [
                (0, 0),
                (0, 1),
                (1, 0),
                (0, lambda rank, piece=length // 2: rank * piece),
                (lambda rank, piece=length: rank * piece, 0),
            ]
            for (kind, options), (x, out) in itertools.product(every_call(2, length), starts):
                places = {"x": Place(at=x, mapped=mapped), "out": Place(at=out, mapped=mapped)}
                check(kind, (length,), one_buffer=True, through=SHARED, **places, **options)


@on_processes(5)
def test_a_slow_rank_never_sees_a_later_call(world):
    """Each rank overwrites its arrays as soon as a call returns, and groups overlap."""
    plan, own = np.random.default_rng(0), np.random.default_rng(1 + world.rank)
    groups = [world, world.split([[4, 0, 2], [3, 1]])]
    ramp = np.arange(120_000, dtype=np.int32)
    buffers = [(group.empty(ramp.shape, ramp.dtype), np.empty_like(ramp)) for group in groups]
    for step in range(600):
        which, length = plan.integers(2), plan.choice([30, 3000, 120_000])
        group = groups[which]
        kind, options = every_call(group.size, length)[plan.integers(8)]
        inputs = [ramp[:length] * (step + 1) + rank for rank in group.members]
        x = buffers[which][own.integers(2)][:length]
        x[...] = inputs[group.rank]
        if own.random() < 0.02:
            time.sleep(0.003)
        got = getattr(group, kind)(x, algorithm="mpi" if step % 50 == 0 else "auto", **options)
        x[...] = -1
        assert np.array_equal(got, reference.result_of(kind, inputs, group.rank, **options)), step


@on_processes(2)
def test_more_elements_than_an_int_counts(world):
    # Untouched pages of an input read as zeros and take no memory, so only the root needs any.
    x = np.zeros(2**31 + 5, np.uint8)
    marks = [0, 2**30 + 129, 2**31 - 1, 2**31, 2**31 + 4]
    x[marks] = np.arange(1, 6) * (world.rank + 1)
    total = world.reduce(x, root=1, out=x)
    if world.rank == 1:
        assert total[marks].tolist() == [3, 6, 9, 12, 15]
        assert np.count_nonzero(total) == len(marks)


@on_processes(2)
def test_a_repeated_call_still_checks_its_arrays(world):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    world.all_reduce(x, out=np.empty_like(x))
    for out in (x.reshape(3, 2).copy(), x.ravel().copy(), x.astype(np.int32), x.astype(">f4")):
        with pytest.raises(cc.ArgumentError, match="all_reduce on rank"):
            world.all_reduce(x, out=out)
    with pytest.raises(cc.ArgumentError, match="read-only"):
        world.all_reduce(x, out=np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape))
    np.testing.assert_array_equal(world.all_reduce(np.asfortranarray(x)), 2 * x)
    np.testing.assert_array_equal(world.all_reduce(x, out=np.empty((3, 2), x.dtype).T), 2 * x)
