"""XLA is the oracle: its own compiled text must give its own results here."""

import importlib.util
import pickle

import pytest

import collectives as cc
from collectives.programs.interpreter import interpret
from tests.support.jax_cases import AUTOMATIC, PER_RANK
from tests.support.jobs import run_python
from tests.support.programs import assert_same, explained, kinds, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
each_case = pytest.mark.parametrize("name", [*PER_RANK, *AUTOMATIC])
TOLERANCE = 3e-5


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("jax") / "records.pickle"
    run_python(["-m", "tests.support.jax_programs"], path, timeout=300).check()
    return pickle.loads(path.read_bytes())


@each_case
def test_the_interpreter_matches_on_text_that_we_printed(records, name):
    text, arguments, expected = records[name]
    program = cc.Program.from_hlo(str(cc.Program.from_hlo(text)))
    for got, wanted in zip(interpret(program, arguments), expected, strict=True):
        assert_same(got, wanted, TOLERANCE)


@each_case
@pytest.mark.parametrize("optimize", [True, False])
def test_ranks_match(records, name, optimize):
    text, arguments, expected = records[name]
    program = cc.Program.from_hlo(text)
    results = cc.simulate(lambda world: run(world, program, arguments, optimize=optimize), 4)
    for got, wanted in zip(results, expected, strict=True):
        assert_same(got, wanted, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("gather_and_slice_in_a_loop", "all-gather"),
        ("gather_and_slice_through_other_ops", "all-gather"),
        ("reduce_and_slice_through_other_ops", "all-reduce"),
    ],
)
def test_slices_shrink_collectives_in_real_dumps(records, name, gone):
    program = cc.Program.from_hlo(records[name][0])
    assert gone in kinds(explained(program, optimize=False))
    assert gone not in kinds(explained(program))


@pytest.mark.parametrize(("name", "count"), [("norms_after_sums", 5), ("layer_with_a_norm", 1)])
def test_all_reduces_take_in_what_follows_them_in_real_dumps(records, name, count):
    report = explained(cc.Program.from_hlo(records[name][0]))
    assert [kind for kind in kinds(report) if kind != "gemm-fusion"] == [
        "all-reduce-fusion"
    ] * count
    assert report["rewrites"] == []


@pytest.mark.parametrize("name", ["nested_loops_that_swap", "ring_reduce_scatter_matmul"])
def test_counted_loops_never_wait_for_the_device(records, name):
    thunks = explained(cc.Program.from_hlo(records[name][0]))["thunks"]
    assert {thunk["decided_on"] for thunk in thunks if thunk["kind"] == "while"} == {"host"}
