"""`collectives bench` and `collectives tune` as real MPI jobs."""

import csv
import json
from collections import Counter
from pathlib import Path

import pytest

from collectives.bench.contenders.library import METHODS
from collectives.reports.files import read_run
from collectives_runtime.ops.specs import COLLECTIVES
from tests.support.jobs import run_cli, run_job

QUICK = "backend: host\nrounds: 1\ncalls: 2\n"
EVERYTHING = f"""\
{QUICK}
collective: [{", ".join(COLLECTIVES)}]
sizes: 1000
algorithm: [auto, mpi]
cases:
  - {{name: plain, algorithm: [auto, mpi, checked-mpi, sweep], baseline: mpi, root: 1}}
  - {{name: GPU contenders, collective: all_reduce, algorithm: [torch, bare-nccl, nccl-window]}}
  - {{name: mapped, arrays: group.empty, in_place: true, sizes: 300K}}
  - {{name: unequal, replica_groups: [[1], [2, 0]]}}
  - {{name: idle, replica_groups: [[2, 1]]}}
  - name: types
    collective: all_reduce
    dtype: [bool, uint8, bfloat16, complex64]
    op: [sum, prod, min, avg, xor]
  - name: slices
    algorithm: auto
    method: [direct, host-window, device-window, copy-and-call, gather-then-slice]
    in_place: [false, true]
  - {{name: cold, collective: all_reduce, rotate: true, timing: [eager, graph]}}
  - {{name: new, method: new-result, in_place: [false, true], baseline: mpi, root: 2}}
  - {{name: issue, timing: host}}
  - {{name: tiny, collective: all_gather, sizes: 8}}
  - {{name: large job, ranks: 8}}
"""
TENSORS = f"""\
{QUICK}
collective: [{", ".join(COLLECTIVES)}]
sizes: 1000
arrays: tensor
algorithm: [auto, mpi]
cases:
  - name: methods
    method: [{", ".join(METHODS)}]
    in_place: [false, true]
  - name: types
    collective: [all_reduce, all_gather]
    dtype: [bool, uint16, bfloat16, complex64, float8_e5m2]
    method: [direct, new-result]
  - {{name: idle, replica_groups: [[1]], rotate: true}}
  - {{name: turns, arrays: [ordinary, group.empty, tensor], baseline: ordinary}}
"""
DUMP = """\
HloModule model, num_partitions=4

add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}

ENTRY main {
  x = f32[4,6] parameter(0)
  odd = f32[4,6] custom-call(x), custom_call_target="unknown"
  r1 = f32[4,6] all-reduce(odd), channel_id=1, {GROUPS}, to_apply=add
  r2 = f32[4,6] all-reduce(r1), channel_id=2, {GROUPS}, to_apply=add
  s = f32[4,3] reduce-scatter(r2), channel_id=3, {GROUPS}, dimensions={1}, to_apply=add
  p = f32[4,3] collective-permute(s), channel_id=4, source_target_pairs={{0,3},{3,1}}
  ROOT g = f32[4,6] all-gather(p), channel_id=5, {GROUPS}, dimensions={1}
}
""".replace("{GROUPS}", "replica_groups={{3,1},{0,2}}, use_global_device_ids=true")
# Runs the command line with one rank's all_reduce changed.
WITH_FAULT = """
    import os
    from collectives.cli import main
    from collectives.api.group import Group

    all_reduce = Group.all_reduce

    def faulty(self, x, **options):
        out = all_reduce(self, x, **options)
        if self.rank == 1 and len(x) == 512:
            {}
        return out

    Group.all_reduce = faulty
    main()
"""


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.yaml").write_text(QUICK + "collective: all_reduce\nsizes: [1K, 2K]\n")
    return tmp_path / "small.yaml"


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everything")
    (folder / "all.yaml").write_text(EVERYTHING)
    files = ["--json", folder / "out/r.json", "--csv", folder / "r.csv"]
    done = run_cli("bench", folder / "all.yaml", "-n", 3, *files, timeout=180).check()
    return done.stdout, read_run(folder / "out/r.json"), folder / "r.csv"


