"""Messages, uneven pieces, lists and overlap in `collectives bench`, as real MPI jobs."""

import pytest

from collectives.reports.files import read_run
from tests.support.cli import invoke
from tests.support.jobs import ROOT, run_bench, run_cli, run_job

QUICK = "backend: host\nrounds: 1\ncalls: 2\nsizes: 4000\n"
COUNTED = ["all_gather", "gather", "reduce_scatter", "scatter", "all_to_all"]
LISTED = ["all_reduce", "reduce_scatter", "all_gather", "broadcast"]
OTHERS = ["ragged_all_to_all", "sendrecv", "round_trip", "send"]
CASES = f"""\
{QUICK}
algorithm: [auto, mpi]
method: [direct, new-result]
cases:
  - {{name: messages, collective: {OTHERS}, baseline: mpi, replica_groups: [[2, 0]]}}
  - {{name: three, collective: {OTHERS}, in_place: [false, true], method: direct}}
  - name: counts
    collective: {[*COUNTED, "scan"]}
    counts: [even, uneven]
    method: [direct, new-result, device-window]
    baseline: even
    root: 1
  - {{name: empty, collective: {COUNTED}, counts: uneven, sizes: 48, arrays: group.empty}}
  - name: experts
    collective: [all_to_all, ragged_all_to_all]
    tokens: 2
    dtype: bfloat16
    baseline: all_to_all
  - name: lists
    collective: {[*LISTED, "gather"]}
    arrays: [ordinary, list of 7, list of 5000]
    in_place: [false, true]
    baseline: ordinary
  - name: overlap
    collective: [all_reduce, {", ".join(OTHERS)}]
    algorithm: auto
    method: overlapped
    replica_groups: [[2, 0]]
  - name: new counts
    collective: [all_to_all, gather]
    counts: [changing, exchanged]
    method: [direct, new-result, host-window]
  - name: halo
    collective: [sendrecv, all_reduce, all_gather]
    arrays: column
    in_place: [false, true]
    algorithm: [auto, mpi, bare-nccl]
  - name: waited
    collective: [sendrecv, barrier, all_reduce]
    method: [direct, non-blocking, two-streams]
    baseline: mpi
  - {{name: float, collective: all_reduce, sizes: [8, 16], dtype: double, method: python-float}}
"""
# Runs the command line with one element of each result changed on one rank.
WITH_FAULTS = """
    from collectives.cli import main
    from collectives.api.group import Group

    def spoil(name):
        right = getattr(Group, name)

        def wrong(self, *arguments, **options):
            result = right(self, *arguments, **options)
            if self.rank == 1 and isinstance(result, float):
                return result + 1
            if self.rank == 1:
                array = result[-1] if isinstance(result, list) else result
                array.view(f"u{array.itemsize}").flat[-1] ^= 1
            return result

        setattr(Group, name, wrong)

    for name in "all_reduce all_gather scatter all_to_all ragged_all_to_all exchange recv".split():
        spoil(name)
    main()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_bench(CASES, 3, tmp_path_factory.mktemp("more"))


def rows_of(run, case, **settings):
    rows = [row for row in read_run(run[1]).rows if row.case == case]
    return [row for row in rows if settings.items() <= row.series.items()]


@pytest.mark.parametrize(
    ("case", "settings", "collectives"),
    [
        ("messages", {"algorithm": "auto"}, OTHERS),
        ("messages", {"algorithm": "mpi"}, OTHERS),
        ("three", {"algorithm": "auto"}, OTHERS[:2]),
        ("three", {"algorithm": "auto", "in_place": True}, ["sendrecv"]),
        ("counts", {"counts": "uneven", "method": "device-window"}, COUNTED),
        ("counts", {"counts": "uneven", "algorithm": "mpi"}, COUNTED),
        ("empty", {}, COUNTED),
        ("lists", {"arrays": "list of 7", "method": "new-result"}, LISTED),
        ("lists", {"arrays": "list of 7", "in_place": True}, ["all_reduce", "broadcast"]),
        *(
            (case, {"algorithm": algorithm, **settings}, collectives)
            for algorithm in ("auto", "mpi")
            for case, settings, collectives in [
                ("new counts", {"counts": "changing", "method": "direct"}, ["all_to_all"]),
                ("new counts", {"counts": "exchanged", "method": "new-result"}, ["all_to_all"]),
                ("halo", {"in_place": False}, ["sendrecv", "all_reduce"]),
                ("waited", {"method": "direct"}, ["sendrecv", "barrier", "all_reduce"]),
                ("float", {"method": "python-float"}, ["all_reduce"]),
            ]
        ),
        ("waited", {"method": "non-blocking", "algorithm": "mpi"}, ["sendrecv"]),
        ("waited", {"method": "non-blocking"}, ["sendrecv", "barrier", "all_reduce"]),
        ("overlap", {"method": "overlapped"}, ["all_reduce", *OTHERS[:2], "send"]),
    ],
)
def test_each_call_is_measured_and_right(run, case, settings, collectives):
    found = {(row.collective, row.wrong) for row in rows_of(run, case, **settings)}
    assert found == {(collective, 0) for collective in collectives}


@pytest.mark.parametrize(
    ("case", "common", "key", "ours", "baseline"),
    [
        ("messages", {"collective": "round_trip"}, "algorithm", "auto", "mpi"),
        ("counts", {"collective": "gather", "algorithm": "auto"}, "counts", "uneven", "even"),
        ("waited", {"collective": "barrier"}, "algorithm", "auto", "mpi"),
        ("experts", {"algorithm": "auto"}, "collective", "ragged_all_to_all", "all_to_all"),
        (
            "lists",
            {"collective": "all_gather", "algorithm": "auto"},
            "arrays",
            "list of 7",
            "ordinary",
        ),
    ],
)
def test_each_is_compared_with_its_baseline(run, case, common, key, ours, baseline):
    (row,), (other,) = (
        rows_of(run, case, method="direct", in_place=False, **common, **{key: value})
        for value in (ours, baseline)
    )
    assert row.speedups == {baseline: pytest.approx(other.time_us / row.time_us)}
    assert f"# {case}: times as fast as {baseline}" in run[0]


def test_a_barrier_is_timed_once_whatever_the_sizes_and_claims_no_check(run):
    (row,) = rows_of(run, "waited", collective="barrier", method="direct", algorithm="auto")
    assert (row.bytes, row.asked_bytes, row.checked) == (0, None, False)


def test_overlap_brings_the_rows_that_its_share_needs(run):
    rows = rows_of(run, "overlap", collective="all_reduce")
    found = [(row.method, row.hidden_share is not None) for row in rows]
    assert found == [("direct", False), ("serial", False), ("overlapped", True)]
    assert "# overlap: share of the call hidden by work" in run[0]


@pytest.mark.parametrize(
    "line",
    [
        "three: round_trip: a round trip runs out of place, on an even number of ranks",
        "three: ragged_all_to_all: uneven pieces are not timed in place",
        "messages: auto, new-result: sendrecv is timed on whole arrays",
        "counts: scan: it takes no counts",
        "lists: mpi: it takes no lists",
        "lists: list of 7 arrays: only all_reduce, reduce_scatter",
        "lists: list of 5000 arrays: small sizes would leave some of the arrays empty",
        "new counts: gather: only all_to_all is timed with changing counts",
        "new counts: auto, host-window: windows are timed with counts that stay the same",
        "halo: column arrays: columns are for calls of even counts",
        "halo: bare-nccl: it takes no columns",
        "waited: auto, two-streams: streams exist only on GPUs",
        "float: auto, python-float: a Python float needs an all_reduce of one float64",
        "overlap: auto, overlapped: a round trip is made of blocking calls",
    ],
)
def test_what_cannot_run_is_skipped_once_with_the_reason(run, line):
    assert run[0].count(f"# Skipped {line}") == 1


def test_the_rows_can_be_reported_and_compared(run, tmp_path):
    page = tmp_path / "r.html"
    assert invoke("report", run[1], "-o", page).exit_code == 0
    comparison = invoke("compare", run[1], run[1])
    assert comparison.exit_code in (0, 3) and "uneven" in comparison.output  # 3 on a busy host
    for words in ("Hidden by work", "uneven counts", "list of 7 arrays"):
        assert words in page.read_text(encoding="utf-8")
    assert invoke("report", run[1], "-o", page, "--only", "counts=even").exit_code == 0
    assert "uneven counts" not in page.read_text(encoding="utf-8")


def test_one_wrong_element_is_noticed_in_each(tmp_path):
    (tmp_path / "f.yaml").write_text(
        f"{QUICK}cases:\n  - {{collective: {OTHERS}}}\n"
        "  - {collective: scatter, counts: uneven}\n"
        "  - {collective: all_gather, arrays: list of 7, method: [direct, new-result]}\n"
        "  - {collective: all_to_all, counts: [changing, exchanged]}\n"
        "  - {collective: sendrecv, arrays: column}\n"
        "  - {collective: all_reduce, sizes: 8, dtype: double, method: python-float}\n"
    )
    done = run_job(WITH_FAULTS, 2, "bench", tmp_path / "f.yaml", "--json", tmp_path / "r.json")
    assert done.returncode != 0
    assert [row.wrong for row in read_run(tmp_path / "r.json").rows] == [1] * 11


@pytest.mark.gpu
def test_graphs_and_contenders_on_a_gpu(tmp_path):
    (tmp_path / "gpu.yaml").write_text(
        "backend: cuda\nsizes: 16K\nrounds: 1\ncalls: 2\ntiming: [eager, graph]\ncases:\n"
        "  - {collective: all_reduce, arrays: list of 7, method: overlapped}\n"
        "  - {collective: [ragged_all_to_all, gather], counts: uneven, algorithm: [auto, mpi]}\n"
        "  - {collective: [sendrecv, round_trip], algorithm: [auto, bare-nccl], timing: eager}\n"
    )
    run_cli("bench", tmp_path / "gpu.yaml", "-n", 2, "--json", tmp_path / "r.json").check()
    assert [row.wrong for row in read_run(tmp_path / "r.json").rows] == [0] * 16


@pytest.mark.gpu
def test_two_streams_and_nccl_s_kernels_on_a_gpu(tmp_path):
    files = [ROOT / "configs" / name for name in ("two-streams.yaml", "beside-nccl.yaml")]
    flags = ["-e", "1K", "--iters", 4, "--json", tmp_path / "r.json"]
    run_cli("bench", *files, "-n", 2, *flags).check()
    rows = read_run(tmp_path / "r.json").rows
    found = {(row.algorithm, row.method) for row in rows}
    assert found >= {("auto", "two-streams"), ("bare-nccl", "direct")}
