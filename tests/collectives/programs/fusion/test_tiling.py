import math
from dataclasses import replace

import numpy as np
import pytest

from collectives.programs.array_type import F32
from collectives.programs.fusion.numpy_tiles import NumpyTiles, coarsened
from collectives.programs.fusion.tiling import Tile, TiledComputation, segments_of
from collectives.programs.ir import reshape
from tests.support import fusion_cases as cases
from tests.support.fusion_cases import Case, op, summed


def tiled_by(case, root, *tile_sizes):
    body = case.giving(root).computation
    return TiledComputation(body, root.shape, tile_sizes, segments_of(body))


def retiled(fusion, rng):
    """With tiles of any size, not only the powers of two that a GPU needs."""
    tiled = fusion.attributes["plan"].tiled
    sizes = tuple(int(rng.integers((n + 2) // 3, n + 2)) for n in tiled.shape)
    return replace(tiled, tile_sizes=sizes)


def test_a_tile_flows_through_a_transpose_and_a_strided_slice():
    case = Case()
    x = case.summable(F32, (110, 90))
    root = op(
        "transpose", op("slice", x, ranges=(range(3, 103, 2), range(10, 80))), dimensions=(1, 0)
    )
    tiled = tiled_by(case, root, 16, 32)
    assert (tiled.tile_counts, tiled.num_blocks) == ((5, 2), 10)
    assert tiled.tiles(root, 9) == [Tile((64, 32), (6, 18), (1, 1))]
    assert tiled.tiles(x, 9) == [Tile((67, 74), (18, 6), (2, 1))]


@pytest.mark.parametrize(
    ("size", "want"),
    [
        (4, Tile((0, 4), (1, 4), (1, 1))),
        (24, Tile((2, 0), (2, 12), (1, 1))),
        (8, Tile((0, 0), (2, 12), (1, 1))),  # the end of one row and the start of the next
    ],
)
def test_a_reshape_takes_any_tile(size, want):
    case = Case()
    x = case.summable(F32, (4, 12))
    assert tiled_by(case, reshape(x, (48,)), size).tiles(x, 1) == [want]


@pytest.mark.parametrize(("start", "offset"), [(-4, 2), (3, 5), (99, 8)])
def test_a_dynamic_slice_adds_its_clamped_start(start, offset):
    case = Case()
    x, first = case.summable(F32, (10,)), case.given(np.array(0, np.int32))
    tiled = tiled_by(case, op("dynamic-slice", x, first, shape=(4,)), 2)
    assert tiled.tiles(x, 1, {first: start}) == [Tile((offset,), (2,), (1,))]


def test_an_operand_that_is_read_in_two_ways_has_two_tiles():
    case = Case()
    x = case.summable(F32, (6, 8))
    totals = summed(x, (1,))
    root = op("divide", x, op("broadcast", totals, shape=x.shape, dimensions=(0,)))
    tiled = tiled_by(case, root, 2, 4)
    assert tiled.tiles(totals, 3) == [Tile((2,), (2,), (1,))]
    assert set(tiled.tiles(x, 3)) == {Tile((2, 4), (2, 4), (1, 1)), Tile((2, 0), (2, 8), (1, 1))}


def test_each_piece_of_a_concatenate_has_its_own_blocks():
    case = Case()
    first, second = case.summable(F32, (40,)), case.summable(F32, (65,))
    root = op("negate", op("concatenate", first, second, dimension=0))
    tiled = tiled_by(case, root, 32)
    assert [region.blocks for region in tiled.regions] == [range(2), range(2, 5)]
    assert tiled.num_blocks == 5
    assert (tiled.tiles(first, 1), tiled.tiles(second, 1)) == ([Tile((32,), (8,), (1,))], [])
    assert (tiled.tiles(first, 2), tiled.tiles(second, 2)) == ([], [Tile((0,), (32,), (1,))])
    assert tiled.tiles(root, 2) == [Tile((40,), (32,), (1,))]


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in (0, 40)], ids=str)
def test_tiles_cover_each_element_exactly_once(seeds):
    for seed in seeds:
        case = cases.random_graph(seed)
        for fusion in case.fusions():
            tiled, visits = retiled(fusion, case.rng), np.zeros(fusion.shape, int)
            (root,) = tiled.body.results
            starts = dict.fromkeys(tiled.body.instructions, 0)
            for block in range(tiled.num_blocks):
                ((offsets, sizes, _),) = tiled.tiles(root, block, starts)
                visits[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))] += 1
            assert (visits == 1).all(), f"seed {seed}"
            assert tiled.num_blocks == math.prod(tiled.tile_counts) == tiled.regions[-1].blocks.stop


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)], ids=str)
def test_fused_equals_unfused_whatever_the_tiles(seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        cases.random_graph(seed).check(
            lambda fusion, inputs, out, rng=rng: NumpyTiles(retiled(fusion, rng))(*inputs, out=out)
        )


@pytest.mark.parametrize("name", [*cases.products(), *cases.reductions()])
def test_products_and_reductions_on_the_planned_tiles(name):
    (cases.products() | cases.reductions())[name].check(cases.run_with_numpy)


def test_the_host_merges_the_tiles_of_a_large_array():
    case = Case()
    x = case.summable(F32, (700, 1000))
    (fusion,) = case.giving(op("concatenate", x, op("floor", x), dimension=1)).fusions()
    tiled = fusion.attributes["plan"].tiled
    assert coarsened(tiled).num_blocks < 20 < tiled.num_blocks
    case.check(lambda _, inputs, out: NumpyTiles(coarsened(tiled))(*inputs, out=out))
