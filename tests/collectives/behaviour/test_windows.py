"""Dynamic slices around every collective. Starts written as NumPy scalars live on the device."""

import numpy as np
import pytest

import collectives as cc
from tests.support import reference
from tests.support.trials import (
    EVERY_RANK,
    Trials,
    WindowPlace,
    algorithms,
    download,
    every_call,
    overwrite,
    upload,
)

pytestmark = pytest.mark.ranks(4)

CALLS = pytest.mark.parametrize(
    ("kind", "options"), every_call(4, 8), ids=[kind for kind, _ in every_call(4, 8)]
)
STARTS = pytest.mark.parametrize("start", [int, np.int32], ids=["host", "device"])


@CALLS
@STARTS
def test_contiguous_and_strided_windows(world, kind, options, start):
    with Trials(world) as check:
        for width in (7, 10):
            x = WindowPlace(parent=(20, width), starts=lambda r: (start(3 * r), start(r)))
            out = WindowPlace(parent=(40, width), starts=lambda r: (start(7 - r), start(2)))
            check(kind, (8, 7), x=x, out=out, **options)
        check(kind, (8, 7), x=x, **options)


@CALLS
@STARTS
def test_overlapping_windows_of_one_buffer(world, kind, options, start):
    x = WindowPlace(parent=(40, 75), starts=(start(2), 0))
    out = WindowPlace(parent=(40, 75), starts=lambda rank: (start(rank), 0))
    with Trials(world) as check:
        check(kind, (8, 75), x=x, out=out, one_buffer=True, **options)


@CALLS
def test_device_offsets_into_mapped_arrays(world, kind, options):
    with Trials(world) as check:
        for mapped in (EVERY_RANK, (1, 2)):
            x = WindowPlace(parent=(20, 33), starts=lambda r: (np.int64(5 * r), 0), mapped=mapped)
            out = WindowPlace(parent=(40, 33), starts=lambda r: (np.int8(r), 0), mapped=mapped)
            check(kind, (8, 33), x=x, out=out, **options)


def test_starts_clamp_and_never_wrap(world):
    starts = [-1, 7, -(2**70), 2**70]
    x = WindowPlace(parent=(9,), starts=lambda rank: (starts[rank],))
    out = WindowPlace(parent=(9,), starts=lambda rank: (starts[rank - 1],))
    with Trials(world) as check:
        check("all_reduce", (3,), x=x, out=out)


