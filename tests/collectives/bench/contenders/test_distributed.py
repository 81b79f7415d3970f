"""torch.distributed's calls and DDP steps in `collectives bench`, as real MPI jobs."""

import importlib.util

import pytest

from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.reports.files import read_run
from tests.support.cli import invoke
from tests.support.jobs import ROOT, run_bench, run_cli, run_job

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"]
TINY = "transformers: [{layers: 1, width: 32, batch: 2, tokens: 4}]"
QUICK = "rounds: 1\ncalls: 2\nalgorithm: [dist-collectives, dist-gloo]\nbaseline: dist-gloo\n"
SUM = "collective: all_reduce, sizes: 1000, arrays: tensor, in_place: true"
CASES = f"""\
{QUICK}
backend: host
cases:
  - &sum {{name: sum, {SUM}, algorithm: [dist-collectives, dist-gloo, dist-nccl]}}
  - <<: *sum
    name: calls
    collective: {[*COLLECTIVES, "scan"]}
    in_place: [false, true]
    root: 1
  - {{<<: *sum, name: types, dtype: {[*DTYPES, "uint16"]}, op: [sum, prod, min, max, xor]}}
  - {{<<: *sum, name: ring, collective: sendrecv, in_place: false}}
  - <<: *sum
    name: counts
    collective: [all_to_all, all_gather]
    in_place: false
    counts: [uneven, changing, exchanged]
  - {{<<: *sum, name: arrays, arrays: ordinary}}
  - {{<<: *sum, name: new, collective: all_gather, in_place: false, method: new-result}}
  - {{<<: *sum, name: groups, replica_groups: [[2, 0]]}}
  - {{name: step, algorithm: [dist-collectives, dist-gloo, dist-nccl, alone], {TINY}}}
"""
# Runs the command line with one element changed in each sum of floats on one rank of our back end.
WITH_FAULT = """
    from collectives.cli import main
    from collectives.torch.process_group import CollectivesProcessGroup

    right = CollectivesProcessGroup.allreduce

    def wrong(self, tensors, *arguments):
        if self.rank() == 1 and tensors[0].is_floating_point():
            tensors[0][0] += 1
        return right(self, tensors, *arguments)

    CollectivesProcessGroup.allreduce = wrong
    main()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_bench(CASES, 3, tmp_path_factory.mktemp("distributed"))


def rows_of(run, case, algorithm):
    return [r for r in read_run(run[1]).rows if (r.case, r.algorithm) == (case, algorithm)]


@needs_torch
@pytest.mark.parametrize("backend", ["collectives", "gloo"])
def test_each_call_and_type_runs_on_the_named_back_end_and_is_right(run, backend):
    calls, types = (rows_of(run, case, f"dist-{backend}") for case in ("calls", "types"))
    assert sorted(row.collective for row in calls) == sorted(COLLECTIVES)
    assert len(types) == 4 * len(DTYPES)
    ring, counts = (rows_of(run, case, f"dist-{backend}") for case in ("ring", "counts"))
    assert (len(ring), [row.counts for row in counts]) == (1, ["uneven", "changing"])
    assert {(row.wrong, row.ran.split()[-1]) for row in calls + types + ring + counts} == {
        (0, backend)
    }


@needs_torch
@pytest.mark.parametrize("case", ["sum", "step"])
def test_the_summary_compares_our_back_end_with_gloo(run, case):
    (ours,), (gloo,) = (rows_of(run, case, name) for name in ("dist-collectives", "dist-gloo"))
    assert ours.speedups == {"dist-gloo": pytest.approx(gloo.time_us / ours.time_us)}
    assert f"# {case}: times as fast as dist-gloo" in run[0]


@needs_torch
@pytest.mark.parametrize(
    "line",
    [
        "sum: dist-nccl: NCCL needs GPUs",
        "step: dist-nccl: NCCL needs GPUs",
        "calls: dist-gloo: torch.distributed's all_reduce needs `in_place: true`",
        "calls: dist-gloo: torch.distributed's all_gather needs `in_place: false`",
        "calls: dist-gloo: torch.distributed is compared on all_reduce, broadcast",
        "types: dist-gloo: torch.distributed is compared on float16",
        "types: dist-gloo: torch.distributed is compared with sum",
        "counts: dist-gloo: torch.distributed takes counts in all_to_all alone",
        "arrays: dist-gloo: torch.distributed takes tensors",
        "new: dist-gloo, new-result: torch.distributed returns no new result",
        "groups: dist-gloo: torch.distributed is compared on the whole job",
    ],
)
def test_what_cannot_run_is_skipped_once_with_the_reason(run, line):
    assert run[0].count(f"# Skipped {line}") == 1


@needs_torch
def test_steps_can_be_reported_and_compared(run, tmp_path):
    assert invoke("report", run[1], "-o", tmp_path / "r.html").exit_code == 0
    comparison = invoke("compare", run[1], run[1])
    assert comparison.exit_code in (0, 3)  # 3 on a busy host
    for text in (comparison.output, (tmp_path / "r.html").read_text(encoding="utf-8")):
        assert "1x32, 2x4 tokens" in text
        assert "alone" in text


@needs_torch
def test_a_wrong_sum_is_noticed_in_a_call_and_in_a_step_and_messages_are_right(tmp_path):
    (tmp_path / "f.yaml").write_text(
        f"{QUICK}backend: host\ncases:\n  - {{{SUM}}}\n  - {{{TINY}}}\n"
        "  - {collective: [send, round_trip], sizes: 1000, arrays: tensor}\n"
    )
    done = run_job(WITH_FAULT, 2, "bench", tmp_path / "f.yaml", "--json", tmp_path / "r.json")
    assert done.returncode != 0
    rows = read_run(tmp_path / "r.json").rows
    assert [row.algorithm for row in rows] == ["dist-collectives", "dist-gloo"] * 4
    assert [row.wrong > 0 for row in rows] == [True, False] * 2 + [False] * 4


@needs_torch
def test_on_one_host_pytorch_listens_on_loopback_alone_and_computes_on_one_thread():
    source = """
        import os

        os.environ.pop("OMP_NUM_THREADS", None)
        import psutil
        import torch

        from collectives.bench.harness.job import open_job
        from collectives.bench.harness.process_groups import process_group

        def listening():
            return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

        with open_job("host", tuned=False) as job:
            before = listening()
            process_group(job, "gloo")
            assert torch.get_num_threads() == 1  # whichever case has loaded it
            opened = {address.ip for address in listening() - before}
        assert opened == {"127.0.0.1"}, opened
    """
    run_job(source, 2).check()


def test_without_pytorch_steps_are_skipped_and_the_rest_runs(tmp_path):
    (tmp_path / "f.yaml").write_text(
        "backend: host\nrounds: 1\ncalls: 2\ncases:\n"
        f"  - {{name: step, {TINY}}}\n  - {{collective: all_reduce, sizes: 8}}\n"
    )
    source = "import sys; sys.modules['torch'] = None\nfrom collectives.cli import main\nmain()"
    done = run_job(source, 2, "bench", tmp_path / "f.yaml").check()
    assert "# Skipped step: dist-gloo: PyTorch cannot be imported" in done.stdout


def test_a_model_that_cannot_fit_is_refused_before_the_run(tmp_path):
    (tmp_path / "f.yaml").write_text("backend: host\n" + TINY.replace("32", "32000000"))
    done = run_cli("bench", tmp_path / "f.yaml", "-n", 1)
    assert (done.returncode != 0, "make it smaller" in done.output) == (True, True)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (TINY.replace("32", "40"), Overrides(), r"yaml:1: width: expected a multiple of 32"),
        (TINY.replace("layers: 1, ", ""), Overrides(), "the key 'layers' is missing"),
        (f"{TINY}\nalgorithm: gloo", Overrides(), "did you mean 'dist-gloo'"),
        (f"{TINY}\nbaseline: alone", Overrides(), "yaml:2: baseline: unknown value 'alone'"),
        (TINY, Overrides(first=8), "do not apply to transformers"),
    ],
)
def test_a_bad_training_case_is_explained(tmp_path, text, overrides, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_benchmarks(tmp_path / "f.yaml", overrides)


@needs_torch
@pytest.mark.gpu
def test_host_time_messages_and_steps_beside_nccl_on_a_gpu(tmp_path):
    (tmp_path / "step.yaml").write_text(
        f"rounds: 1\ncalls: 2\nalgorithm: [dist-collectives, dist-nccl]\n{TINY}"
    )
    files = [ROOT / f"configs/distributed-{name}.yaml" for name in ("gpu", "calls")]
    files.append(tmp_path / "step.yaml")
    run_cli("bench", *files, "-n", 2, "--json", tmp_path / "r.json").check()
    assert [row.wrong for row in read_run(tmp_path / "r.json").rows] == [0] * 13
