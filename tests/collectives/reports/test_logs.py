"""Logs of nccl-tests in `compare` and `report`. The logs and their figures are made up."""

import json
import os
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from collectives.bench.results.caveats import busy_caveats
from collectives.bench.results.schema import Results, ResultsError
from collectives.reports.files import read_run
from collectives_runtime.errors import ArgumentError
from tests.support.cli import invoke

OPENING = """\
# nThread 1 nGpus 1 minBytes 1 maxBytes 1048576 step: 1024(factor) warmup iters: 5 iters: 40 \
agg iters: 1 validation: 1 graph: 0
#
# Using devices
#  Rank  0 Group  0 Pid    411 on     7node device  0 [0000:1b:00] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid    412 on     7node device  1 [0000:43:00] NVIDIA H100 80GB HBM3
#
"""
COLUMNS = """\
#                                                  out-of-place                 in-place
#    size   count   type  redop  root   time  algbw  busbw #wrong   time  algbw  busbw #wrong
#     (B) (elements)                    (us) (GB/s) (GB/s)          (us) (GB/s) (GB/s)
"""
ROWS = """\
        0       0  float    sum    -1   0.20   0.00   0.00      0   0.10   0.00   0.00      0
     1024     256  float    sum    -1  10.00   0.10   0.10      0   8.00   0.13   0.13      0
  1048576  262144  float    sum    -1  40.00  26.21  26.21      0  32.00  32.77  32.77      0
"""
CLOSING = "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 9.868 \n#\n"
LOG = OPENING + COLUMNS + ROWS + CLOSING
DEBUG = "7node:411:411 [0] NCCL INFO 1024 Bytes -> Algo 1 proto 2 time 5 0.10 0.10 0\n"
OLD_COLUMNS = "#  size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error\n"
OLDEST_COLUMNS = "#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
IN_MILLISECONDS = """\
     1024     256  float    sum  0.010   0.10   0.10  1e-07  0.008   0.13   0.13  1e-07
  1048576  262144  float    sum  0.040  26.21  26.21  1e-07  0.032  32.77  32.77  1e-07
"""


def prefixed(prefix, text=LOG):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def interrupted(between):
    """nccl-tests prints a row's settings, and then each placement once it is measured."""
    return re.sub(r"(-1|(?<=[ ])0(?=  +\d+\.))", lambda cell: cell[0] + between, ROWS)