@pytest.mark.parametrize("case", ["plain", "mapped", "unequal", "idle", "slices", "new", "issue"])
def test_every_collective_is_measured_and_right(everything, case):
    rows = [row for row in everything[1].rows if row.case == case]
    assert {row.collective for row in rows} == set(COLLECTIVES)
    assert {row.wrong for row in rows} == {0}


def test_rows_follow_nccl_tests_and_say_what_ran(everything):
    results = everything[1]
    rows = {(row.collective, row.algorithm): row for row in results.rows if row.case == "plain"}
    ours, theirs = rows["all_reduce", "auto"], rows["all_reduce", "mpi"]
    assert ours.algbw == pytest.approx(1000 / ours.time_us / 1e3)
    assert ours.busbw == pytest.approx(ours.algbw * 4 / 3)
    assert ours.speedups == {"mpi": pytest.approx(theirs.time_us / ours.time_us)}
    assert 0 < ours.latency_us <= ours.tail_us
    assert (theirs.ran, rows["all_reduce", "checked-mpi"].ran) == ("mpi4py", "mpi")
    assert (rows["all_gather", "auto"].bytes, rows["broadcast", "auto"].root) == (960, 1)
    assert (results.complete, results.run["ranks"], results.run["shared_gpu"]) == (True, 3, False)


def test_a_new_result_is_compared_with_the_contender_s_new_result(everything):
    ours, theirs = (
        r for r in everything[1].rows if (r.case, r.collective) == ("new", "all_reduce")
    )
    assert (ours.method, theirs.method, theirs.algorithm) == (
        "new-result",
        "new-result",
        "mpi",
    )
    assert ours.speedups == {"mpi": pytest.approx(theirs.time_us / ours.time_us)}


def test_host_time_gives_no_bandwidth(everything):
    rows = [row for row in everything[1].rows if row.case == "issue"]
    assert {(row.timing, row.algbw, row.busbw, row.tail_us) for row in rows} == {
        ("host", 0, 0, None)
    }


def test_every_method_runs_on_tensors_and_is_right(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "t.yaml").write_text(TENSORS)
    run_cli(
        "bench", tmp_path / "t.yaml", "-n", 2, "--json", tmp_path / "r.json", timeout=180
    ).check()
    rows = read_run(tmp_path / "r.json").rows
    assert {row.wrong for row in rows} == {0}
    assert {row.method for row in rows if row.case == "methods"} == set(METHODS) - {
        "two-streams",
        "python-float",
    }
    assert len({row.dtype for row in rows if row.case == "types"}) == 5
    assert {row.collective for row in rows if row.case == "idle"} == set(COLLECTIVES)
    compared = {(row.arrays, *row.speedups) for row in rows if row.case == "turns"}
    assert compared == {("ordinary",), ("group.empty", "ordinary"), ("tensor", "ordinary")}


def test_a_wrong_tensor_is_noticed_with_and_without_out(small):
    pytest.importorskip("torch")
    small.write_text(
        small.read_text() + "arrays: [ordinary, tensor]\nmethod: [direct, new-result]\n"
    )
    out, fault = small.with_name("r.json"), "out[7] += type(x).__name__ == 'Tensor'"
    assert run_job(WITH_FAULT.format(fault), 2, "bench", small, "--json", out).returncode != 0
    wrong = [(r.arrays, r.method, r.bytes, r.wrong) for r in read_run(out).rows if r.wrong]
    assert wrong == [("tensor", "direct", 2048, 1), ("tensor", "new-result", 2048, 1)]


