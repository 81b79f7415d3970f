"""The benchmark of all_reduce_rms_norm."""

from types import SimpleNamespace

import numpy as np
import pytest

from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.bench.harness.devices import HostDevice
from collectives.bench.norms.local_kernels import compile_local_kernels, local_kernels
from collectives.bench.norms.operands import NormData, NormProblem
from collectives.reports.files import read_run
from collectives_runtime.ops.numerics import as_dtype
from tests.support.cli import invoke
from tests.support.jobs import run_bench, run_job

DTYPES = ["float16", "bfloat16", "float32"]
BEST = "flashinfer or torch or unfused"
ONE = "rms_norms: [{rows: 1, width: 8}]"
CASES = f"""\
backend: host
rounds: 1
calls: 2
algorithm: [auto, mpi, two-shot, unfused, torch, FlashInfer]
method: [direct, after-compute]
baseline: [flashinfer, FlashInfer or torch or unfused]
cases:
  - name: norm
    rms_norms:
      - {{rows: [1, 30], width: 64, dtype: {DTYPES}}}
      - {{rows: 3, width: 8, arrays: group.empty}}
  - {{name: replay, timing: graph, {ONE}}}
"""
# Runs the command line with the last element of one algorithm's result changed on one rank.
WITH_FAULT = """
    from collectives import Group
    from collectives.cli import main

    right = Group.all_reduce_rms_norm

    def faulty(self, *inputs, algorithm, **options):
        normed, summed = right(self, *inputs, algorithm=algorithm, **options)
        if algorithm == "mpi" and self.rank == 1:
            normed[-1, -1] += 1

    Group.all_reduce_rms_norm = faulty
    main()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("norms")
    (folder / "f.yaml").write_text(CASES)
    done = run_job(WITH_FAULT, 2, "bench", folder / "f.yaml", "--json", folder / "r.json")
    return SimpleNamespace(done=done, path=folder / "r.json", **vars(read_run(folder / "r.json")))


def test_each_contender_is_checked_on_each_shape_and_a_wrong_one_fails_the_run(run):
    assert len({row.key for row in run.rows}) == 7 * 2 * 3
    found = {(row.algorithm, row.wrong) for row in run.rows}
    assert found == {("auto", 0), ("unfused", 0), ("mpi", 1)}
    assert {row.ran for row in run.rows if row.algorithm == "mpi"} == {"mpi"}
    assert run.done.returncode != 0


def test_the_ratio_is_to_the_best_rival_with_the_same_shape_and_method(run):
    ours, rivals = ([r for r in run.rows if r.algorithm == name] for name in ("auto", "unfused"))
    for row, rival in zip(ours, rivals, strict=True):
        assert row.speedups == {BEST: pytest.approx(rival.time_us / row.time_us)}
        assert rival.speedups == {}
    assert f"# norm: times as fast as {BEST}" in run.done.stdout


def test_what_cannot_run_is_skipped_once_with_the_reason(run):
    reasons = {skip.what: skip.reason for skip in run.skipped}
    assert len(run.skipped) == len(reasons) == 4
    assert "two-shot" in reasons["norm: two-shot"]
    assert all("needs GPUs" in reasons[f"norm: {name}"] for name in ("torch", "flashinfer"))
    assert reasons["replay: all_reduce_rms_norm"] == "graph timing needs the cuda back end"


def test_the_results_can_be_reported_and_compared(run, tmp_path):
    invoke("report", run.path, "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert f"Speed over {BEST}" in page
    for text in (page, invoke("compare", run.path, run.path).output):
        assert "30x64 bf16" in text


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_check_finds_unwritten_stale_and_misplaced_results(dtype):
    world = SimpleNamespace(size=1, rank=0, xp=np, backend="host")
    job = SimpleNamespace(world=world, device=HostDevice())
    problem = NormProblem(30, 64, as_dtype(dtype))
    data, kernels = NormData(job, problem), local_kernels(job, problem.dtype)
    with data.operands() as operands:

        def wrong_after_call(is_decoy):
            data.load(operands, is_decoy=is_decoy)
            kernels.write_doubled(data.half, operands.x)()
            kernels.add_rms_norm(operands.x, operands)()
            return data.count_wrong(operands)

        assert wrong_after_call(is_decoy=True) > 30 * 64
        assert wrong_after_call(is_decoy=False) == 0
        operands.normed[29] = operands.normed[28]
        assert 32 < data.count_wrong(operands) <= 64
        data.load(operands, is_decoy=False)
        assert data.count_wrong(operands) == 2 * 30 * 64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE.replace("8", "6"), "yaml:1: width: expected a multiple of 4, found 6"),
        (ONE.replace("rows: 1, ", ""), "the key 'rows' is missing"),
        (f"{ONE}\nalgorithm: fused", "yaml:2: algorithm: .*one-shot.*unfused, torch, flashinfer"),
        (f"{ONE}\nbaseline: unfused or torch", "yaml:2: baseline: unknown value 'torch'"),
        (f"{ONE}\ndtype: int8", "yaml:2: dtype: unknown value 'int8'"),
    ],
)
def test_a_bad_case_is_explained(tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_benchmarks(tmp_path / "f.yaml", Overrides())


def test_the_local_kernels_compile():
    pytest.importorskip("cuda.bindings")
    assert b"add_rms_norm" in compile_local_kernels(as_dtype("bfloat16"), 90)


@pytest.mark.gpu
def test_every_contender_is_right_in_a_graph(tmp_path):
    cases = """
        algorithm: [auto, unfused, torch, flashinfer]
        method: [direct, after-compute]
        timing: graph
        rounds: 1
        calls: 2
        dtype: bfloat16
        rms_norms: [{rows: [1, 70], width: [1024, 8192], arrays: [ordinary, group.empty]}]
    """
    rows = read_run(run_bench(cases, 2, tmp_path)[1]).rows
    assert {row.algorithm for row in rows} >= {"auto", "unfused"}
    assert {row.wrong for row in rows} == {0}
