import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from collectives.programs.fusion.indices import Axis, Guard, Index, ravel, unravel

ROW, COLUMN = Axis("row", 7), Axis("column", 12)
GRID = dict(zip((ROW, COLUMN), np.ix_(range(7), range(12)), strict=True))
small = st.integers(-30, 30)
seeded = settings(max_examples=150, derandomize=True, deadline=None)


def affine(constant, down, across):
    return Index.of(ROW) * down + Index.of(COLUMN) * across + constant


@seeded
@given(small, small, small, st.integers(1, 14), st.integers(1, 5))
def test_division_agrees_with_python_and_stays_within_its_bounds(constant, down, across, n, m):
    index = affine(constant, down, across)
    for part, want in zip(divmod(index, n), divmod(index.evaluate(GRID), n), strict=True):
        for got, expected in zip(divmod(part, m), divmod(want, m), strict=True):
            assert np.all(got.evaluate(GRID) == expected)
            assert got.lowest <= np.min(expected) <= np.max(expected) <= got.highest


@seeded
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_a_reshape_and_its_inverse_leave_no_division(shape):
    flat = Index.of(Axis("flat", math.prod(shape)))
    assert ravel(unravel(flat, shape), shape) == flat


@seeded
@given(small, st.integers(-5, 5), st.integers(1, 20))
def test_edges_are_where_a_guard_changes(constant, scale, limit):
    guard = Guard(affine(constant, 0, scale), limit)
    holds = np.broadcast_to(guard.holds(GRID), (1, 12))[0]
    changes = set(np.flatnonzero(np.diff(holds)) + 1)
    assert changes == set(guard.edges(COLUMN)) or not holds.any()