def test_without_pytorch_tensors_are_skipped_and_the_rest_runs(small):
    small.write_text(small.read_text() + "arrays: [ordinary, tensor]\nbaseline: ordinary\n")
    source = "import sys; sys.modules['torch'] = None\nfrom collectives.cli import main\nmain()"
    out = small.with_name("r.json")
    done = run_job(source, 2, "bench", small, "--json", out).check()
    assert done.stdout.count("# Skipped small: tensor arrays: PyTorch cannot be imported") == 1
    assert [row.arrays for row in read_run(out).rows] == ["ordinary"] * 2


def test_an_idle_rank_is_not_timed(everything):
    assert {row.slowest_rank for row in everything[1].rows if row.case == "idle"} <= {1, 2}


@pytest.mark.parametrize(
    "line",
    [
        "GPU contenders: torch: PyTorch's symmetric memory needs GPUs",
        "GPU contenders: bare-nccl: NCCL needs GPUs",
        "GPU contenders: nccl-window: NCCL needs GPUs",
        "new: auto, new-result: a new result is never in place",
        "plain: sweep: grids exist only on GPUs",
        "cold: all_reduce: graph timing needs the cuda back end",
        "tiny: all_gather: sizes under 48 B round down to nothing",
        "types: mpi: MPI has no portable sum of bfloat16",
        "large job: it runs only with -n 8",
    ],
)
def test_what_cannot_run_is_skipped_once_with_the_reason(everything, line):
    assert everything[0].count(f"# Skipped {line}") == 1


def test_the_log_is_plain_text_and_the_csv_has_the_rows(everything):
    log, results, table = everything
    assert "# plain: times as fast as mpi" in log
    assert "\x1b" not in log
    with table.open(newline="") as file:
        times = [float(line["time_us"]) for line in csv.DictReader(file)]
    assert times == [row.time_us for row in results.rows]


def test_the_default_benchmark_takes_nccl_tests_flags_under_plain_mpirun(tmp_path):
    command = "bench -b 64 -e 1K -f 16 -d half -o max -w 0 --iters 2 --backend host --json"
    run_job(["-m", "collectives"], 2, *command.split(), tmp_path / "r.json").check()
    rows = [row for row in read_run(tmp_path / "r.json").rows if row.collective == "all_reduce"]
    found = [(row.bytes, row.dtype, row.op, row.calls) for row in rows]
    assert found == [(64, "float16", "max", 2), (1024, "float16", "max", 2)]


def test_a_dump_s_collectives_run_at_their_shapes_on_as_many_ranks_as_it_needs(tmp_path):
    (tmp_path / "größe.hlo").write_text(DUMP)
    flags = ["--iters", 2, "--backend", "host", "--json", tmp_path / "r.json"]
    # The file's name is printed, even on a terminal that lacks its letters.
    run_cli("bench", tmp_path / "größe.hlo", *flags, env={"PYTHONIOENCODING": "ascii"}).check()
    rows = read_run(tmp_path / "r.json").rows
    assert [(row.collective, row.shape, row.ranks, row.wrong) for row in rows] == [
        ("all_reduce", "r1 float32[4,6] x2", 2, 0),
        ("reduce_scatter", "s float32[4,6] x1", 2, 0),
        ("permute", "p float32[4,3] x1", 4, 0),
        ("all_gather", "g float32[4,3] x1", 2, 0),
    ]


def test_a_wrong_element_on_one_rank_fails_the_run(small):
    out = small.with_name("r.json")
    done = run_job(WITH_FAULT.format("out[7] += 1"), 2, "bench", small, "--json", out)
    assert done.returncode != 0
    assert "# WRONG: 1 element of all_reduce, 2048 bytes" in done.stdout
    assert [row.wrong for row in read_run(out).rows] == [0, 1]


def test_a_run_that_dies_keeps_its_finished_rows(small):
    out = small.with_name("r.json")
    done = run_job(WITH_FAULT.format("os._exit(9)"), 2, "bench", small, "--json", out)
    assert done.returncode != 0
    results = read_run(out)
    assert ([row.bytes for row in results.rows], results.complete) == ([1024], False)