@pytest.fixture
def save(tmp_path):
    def save(content, name="run.log"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def test_a_line_gives_a_row_for_each_placement(save):
    results = read_run(save(LOG))
    figures = [(r.bytes, r.in_place, r.time_us, r.busbw) for r in results.rows]
    assert figures == [
        (1024, False, 10, 0.1),
        (1024, True, 8, 0.13),
        (1 << 20, False, 40, 26.21),
        (1 << 20, True, 32, 32.77),
    ]
    settings = {(r.collective, r.dtype, r.op, r.root, r.ranks, r.calls) for r in results.rows}
    assert settings == {("all_reduce", "float32", "sum", None, 2, 40)}
    assert (results.run["device"], results.complete) == ("NVIDIA H100 80GB HBM3", True)


SAME_LOG = {
    "crlf": LOG.replace("\n", "\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "bom": LOG.encode("utf-8-sig"),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": ("Größe\n" + LOG.replace("  ", " \xa0")).encode("latin-1"),
    "tabs": re.sub(" {2,}", "\t", LOG),
    "colours": prefixed("\x1b[0;32m"),
    "no hashes": LOG.replace("# ", "  "),
    "fenced": f"Here it is:\n```\n{textwrap.indent(LOG, '> ')}```",
    "mpirun": prefixed("[1,0]<stdout>:"),
    "srun": prefixed(" 0: "),
    "kubectl": prefixed("[pod/launcher/main] 2031-02-03T04:05:06.789Z "),
    "after a failed start": OPENING.replace("Rank  1", "Rank 15") + "Test NCCL failure\n" + LOG,
    "debug lines": prefixed(DEBUG),
    "debug in rows": LOG.replace(ROWS, interrupted(DEBUG * 2)),
    "mpirun, debug in rows": prefixed(
        "[1,0]<stdout>:", LOG.replace(ROWS, interrupted("[1,1]<stdout>:" + DEBUG))
    ),
    "srun, debug in rows": prefixed("0: ", LOG.replace(ROWS, interrupted(DEBUG))),
    "warning in rows": LOG.replace(ROWS, interrupted(f"\n{DEBUG}retrying port 1\n")),
    "wrapped": LOG.replace(ROWS, re.sub(r"(?m)^(.{52,}?) ", "\\1\n", ROWS)),
    "-S": LOG.replace(ROWS, ROWS.replace("\n", "  2031-02-03 04:05:06\n")),
    "-I": OPENING
    + COLUMNS.replace("#wrong", "#wrong i_min i_max")
    + re.sub(r"(\.\d\d +0)(?=\s)", r"\1 7.0 9.0", ROWS)
    + CLOSING,
    "milliseconds": re.sub(r"Group  0 Pid +\d+", "", OPENING)
    + OLDEST_COLUMNS
    + IN_MILLISECONDS
    + CLOSING,
    "milliseconds, other heading": OPENING + OLD_COLUMNS + IN_MILLISECONDS + CLOSING,
    "old layout": OPENING.replace("Group  0 ", "")
    + OLD_COLUMNS
    + re.sub(r"(\.\d\d +)0(?=\s)", r"\g<1>2e-07", ROWS.replace("-1", ""))
    + CLOSING,
}


@pytest.mark.parametrize("form", SAME_LOG)
def test_a_log_reads_alike_however_it_was_made_and_saved(save, form):
    assert read_run(save(SAME_LOG[form], "other.txt")) == read_run(save(LOG))


@pytest.mark.parametrize(
    ("cells", "name", "collective"),
    [
        ("4096 1024 float max -1 2 2.05 2.05 0 2 2.05 2.05 0", "a", "all_reduce"),
        ("4096 1024 float sum -1 2 2.05 2.05 0 2 2.05 2.05 N/A", "a", "sendrecv"),
        ("4096 1024 float sum 1 2 2.05 2.05 0 2 2.05 2.05 0", "a", "reduce"),
        ("4096 512 float sum -1 2 2.05 1.02 0 2 2.05 1.02 0", "all_reduce", "reduce_scatter"),
        ("4096 1024 float none 0 2 2.05 2.05 0 2 2.05 2.05 0", "a", "broadcast"),
        ("4096 1024 half none -1 2 2.05 1.02 0 2 2.05 1.02 0", "a", "all_gather"),
        ("4096 512 float none -1 2 2.05 1.02 0 2 2.05 1.02 N/A", "a", "all_to_all"),
        ("4096 512 float none -1 2 2.05 1.02 N/A 2 2.05 1.02 N/A", "AllToAll-8", "all_to_all"),
        ("4096 512 float none 0 2 2.05 1.02 0 2 2.05 1.02 0", "scatter", "scatter"),
    ],
)
def test_the_collective_is_told_from_the_table_and_then_the_name(save, cells, name, collective):
    results = read_run(save(f"{OPENING}{COLUMNS}{cells}\n{CLOSING}", f"{name}.log"))
    assert {row.collective for row in results.rows} == {collective}


def test_a_table_that_fits_two_collectives_is_not_guessed(save):
    text = f"{OPENING}{COLUMNS}4096 512 float none 0 2 2.05 1.02 0 2 2.05 1.02 0\n{CLOSING}"
    with pytest.raises(ResultsError, match="gather or scatter; say which with --collective"):
        read_run(save(text))
    assert "scatter" in invoke("compare", save(text), save(text), "--collective", "scatter").output
    runs = f"$ ./gather_perf -g 2\n{text}# Collective test starting: scatter_perf\n{text}"
    assert [row.collective for row in read_run(save(runs)).rows[::2]] == ["gather", "scatter"]


def test_a_split_job_s_table_is_about_one_group(save):
    more = "#  Rank  2 Group  1 Pid 5 on b device 0 [0x1b] NVIDIA H100 80GB HBM3\n"
    assert {r.ranks for r in read_run(save(OPENING + more + COLUMNS + ROWS)).rows} == {2}


@pytest.mark.parametrize("opening", ["", OPENING + "# ...\n"], ids=["no list", "cut short"])
@pytest.mark.parametrize(
    ("cells", "ranks"),
    [
        ("1048576 262144 float sum -1 40 26.21 49.15 0 40 26.21 49.15 0", 16),
        ("1048576 262144 float sum 40 26.21 49.15 2e-07 40 26.21 49.15 2e-07", 16),
        ("1048576 262144 float sum -1 999 1.05 2.08 0 999 1.05 2.08 0", None),
        ("1048576 16384 float none -1 40 26.21 24.58 0 40 26.21 24.58 0", 16),
        ("1048576 16384 float 40 26.21 24.58 0e+00 40 26.21 24.58 0e+00", 16),
    ],
)
def test_an_excerpt_has_the_ranks_that_its_figures_imply(save, opening, cells, ranks):
    rows = read_run(save(f"{opening}{cells}\n{CLOSING}"), "all_reduce").rows
    assert [(row.ranks, row.root, row.wrong) for row in rows] == [(ranks, None, 0)] * 2


def test_a_failure_in_rows_that_were_left_out_is_pointed_out(save):
    log = save(LOG.replace("0 OK", "3 FAILED"))
    assert "ends with FAILED" in read_run(log).run["notes"][-1]
    assert invoke("compare", log, log).exit_code == 1


@pytest.mark.parametrize("wrong_time", ["4.00", "400.00", "0.04"])
def test_a_row_whose_time_does_not_fit_its_bandwidth_is_left_out(save, wrong_time):
    results = read_run(save(LOG.replace("40.00", wrong_time)))
    assert [row.time_us for row in results.rows] == [10, 8]
    assert "Rows that cannot be read: 1, from line 12 on." in results.run["notes"]


def test_the_heading_gives_the_unit_where_the_bandwidths_are_too_small_to(save):
    row = "8 2 float sum 1.500 0.00 0.00 0e+00 1.500 0.00 0.00 0e+00\n"
    times = [
        read_run(save(OPENING + heading + row), "all_reduce").rows[0].time_us
        for heading in (OLDEST_COLUMNS, OLD_COLUMNS)
    ]
    assert times == [1500, 1.5]


def test_wrong_results_in_either_layout_fail_a_comparison(save):
    failed = CLOSING.replace("0 OK", "1 FAILED")
    new = LOG.replace("32.77      0", "32.77  1e+06").replace(CLOSING, failed)
    old = SAME_LOG["old layout"].replace("32.77      2e-07", "32.77 4e+01").replace(CLOSING, failed)
    assert [row.wrong for row in read_run(save(new)).rows] == [0, 0, 0, 10**6]
    assert [row.wrong for row in read_run(save(old)).rows] == [0, 0, 0, 1]
    assert invoke("compare", save(LOG, "good.log"), save(old)).exit_code == 1


@pytest.mark.parametrize("rest", ["", "\n 7 7 7 7 7 7 7 7\n", " nan 1 1 0 1 1 1 0\n"])
def test_a_row_that_is_cut_off_is_pointed_out_and_not_made_up(save, rest):
    results = read_run(save(f"{OPENING}{COLUMNS}{ROWS} 2097152 524288 float sum -1{rest}"))
    assert (len(results.rows), results.complete) == (4, False)
    assert "Rows that cannot be read: 1, from line 13 on." in results.run["notes"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a results file, nor a log"),
        (OPENING + "Test NCCL failure\n", "no row of the table"),
        (
            f"{COLUMNS}8 2 float sum -1 3",
            "no row of its table is whole, .*; the first starts on line 4",
        ),
        (f"# Collective test starting: hypercube_perf\n{LOG}", "a log of hypercube_perf"),
        ('{"results": [], "config": 3}', "not as nccl-tests writes it"),
        ("x" * 5000, "the limit is 4 KiB"),
    ],
    ids=range(6),
)
def test_what_is_no_usable_log_is_refused_with_the_cause(save, monkeypatch, text, message):
    monkeypatch.setattr("collectives.reports.files.MOST_BYTES", 4096)
    with pytest.raises(ResultsError, match=message):
        read_run(save(text))


def test_the_json_of_nccl_tests_reads_like_its_log(save):
    def placement(row):
        return {"time": row.time_us, "alg_bw": row.algbw, "bus_bw": row.busbw, "nwrong": 0.0}

    rows = read_run(save(LOG)).rows
    results = [
        {"size": out.bytes, "count": out.count, "type": "float", "redop": "sum", "root": "    -1"}
        | {"out_of_place": placement(out), "in_place": placement(within)}
        for out, within in (rows[:2], rows[2:])
    ]
    device = {"rank": 0, "group": 0, "hostname": "7node", "device_info": "H100"}
    config = {"nthreads": 1, "ngpus": 2, "iterations": 40, "graph": 0, "devices": [device]}
    document = {"args": ["./all_reduce_perf"], "config": config, "results": results}
    assert read_run(save(json.dumps(document), "nccl.json")).rows == rows


@pytest.fixture
def ours(results_file):
    usual = {"case": "mine", "op": "sum", "timing": "rewritten"}
    rows = [
        usual | {"algorithm": name, "bytes": size, "time_us": time_us}
        for size, times in ((1024, (99, 5)), (1 << 20, (99, 80)))
        for name, time_us in zip(("mpi", "auto"), times, strict=True)
    ]
    return results_file("ours", *rows, mpi="MPICH", device="NVIDIA H100 80GB HBM3")


def test_a_log_is_compared_with_our_own_choice_in_either_order(save, ours):
    result = invoke("compare", save(LOG), ours)
    lines = [line.split() for line in result.output.splitlines() if "nccl-tests ->" in line]
    assert [(cells[0], cells[5], cells[7]) for cells in lines] == [
        ("auto", "-50.0%", "faster"),
        ("auto", "+100.0%", "slower"),
    ]
    assert result.exit_code == 1
    assert "differ in timing: eager timing, then input rewritten" in result.output
    assert "differ in mpi" not in result.output
    assert "Slower beyond the noise: 1 of 2" in invoke("compare", ours, save(LOG)).output


def test_a_log_of_another_job_size_is_refused_with_both_sizes(save, ours):
    with pytest.raises(ArgumentError, match=r"on 8 ranks, and the new one .* on 2 ranks"):
        invoke("compare", save(LOG.replace("Rank  1", "Rank  7")), ours)


def test_a_report_draws_a_log_on_our_chart_and_its_text_stays_text(save, ours, tmp_path):
    log = save(LOG.replace("NVIDIA", "<script>"), "nccl.log")
    invoke("report", log, ours, "-o", tmp_path / "r.html", "--only", "in_place=false")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count('<ul class="legend">') == 1
    assert "nccl-tests (eager timing) [nccl]" in page and "auto [ours]" in page
    assert "<script>" not in page


def test_a_report_does_not_replace_the_log_that_it_reads(save):
    log = save(f"<pre>{LOG}</pre>", "report.html")
    with pytest.raises(ArgumentError, match="is an input too"):
        invoke("report", log, "-o", log)


def test_a_log_or_results_may_come_through_a_pipe(save, ours):
    for path in (save(LOG), ours):
        reading, writing = os.pipe()
        with open(reading, "rb"):
            with open(writing, "wb") as pipe:
                pipe.write(path.read_bytes())
            assert read_run(Path(f"/dev/fd/{reading}")) == read_run(path)


def test_a_gain_over_the_log_of_a_busy_host_is_not_called_faster(save, ours):
    (warning,) = busy_caveats(Results(rows=[replace(read_run(ours).rows[0], core_wait=0.9)]))
    log = f"# collectives perf 1, host back end\n{LOG}".replace(
        CLOSING, f"# Note: {warning}\n{CLOSING}"
    )
    lines = invoke("compare", save(log), ours).output.splitlines()
    assert [line.split()[7] for line in lines if "perf ->" in line] == ["noisy", "slower"]
