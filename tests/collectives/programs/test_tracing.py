import ml_dtypes
import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.programs.array_type import DTYPES, is_float8
from collectives.programs.interpreter import interpret
from tests.support.programs import assert_same

A = np.float32([[1.5, -2.25, 3, -7], [0.5, 4, -1, 9], [2, 2, -3.5, 6]])
N = np.int32([[7, -7, 5, -1], [3, -3, 2, 8], [-9, 4, 1, 6]])
# Each runs once on NumPy arrays with NumPy as `m`, and once traced with cc.ops.
LIKE_NUMPY = {
    "arithmetic": lambda m, a, n: (2 - a * a[0] / 4, -(abs(a) ** 2), 1 / a, n / 2, a + n, n * 0.5),
    "floored": lambda m, a, n: (n // 3, n % -3, 7 // n, n % n[::-1], a // 2, a % -2),
    "bits": lambda m, a, n: (n & 6 | 1, ~n ^ 3, n << 2, n >> 1, (a > 1) & (n <= 2), a >= 2, a == 2),
    "numpy operand": lambda m, a, n: (A[0] - a, np.float32(2) * a, A.T @ a),
    "index": lambda m, a, n: (a[1], a[-1, ::-2], a[..., None, 1:3], a[:, 3:1], a[n[0, 3] + 3]),
    "from the end": lambda m, a, n: (a[n[0, 3]], a[n[1, 1], n[0, 3].astype(np.int8)]),
    "narrow sums": lambda m, a, n: ((n + 99).astype(np.int8).sum().astype(np.int64),),
    "shapes": lambda m, a, n: (a.T, a.reshape(2, -1, 3).transpose(1, 2, 0), a.astype(np.int8)),
    "products": lambda m, a, n: (a @ a[0], a[0] @ a.T, a.reshape(3, 2, 2) @ a.reshape(3, 2, 2)[:1]),
    "reductions": lambda m, a, n: (a.sum(), a.max(1, keepdims=True), n.min((0, 1)), a.mean(-1)),
    "functions": lambda m, a, n: (m.floor(a), m.ceil(a), m.exp(a), m.clip(n, -2, 4), m.sign(a)),
    "choices": lambda m, a, n: (m.where(n > 0, a, 0), m.maximum(a, a[1]), m.minimum(n, 0)),
    "building": lambda m, a, n: (m.concatenate([a, a[:1]]), m.pad(n, [(1, 0), (0, 2)])),
}


@pytest.mark.parametrize("fn", LIKE_NUMPY.values(), ids=LIKE_NUMPY)
def test_traced_functions_follow_numpy_and_print_as_hlo(fn):
    program = cc.Program.from_hlo(str(cc.trace(lambda a, n: fn(ops, a, n), A, N)))
    assert program.ranks is None
    assert_same(interpret(program, [[A, N]])[0], fn(np, A, N), 1e-6)


@pytest.mark.parametrize("dtype", [*filter(is_float8, DTYPES.values())], ids=str)
def test_float8_has_a_max_and_a_min_even_without_an_infinity(dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    x = np.array([[1, -2], [-limit, -limit], [limit, limit]]).astype(dtype)
    (results,) = interpret(cc.trace(lambda x: (x.max(1), x.min(1)), x), [[x]])
    assert [y.tolist() for y in results] == [[1, -limit, limit], [-2, -limit, limit]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("all_reduce", {"op": "avg"}),
        ("reduce_scatter", {"op": "min", "axis": -1}),
        ("all_gather", {"axis": 1}),
        ("all_to_all", {"split_axis": 1, "concat_axis": 0}),
        ("broadcast", {"root": 1}),
    ],
)
def test_collectives_mean_what_the_group_s_methods_do(name, options):
    groups, arguments = "{{3,0},{1,2}}", [[A * rank + 1] for rank in range(4)]
    program = cc.trace(lambda x: getattr(ops, name)(x, groups=groups, **options), A)

    def eagerly(world):
        return getattr(world.split(groups), name)(*arguments[world.rank], **options)

    traced = interpret(cc.Program.from_hlo(str(program)), arguments)
    assert_same([y for (y,) in traced], cc.simulate(eagerly, 4))


def test_a_program_without_groups_runs_on_any_number_of_ranks():
    text = str(cc.trace(lambda: ops.all_reduce(ops.partition_id())))
    for ranks, total in [(1, 0), (4, 6)]:
        assert interpret(cc.Program.from_hlo(text), [[]] * ranks) == [(total,)] * ranks


def test_loops_nest_and_see_outer_values():
    def triangle(a):
        def outer(i, total):
            return ops.fori_loop(0, i + 1, lambda j, inner: inner + a[i, j], total)

        return ops.fori_loop(0, 3, outer, np.float32(0))

    assert interpret(cc.trace(triangle, A), [[A]]) == [(np.tril(A).sum(),)]


def leaks_from_a_loop(x):
    inside = []
    ops.fori_loop(0, 2, lambda i, y: inside.append(y) or y, x)
    return inside[0]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x[0, 0] > 0 else -x, "no value while tracing.*cc.ops.where"),
        (lambda x: x + x.T, "do not broadcast"),
        (lambda x: x @ x, "paired dimensions"),
        (lambda x: x[3], "index 3 is out of range"),
        (lambda x: x + "1", "not a numeric type"),
        (lambda x: None, "result holds None"),
        (lambda x: ops.all_gather(x), "pass groups=, or ranks="),
        (lambda x: ops.all_reduce(x, op="xor"), "not defined on float32"),
        (lambda x: ops.all_reduce(x, groups=[[0, 2]]), "must list all 3 ranks"),
        (lambda x: ops.reduce_scatter(x, groups=[[0, 1]]), "does not split over 2 ranks"),
        (lambda x: ops.permute(x, pairs=[(0, 1), (2, 1)]), "a target twice"),
        (lambda x: ops.fori_loop(0, 2, lambda i, y: y[0], x), r"turns \(f32\[3,4\]\) into"),
        (leaks_from_a_loop, "from inside a loop's body"),
    ],
)
def test_mistakes_are_explained(fn, message):
    with pytest.raises(cc.ArgumentError, match=message):
        cc.trace(fn, A)


def test_collectives_need_a_trace():
    with pytest.raises(cc.ArgumentError, match="use the group's methods"):
        ops.all_reduce(A)


def test_divmod_and_unary_plus():
    x = np.int32([-7, 7])
    program = cc.trace(lambda x: (*divmod(+x, 3), *divmod(9, x)), x)
    assert_same(interpret(program, [[x]])[0], [*divmod(x, 3), *divmod(9, x)])


@pytest.mark.parametrize("fn", [lambda x: {"x": x}, lambda x: (x, (x, x))])
def test_nested_results_are_refused(fn):
    with pytest.raises(cc.ArgumentError, match="use an array or a flat tuple"):
        cc.trace(fn, np.float32(0))