def test_a_size_that_cannot_fit_is_refused_once_before_anything_runs(small):
    out = small.with_name("r.json")
    out.write_text("earlier results")
    done = run_cli("bench", small, "-n", 2, "-e", "1024T", "--json", out)
    assert done.returncode != 0
    assert done.stderr.count("of host memory on each rank") == 1
    assert "time(us)" not in done.stdout
    assert out.read_text() == "earlier results"


def test_bad_input_gets_no_traceback_and_loses_nothing(small):
    done = run_cli("bench", small, "--json", small)
    assert (done.returncode, "would be overwritten" in done.stderr) == (1, True)
    small.write_text(small.read_text() + "dtpye: int8\n")
    done = run_cli("bench", small, "-n", 2)
    assert done.returncode != 0
    assert done.stderr == f"error: {small}:6: unknown key 'dtpye'; did you mean 'dtype'?\n"


def test_the_clash_with_nccl_tests_n_is_explained(small):
    done = run_job(["-m", "collectives"], 2, "bench", small, "-n", 20)
    assert done.returncode != 0
    assert "nccl-tests' -n is --iters here" in done.stderr


def test_tune_saves_a_profile_that_later_jobs_follow(small, tmp_path):
    path = tmp_path / "host-2-ranks-1-hosts.json"
    path.write_text("damaged")
    flags = ["-n", "2", "--backend", "host", "-c", "all_reduce", "-b", "4M", "-e", "4M"]
    done = run_cli("tune", *flags, env={"COLLECTIVES_PROFILE_DIR": str(tmp_path)}).check()
    assert done.stderr.startswith(f"warning: ignoring the tuning profile {path}")
    assert json.loads(path.read_text())["choices"][-1]["max_bytes"] == 4 << 20
    kept = {"COLLECTIVES_PROFILE_DIR": str(Path(__file__).with_name("format_1"))}
    run_cli("bench", small, "--json", tmp_path / "r.json", env=kept).check()
    assert [row.ran for row in read_run(tmp_path / "r.json").rows] == ["mpi", "shared-memory"]


@pytest.mark.gpu
def test_graphs_sweeps_and_contenders_on_a_gpu(tmp_path):
    (tmp_path / "gpu.yaml").write_text(
        "backend: cuda\ncollective: all_reduce\nsizes: 16K\nrounds: 1\ncalls: 2\n"
        "algorithm: [auto, sweep, nccl, mpi]\ntiming: [eager, graph]\nrotate: true\n"
    )
    run_cli("bench", tmp_path / "gpu.yaml", "-n", 2, "--json", tmp_path / "r.json").check()
    rows = {(row.timing, row.algorithm): row for row in read_run(tmp_path / "r.json").rows}
    assert len(rows) == 7  # A graph cannot capture MPI.
    assert rows["graph", "nccl"].ran == "nccl"
    assert rows["graph", "sweep"].blocks >= 1


@pytest.mark.gpu
def test_tensors_new_results_and_bare_nccl_on_a_gpu(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "gpu.yaml").write_text(
        "backend: cuda\nsizes: 1K\nrounds: 1\ncalls: 2\narrays: [ordinary, tensor]\n"
        "collective: all_reduce\nmethod: [direct, new-result]\ncases:\n"
        "  - name: others\n    algorithm: [bare-nccl, mpi]\n    timing: host\n"
        "    collective: [all_reduce, reduce, reduce_scatter, all_gather, broadcast]\n"
        "  - {name: torch, algorithm: torch}\n"
        "  - {name: ours, method: [new-result, device-window, copy-and-call]}\n"
        "  - {name: graph, algorithm: [auto, bare-nccl], timing: graph}\n"
    )
    run_cli("bench", tmp_path / "gpu.yaml", "-n", 2, "--json", tmp_path / "r.json").check()
    rows = read_run(tmp_path / "r.json").rows
    assert Counter(row.case for row in rows) == {"others": 40, "torch": 6, "ours": 6, "graph": 4}