@pytest.mark.parametrize("dtype", reference.INTEGERS)
def test_device_starts_of_each_integer_type_clamp(world, dtype):
    limits = np.iinfo(dtype)
    # The last has only high bits set, which a read of the wrong width would miss.
    starts = np.array([limits.min, limits.max, 3, limits.max // 2 + 1], dtype)
    with Trials(world) as check:
        for parent in ((300, 2), (300, 3)):
            x = WindowPlace(parent=parent, starts=lambda rank: (starts[rank], 0))
            out = WindowPlace(parent=parent, starts=lambda rank: (starts[rank - 1], 1))
            check("all_reduce", (5, 2), x=x, out=out)


def test_ranks_may_mix_host_and_device_starts(world):
    place = WindowPlace(parent=(99,), starts=lambda r: (np.int32(r) if r % 2 else 4 * r,))
    with Trials(world) as check:
        check("all_reduce", (64,), x=place, out=place)


def test_device_starts_on_many_axes(world):
    place = WindowPlace(parent=(3,) * 6, starts=lambda r: np.int16([r, 1, 0, 2, r - 1, 1]))
    with Trials(world) as check:
        check("all_reduce", (1, 1, 1, 1, 1, 2), x=place, out=place)
        check("all_reduce", (2, 1, 2, 1, 2, 2), x=place, out=place)


def test_empty_whole_and_scalar_windows(world):
    place = WindowPlace(parent=(6,), starts=(np.int32(4),))
    scalar = WindowPlace(parent=(), starts=())
    with Trials(world) as check:
        check("all_reduce", (0,), x=place, out=place)
        check("all_reduce", (6,), x=place, out=place)
        check("all_reduce", (), x=scalar, out=scalar)


def test_random_windows(world):
    rng = np.random.default_rng(2)

    def random_place(shape):
        parent = tuple(int(n + rng.integers(3) * rng.integers(4)) for n in shape)
        types = rng.choice([int, np.int32, np.int64], (world.size, len(shape)))
        offsets = rng.integers(-2, 8, types.shape)
        return WindowPlace(
            at=int(rng.integers(5)),
            layout=rng.choice(["dense", "dense", "dense", "stepped", "reversed", "fortran"]),
            parent=parent,
            starts=lambda rank: [t(o) for t, o in zip(types[rank], offsets[rank], strict=True)],
        )

    with Trials(world) as check:
        for _ in range(40):
            shape = rng.integers(1, 5, rng.integers(1, 4))
            axis, other = map(int, rng.integers(len(shape), size=2))
            shape[axis] *= world.size
            shape = tuple(shape.tolist())
            kind, options = every_call(world.size, shape[axis])[rng.integers(8)]
            if kind == "all_to_all":
                options |= {"split_axis": axis, "concat_axis": other}
            elif kind in ("reduce_scatter", "all_gather", "all_gather_slice"):
                options |= {"axis": axis}
            inputs = [np.zeros(shape)] * world.size
            result = reference.result_of(kind, inputs, options.get("root", 0), **options)
            x, out = random_place(shape), random_place(result.shape)
            check(kind, shape, x=x, out=out, one_buffer=rng.random() < 0.4, **options)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_window_reads_its_start_at_each_use(world, in_place):
    values = np.arange(40, dtype=np.float32).reshape(5, 8)
    with Trials(world) as check:
        for algorithm in algorithms(world, "all_reduce"):
            buffer, counter = upload(world, values), upload(world, np.int32(0))
            result = buffer if in_place else upload(world, values)
            x, out = (cc.dynamic_slice(a, (counter, 0), (1, 8)) for a in (buffer, result))
            for row in (0, 2, 99):
                overwrite(counter, row)
                world.all_reduce(x, out=out, algorithm=algorithm)
            check.compare(
                download(result), values * np.float32([[4], [1], [4], [1], [4]]), algorithm
            )


def test_sizes_and_starts_follow_a_loop(world):
    values = np.arange(60, dtype=np.float32)
    with Trials(world) as check:
        for algorithm in algorithms(world, "reduce_scatter"):
            buffer, shard = upload(world, values), upload(world, np.zeros(15, np.float32))
            wanted, done = [], 0
            for piece in (1, 5, 2, 7):
                x = cc.dynamic_slice(buffer, (4 * done,), (4 * piece,))
                out = cc.dynamic_slice(shard, (done,), (piece,))
                world.reduce_scatter(x, out=out, algorithm=algorithm)
                wanted.append(4 * values[4 * done + world.rank * piece :][:piece])
                done += piece
            check.compare(download(shard), np.concatenate(wanted), algorithm)


def test_a_start_may_be_the_result_of_the_call_before(world):
    values = np.arange(50, dtype=np.float32)
    with Trials(world) as check:
        for algorithm in algorithms(world, "broadcast"):
            buffer, mine = upload(world, values), upload(world, np.int64(10 * world.rank))
            start = world.broadcast(mine, root=2, algorithm=algorithm)
            got = world.all_reduce(cc.dynamic_slice(buffer, (start,), (3,)))
            check.compare(download(got), 4 * values[20:23], algorithm)


@pytest.mark.parametrize("whose", ["x", "out"])
@pytest.mark.parametrize("width", [3000, 2999], ids=["contiguous", "strided"])
def test_a_start_inside_the_output_is_read_before_it_is_overwritten(world, whose, width):
    source = np.arange(4 * 3000, dtype=np.int32).reshape(4, 3000) + 100
    target = np.ones((4, 3000), np.int32)
    wanted = target.copy()
    wanted[1:3, :width] = source[1:3, :width]
    with Trials(world) as check:
        for algorithm in algorithms(world, "broadcast"):
            arrays = {"x": upload(world, source), "out": upload(world, target)}
            starts = {"x": 1, "out": 1, whose: arrays["out"][1, 0, ...]}
            x, out = (cc.dynamic_slice(arrays[n], (starts[n], 0), (2, width)) for n in arrays)
            world.broadcast(x, out=out, algorithm=algorithm)
            check.compare(download(arrays["out"]), wanted, algorithm)


@STARTS
def test_send_and_recv_take_windows(world, start):
    values = np.arange(20, dtype=np.float32).reshape(4, 5)
    buffer = upload(world, values + 100 * world.rank)
    row = world.rank if start is int else upload(world, start(world.rank))
    window = cc.dynamic_slice(buffer, (row, 9), (2, 2))
    if world.rank == 0:
        world.send(window, 1)
    elif world.rank == 1:
        world.recv(window, 0)
        wanted = values + 100
        wanted[1:3, 3:] = values[:2, 3:]
        np.testing.assert_array_equal(download(buffer), wanted)
