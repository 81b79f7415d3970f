"""Files that users have kept must open in every later release. Never change those in format_1/."""

from pathlib import Path

import pytest

from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.schema import save_csv
from collectives.reports.files import read_run
from collectives_runtime.algorithms.profiles import load_profile
from tests.support.cli import invoke

KEPT = Path(__file__).with_name("format_1")


@pytest.mark.parametrize(
    ("name", "rows", "text"),
    [
        ("gpu", 7, "torch (two-shot)"),
        ("host", 4, "mpi4py"),
        ("hlo", 1, "all_gather.3 float32[2,6] x1"),
        ("programs", 2, "16x1024x512 int8"),
    ],
)
def test_results_can_be_reported_and_compared(name, rows, text, tmp_path):
    path = KEPT / f"{name}.json"
    assert len(read_run(path).rows) == rows
    assert invoke("report", path, "-o", tmp_path / "r.html").exit_code == 0
    assert text in (tmp_path / "r.html").read_text(encoding="utf-8")
    comparison = invoke("compare", path, path)
    assert comparison.exit_code == (3 if name in ("hlo", "programs") else 0)  # those are noisy
    assert text in comparison.output


def test_the_csv_keeps_its_columns_in_their_places(tmp_path):
    save_csv(read_run(KEPT / "host.json"), tmp_path / "r.csv")
    assert (
        (tmp_path / "r.csv")
        .read_text()
        .startswith(
            "case,collective,bytes,asked_bytes,count,shape,dtype,op,root,ranks,replica_groups,arrays,"
            "in_place,timing,rotate,method,algorithm,variant,ran,blocks,threads,time_us,noise,"
            "latency_us,tail_us,algbw,busbw,memory_limit_share,wrong,slowest_rank,straggler,calls,"
        )
    )


def test_a_benchmark_keeps_its_meaning():
    calls, programs = read_benchmarks(KEPT / "benchmark.yaml", Overrides())
    assert (calls.backend, calls.tuned, calls.ranks) == ("cuda", False, (4,))
    assert calls.case.algorithms == ("auto", "two-shot@4x256", "nccl")
    assert (calls.case.methods, calls.baselines) == (("direct", "device-window"), ("nccl",))
    assert [workload.size for workload in calls.case.workloads] == [1024, 16384] * 2
    last = calls.case.workloads[-1]
    assert (last.dtype, last.options) == ("float16", {"root": 1, "op": "max"})
    assert (last.groups, last.arrays, last.in_place) == (((1, 0), (2, 3)), ("group.empty",), True)
    assert last.schedule == RoundSchedule("graph", rotate=True, rounds=3, calls=5, warmup=2)
    assert [problem.label for problem in programs.case.problems] == ["16x64x32 int8"]


def test_a_profile_is_found_and_followed(monkeypatch):
    monkeypatch.setenv("COLLECTIVES_PROFILE_DIR", str(KEPT))
    profile = load_profile("host, 2 ranks, 1 hosts")
    assert [profile.algorithm_for("all_reduce", size) for size in (1024, 1025)] == ["mpi", "auto"]
