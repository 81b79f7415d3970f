"""`collectives perf` as real jobs."""

import json
import statistics

import pytest

from collectives.bench.nccl_tests import PROGRAMS
from collectives.reports.files import read_run
from tests.support.cli import invoke
from tests.support.jobs import run_cli, run_job

# Runs many command lines in one job, and saves what rank 0 prints for each.
MANY = """
    import contextlib, json, os, sys
    from pathlib import Path
    from collectives.bench.errors import ConfigError
    from collectives.bench.harness.job import Job
    from collectives.cli import app
    from collectives.api.group import Group
    from collectives_runtime.errors import CollectiveError

    all_reduce = Group.all_reduce

    def faulty(self, x, **options):
        out = all_reduce(self, x, **options)
        if self.rank == 1 and len(x) == 77:
            out[:3] += 1
        if len(x) == 99:
            raise ConfigError("cut short")
        return out

    Group.all_reduce = faulty
    Job.free_bytes_per_rank = lambda self: (1 << 20, 1 << 20)
    os.chdir(sys.argv[1])
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    for name, (line, variables) in json.loads(sys.argv[2]).items():
        os.environ.update(variables)
        with open(f"{name}.{rank}", "w") as log, contextlib.redirect_stdout(log):
            try:
                app(["perf", "-n", "2", "--backend", "host", *line.split()], standalone_mode=False)
            except CollectiveError as error:
                print("error:", error)
        for variable in variables:
            del os.environ[variable]
"""
LINES = {name: (f"{name} -b 2 -e 2K -f 32 -r 1 -g 1", {}) for name in PROGRAMS} | {
    "types": ("all_reduce -b 64 -e 64 -d all -o all", {}),
    "split": ("all_gather -b 1K -e 1K -a 3 -z 1 -c 0 -N 2", {"NCCL_TESTS_SPLIT": "MOD 2"}),
    "wrong": ("all_reduce -b 304 -e 308 -i 4 -c 2 -z 3", {}),
    "large": ("broadcast -b 1K -e 8G -f 4 -R 1 -z 2 -S 1", {"NCCL_TESTS_MIN_BW": "1e9"}),
    "graph": ("all_reduce -G 5", {}),
    "unwritable": ("all_reduce -b 8 -e 8 -J /proc/self/out.json", {}),
    "cut": ("all_reduce -b 392 -e 396 -i 4 -J cut.json", {}),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("perf")
    run_job(MANY, 2, folder, json.dumps(LINES), timeout=120).check()
    assert {path.read_text() for path in folder.glob("*.1")} == {""}
    return {name: folder / f"{name}.0" for name in LINES}


def table(text):
    return [line.split() for line in text.splitlines() if not line.startswith(("#", "error"))]


@pytest.mark.parametrize(
    ("collective", "count", "op", "root", "factor"),
    [
        ("all_reduce", 512, "sum", -1, 1),
        ("all_gather", 256, "none", -1, 0.5),
        ("reduce_scatter", 256, "sum", -1, 0.5),
        ("all_to_all", 256, "none", -1, 0.5),
        ("broadcast", 512, "none", 1, 1),
        ("reduce", 512, "sum", 1, 1),
        ("gather", 256, "none", 1, 0.5),
        ("scatter", 256, "none", 1, 0.5),
        ("sendrecv", 512, "sum", -1, 1),
    ],
)
def test_each_collective_has_nccl_tests_columns(logs, collective, count, op, root, factor):
    lines = table(logs[collective].read_text())
    assert [(line[0], line[8], line[12]) for line in lines] == [
        (size, "0", "0") for size in ("0", "64", "2048")
    ]
    assert lines[-1][1:5] == [str(count), "float", op, str(root)]
    for row in read_run(logs[collective]).rows:
        assert (row.collective, row.ranks) == (collective, 2)
        assert row.busbw == pytest.approx(factor * row.bytes / row.time_us / 1e3, 0.02, 0.01)


def test_all_leaves_out_only_the_averages_of_integers(logs):
    text = logs["types"].read_text()
    assert len(table(text)) == 12 * 5 - 6
    assert text.count("# Skipped: op 'avg' is not defined on") == 6
    assert "# Out of bounds values : 0 OK" in text


def test_a_split_job_names_its_groups_and_unchecked_rows_say_so(logs):
    text = logs["split"].read_text()
    assert "Rank  1 Group  1" in text and "# Ranks {1} averaged" in text
    assert [(line[1], line[8], line[12]) for line in table(text)] == [("256", "N/A", "N/A")] * 2


def test_wrong_elements_are_counted_and_fail_the_run(logs):
    text = logs["wrong"].read_text()
    assert [(line[8], line[12]) for line in table(text)] == [("0", "0"), ("3", "3")]
    assert "# Out of bounds values : 2 FAILED" in text and "error: wrong results" in text


def test_the_last_size_is_lowered_to_fit_and_a_low_average_fails(logs):
    text = logs["large"].read_text()
    assert "# Reducing maxBytes to 131072 due to memory limitation" in text
    assert [line[0] for line in table(text)] == ["1024", "4096", "16384", "65536"]
    assert "FAILED\n#\n" in text and "below NCCL_TESTS_MIN_BW" in text


def test_graphs_are_refused_on_cpus(logs):
    assert logs["graph"].read_text().startswith("error: perf: cannot honour -G")


def test_a_file_that_cannot_be_written_is_refused_before_the_table(logs):
    assert logs["unwritable"].read_text().startswith("error: cannot write /proc/self/out.json")


def test_a_table_that_is_cut_short_keeps_its_lines(logs):
    results = read_run(logs["cut"].with_suffix(".json"))
    assert ([row.bytes for row in results.rows], results.complete) == ([392, 392], False)


def test_it_starts_its_own_ranks_and_its_json_serves_both_kinds_of_reader(tmp_path):
    (tmp_path / "out.json").write_text("earlier results")
    line = "perf all_reduce -b 8 -e 8K -f 32 -g 3 -n 2 -J out.json --backend host"
    done = run_cli(*line.split(), cwd=tmp_path, env={"A_TOKEN": "secret"}).check()
    assert (tmp_path / "out.json").read_text() == "earlier results"
    saved = tmp_path / "out.json.0"
    document, rows = json.loads(saved.read_text()), read_run(saved).rows
    assert "secret" not in saved.read_text()
    assert [result["size"] for result in document["results"]] == [8, 256, 8192]
    assert document["results"][-1]["in_place"]["time"] == rows[-1].time_us
    assert rows[-1].time_us == pytest.approx(statistics.fmean(rows[-1].ranks_us.values()))
    assert rows[-1].busbw == pytest.approx(8192 * 4 / 3 / rows[-1].time_us / 1e3)
    assert f"# Avg bus bandwidth    : {statistics.fmean(r.busbw for r in rows):g} " in done.stdout
    (tmp_path / "out.log").write_text(done.stdout)
    comparison = invoke("compare", tmp_path / "out.log", saved)
    assert comparison.exit_code in (0, 3)  # 3 on a busy host
    assert comparison.output.count("collectives perf ->") == 6


@pytest.mark.gpu
def test_graph_replays_on_a_gpu():
    line = "perf all_gather -b 8 -e 1M -f 64 -g 2 -G 3 --backend cuda"
    lines = table(run_cli(*line.split()).check().stdout)
    assert [(line[0], line[8], line[12]) for line in lines] == [
        (size, "0", "0") for size in ("0", "512", "32768")
    ]
