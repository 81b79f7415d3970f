"""Elements pair by index, wherever they lie: strides, alignment, overlap and mapped arrays."""

import numpy as np
import pytest

from tests.support.trials import (
    DENSE,
    EVERY_RANK,
    Place,
    Trials,
    algorithms,
    download,
    every_call,
    overwrite,
    upload,
)

pytestmark = pytest.mark.ranks(4)

LAYOUTS = ["dense", "stepped", "reversed", "fortran"]
CALLS = pytest.mark.parametrize(
    ("kind", "options"), every_call(4, 12), ids=[kind for kind, _ in every_call(4, 12)]
)


@CALLS
def test_strides_that_differ_between_ranks(world, kind, options):
    x = Place(layout=lambda rank: LAYOUTS[rank])
    out = Place(layout=lambda rank: LAYOUTS[rank - 1])
    with Trials(world) as check:
        check(kind, (12, 5), x=x, **options)
        check(kind, (12, 5), x=x, out=out, **options)


def test_strides_with_an_inner_axis(world):
    x, out = Place(layout=lambda rank: LAYOUTS[rank]), Place(layout=lambda rank: LAYOUTS[-rank])
    with Trials(world) as check:
        check("reduce_scatter", (3, 8, 2), axis=1, x=x, out=out)
        check("all_gather", (3, 8, 2), axis=2, x=x, out=out)
        check("all_to_all", (3, 8, 2), split_axis=1, concat_axis=2, x=x, out=out)


def test_a_broadcast_view_as_input(world):
    x = world.xp.broadcast_to(upload(world, np.float32([1, world.rank])), (3, 2))
    assert download(world.all_reduce(x)).tolist() == [[4, 6]] * 3


@CALLS
def test_alignments_that_differ_between_ranks(world, kind, options):
    with Trials(world) as check:
        check(kind, (12, 101), x=Place(at=lambda r: r), out=Place(at=lambda r: 3 - r), **options)


@CALLS
@pytest.mark.parametrize("mapped", [(), EVERY_RANK], ids=["ordinary", "mapped"])
def test_overlap_acts_as_if_the_input_was_read_first(world, kind, options, mapped):
    with Trials(world) as check:
        for x_at, out_at in ((0, 0), (0, 5), (5, 0), (lambda rank: 4 * rank, 4)):
            x, out = Place(at=x_at, mapped=mapped), Place(at=out_at)
            check(kind, (12, 301), x=x, out=out, one_buffer=True, **options)


def test_overlap_with_other_strides(world):
    with Trials(world) as check:
        for layout in LAYOUTS[1:]:
            check("all_reduce", (6, 6), out=Place(layout=layout), one_buffer=True)
            check("broadcast", (6, 6), x=Place(layout=layout), out=DENSE, one_buffer=True)


@pytest.mark.parametrize("mapped", [(), EVERY_RANK, (0, 2)], ids=["ordinary", "mapped", "mixed"])
@pytest.mark.parametrize("piece", [3, 50_001])
def test_in_place_forms(world, mapped, piece):
    whole, own = Place(mapped=mapped), Place(at=lambda rank: rank * piece, mapped=mapped)
    with Trials(world) as check:
        for kind in ("all_reduce", "reduce", "broadcast"):
            check(kind, (piece,), x=whole, out=whole, one_buffer=True)
        check("reduce_scatter", (world.size * piece,), x=whole, out=own, one_buffer=True)
        check("all_gather", (piece,), x=own, out=whole, one_buffer=True)


@CALLS
def test_mapped_arrays(world, kind, options):
    everywhere = Place(mapped=EVERY_RANK)
    with Trials(world) as check:
        for x, out in [
            (everywhere, everywhere),
            (everywhere, None),
            (DENSE, everywhere),
            (Place(mapped=(0, 1)), Place(mapped=(1, 2))),
            (Place(mapped=EVERY_RANK, at=lambda r: 64 * r), Place(mapped=EVERY_RANK, at=128)),
            (
                Place(mapped=EVERY_RANK, at=lambda r: r),
                Place(mapped=EVERY_RANK, at=lambda r: 3 * r),
            ),
        ]:
            check(kind, (12, 401), x=x, out=out, **options)


def test_ranks_may_pass_different_mapped_arrays(world):
    arrays = [world.empty(70_000, "float32") for _ in range(2)]
    x, out = arrays[world.rank % 2], arrays[1 - world.rank % 2]
    overwrite(x, np.arange(70_000) + world.rank)
    got = download(world.all_reduce(x, out=out))
    for array in arrays:
        world.free(array)
    np.testing.assert_array_equal(got, 4 * np.arange(70_000) + 6)


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted"),
    [(5, "bfloat16", (5,)), ((), np.int8, ()), ([2, 0], "float32", (2, 0)), ((2, 3), bool, (2, 3))],
)
def test_empty_gives_an_array_of_the_back_end(world, shape, dtype, wanted):
    array = world.empty(shape, dtype)
    world.free(array)
    assert isinstance(array, world.xp.ndarray) and array.flags.c_contiguous
    assert (array.shape, array.dtype) == (wanted, np.dtype(dtype))


def test_a_freed_array_is_an_ordinary_one(world):
    array = world.empty(9, "float32")
    overwrite(array, np.arange(9))
    world.free(array)
    np.testing.assert_array_equal(download(world.all_reduce(array)), 4 * np.arange(9))


def test_send_and_recv_take_any_strides(world):
    buffer = upload(world, np.arange(12, dtype=np.float32).reshape(3, 4) + 100 * world.rank)
    if world.rank == 0:
        world.send(buffer[::-1, 1], 1)
    elif world.rank == 1:
        world.recv(buffer[:, 3], 0)
        assert download(buffer).tolist() == [
            [100, 101, 102, 9],
            [104, 105, 106, 5],
            [108, 109, 110, 1],
        ]


def test_elements_that_are_not_even_aligned_to_their_own_size(world):
    values = np.arange(1000, dtype=np.float32)
    with Trials(world) as check:
        for algorithm in algorithms(world, "all_reduce"):
            padding = bytes(world.rank)
            raw = upload(world, np.frombuffer(padding + values.tobytes(), np.uint8))
            x = raw[len(padding) :].view(np.float32)
            world.all_reduce(x, out=x, algorithm=algorithm)
            wanted = np.frombuffer(padding + (4 * values).tobytes(), np.uint8)
            check.compare(download(raw), wanted, algorithm)


@pytest.mark.parametrize("kind", ["all_to_all", "all_gather", "reduce_scatter"])
def test_as_many_dimensions_as_numpy_allows(world, kind):
    if world.backend == "cuda":
        pytest.skip("needs a back end whose arrays have 64 dimensions")
    small = np.arange(32.0).reshape(4, 8) + world.rank
    axes = {"split_axis": -1, "concat_axis": 0} if kind == "all_to_all" else {"axis": -1}
    wanted = getattr(world, kind)(small, **axes)
    got = getattr(world, kind)(small.reshape(4, *[1] * 62, 8), **axes)
    assert (got.ndim, got.squeeze().tolist()) == (64, wanted.tolist())
