import math
import threading

import numpy as np
import pytest

from collectives_runtime.arguments import as_int, as_ints, as_seconds, as_shape, one_of
from collectives_runtime.errors import ArgumentError


@pytest.mark.parametrize("value", [3, np.uint8(3), np.array(3)], ids=repr)
def test_integers_of_any_kind_become_ints(value):
    assert repr(as_int(value, "n")) == "3"


@pytest.mark.parametrize("value", [True, np.True_, np.array(True), 3.0, "3", None, [3]], ids=repr)
def test_look_alikes_are_no_integers(value):
    with pytest.raises(ArgumentError, match="n must be an integer"):
        as_int(value, "n")


@pytest.mark.parametrize("values", [[0, 1], range(2), np.arange(2), iter([0, 1])], ids=type)
def test_any_ordered_collection_is_a_list(values):
    assert as_ints(values, "ids") == (0, 1)


@pytest.mark.parametrize("values", [{0, 1}, {0: 1}, "01", b"01", 1, np.array(1)], ids=repr)
def test_collections_without_an_order_are_refused(values):
    with pytest.raises(ArgumentError, match="ids must be a list"):
        as_ints(values, "ids")


def test_a_shape_may_be_one_number():
    assert [as_shape(shape) for shape in (3, np.int64(3), [2, 0], ())] == [(3,), (3,), (2, 0), ()]


@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan, True, "5", None])
def test_bad_timeouts(value):
    with pytest.raises(ArgumentError, match="timeout must be"):
        as_seconds(value, "timeout")


@pytest.mark.parametrize("value", [1e300, 10**400], ids=["float", "int"])
def test_a_huge_timeout_is_one_that_locks_take(value):
    assert 1e8 < as_seconds(value, "timeout") < threading.TIMEOUT_MAX


def test_an_unknown_name_gets_the_nearest_and_the_list():
    with pytest.raises(ArgumentError, match=r"'CUDA' \(did you mean 'cuda'\?\).*cuda, host"):
        one_of("CUDA", ("cuda", "host"), "backend")
