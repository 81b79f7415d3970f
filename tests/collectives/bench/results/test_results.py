import csv
import json
import os
from dataclasses import replace

import numpy as np
import pytest

from collectives.bench.harness.machine import straggler_notes
from collectives.bench.harness.timing import Timing
from collectives.bench.results.schema import (
    Results,
    ResultsError,
    Row,
    Skip,
    save_csv,
    save_json,
)
from collectives.bench.results.summary import summarise, with_hidden_shares, with_speedups
from collectives.bench.runner import Output
from collectives.bench.tuning import choose, save_choices
from collectives.reports.files import read_run
from collectives_runtime.algorithms.profiles import Choice, load_profile, save_profile

LEAST = {
    "collective": "all_reduce",
    "bytes": 1024,
    "dtype": "float32",
    "algorithm": "auto",
    "ran": "one-shot",
    "time_us": 4,
    "algbw": 0.256,
    "busbw": 0.256,
    "wrong": 0,
}


def row(size=1024, **fields):
    return Row(**LEAST | {"bytes": size, "asked_bytes": size} | fields)


def test_results_survive_a_round_trip(tmp_path):
    results = Results({"ranks": 2}, [row(speedups={"mpi": 2.0})], [Skip("torch", "absent")])
    save_json(results, tmp_path / "r.json")
    assert read_run(tmp_path / "r.json") == results
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "latest.json").symlink_to("r.json")
    save_json(Results(rows=[row()]), tmp_path / "latest.json")
    assert read_run(tmp_path / "r.json").rows == [row()]


def test_a_folder_or_a_pipe_is_not_replaced_by_results(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ResultsError, match="name an ordinary file"):
            Output(json=path).check(inputs=[])


@pytest.mark.parametrize(("option", "save"), [("json", save_json), ("csv", save_csv)])
@pytest.mark.parametrize("name", ["mine.yaml", "module.txt"])
def test_results_replace_results_but_no_benchmark_or_dump(tmp_path, option, save, name):
    output = Output(**{option: tmp_path / name})
    save(Results(rows=[row()]), tmp_path / name)
    output.check(inputs=[])
    (tmp_path / name).write_text("{collective: all_reduce, sizes: 1K}")
    with pytest.raises(ResultsError, match="holds no results, and would be overwritten"):
        output.check(inputs=[])


def test_a_file_with_fewer_or_further_fields_opens(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"format": 1, "rows": [LEAST | {"later": 1}]}))
    assert read_run(tmp_path / "r.json").rows == [Row(**LEAST)]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "not an object with a format"),
        ({"format": 1}, "no list of rows"),
        ({"format": 2, "rows": []}, "its format is 2"),
        ({"format": 1, "rows": [{}]}, "row 1 has no collective"),
        ({"format": 1, "rows": [LEAST | {"time_us": "fast"}]}, "row 1 has time_us = 'fast'"),
        ({"format": 1, "rows": [LEAST | {"time_us": float("nan")}]}, "row 1 has time_us = nan"),
        ({"format": 1, "rows": [LEAST | {"speedups": {"mpi": "2x"}}]}, "row 1 has speedups"),
        ({"format": 1, "rows": [LEAST | {"time_us": 1e308}]}, r"time_us = 1e\+308, which is out"),
        ({"format": 1, "rows": [LEAST | {"time_us": 10**400}]}, "time_us = 1000.*out of range"),
        ({"format": 1, "rows": [LEAST | {"time_us": 5e-324}]}, "time_us = 5e-324"),
        ({"format": 1, "rows": [LEAST | {"bytes": 10**400}]}, "bytes = 1000.*out of range"),
        ({"format": 1, "rows": [LEAST | {"bytes": 1.5}]}, "bytes = 1.5"),
        ({"format": 1, "rows": [LEAST | {"wrong": -1}]}, "wrong = -1"),
        ({"format": 1, "rows": [], "complete": "false"}, "complete = 'false'"),
        ({"format": 1, "rows": [], "skipped": [{"what": "torch"}]}, "skip 1 has no reason"),
    ],
)
def test_other_json_is_refused(tmp_path, document, message):
    (tmp_path / "r.json").write_text(json.dumps(document))
    with pytest.raises(ResultsError, match=message):
        read_run(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "it is empty"),
        ('{"format": 1, "rows": [', "line 1, column 24, where it is cut off"),
        ('// a note\n{"format": 1}', "not valid JSON at line 1, column 1, at '// a note"),
        ("[" * 100_000, "deeper than 32 levels"),
        ('{"format": 1, "rows": [], "run": {"a": ' + "[" * 31 + "]" * 31 + "}}", "deeper than 32"),
    ],
    ids=["empty", "cut off", "comment", "beyond the parser", "beyond the limit"],
)
def test_damaged_json_gets_its_cause(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ResultsError, match=message):
        read_run(tmp_path / "r.json")


def test_whole_numbers_may_have_a_point(tmp_path):
    document = {"format": 1.0, "rows": [LEAST | {"bytes": 1024.0, "wrong": 0.0}]}
    (tmp_path / "r.json").write_text(json.dumps(document))
    (loaded,) = read_run(tmp_path / "r.json").rows
    assert loaded == Row(**LEAST) and type(loaded.bytes) is int


def test_text_stays_text_in_csv(tmp_path):
    save_csv(Results(rows=[row(case='=SUM(1,"2")'), row(case="größe\n\udce9")]), tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(newline="", encoding="utf-8") as file:
        assert [line["case"] for line in csv.DictReader(file)] == [
            '\'=SUM(1,"2")',
            "größe\n\\udce9",
        ]


def test_the_baseline_is_the_faster_variant_at_each_size():
    rows = [
        row(size, algorithm=algorithm, variant=variant, time_us=time)
        for size, times in {1024: (2, 4, 6), 2048: (1, 9, 8)}.items()
        for algorithm, variant, time in zip(
            ("auto", "torch", "torch"), (None, "a", "b"), times, strict=True
        )
    ]
    (line,) = summarise(with_speedups(rows, ["torch"]))
    assert (line.label, line.against, line.by_size) == ("auto", "torch", {"1 KiB": 2, "2 KiB": 8})
    assert line.mean == pytest.approx(4)


def test_a_ratio_needs_right_results_under_the_same_conditions():
    ours, theirs = row(), row(algorithm="mpi", time_us=8)
    assert with_speedups([ours, theirs], ["mpi"])[0].speedups == {"mpi": 2}
    for change in ({"rotate": True}, {"dtype": "int8"}, {"wrong": 1}):
        assert with_speedups([ours, replace(theirs, **change)], ["mpi"])[0].speedups == {}
        assert with_speedups([replace(ours, **change), theirs], ["mpi"])[0].speedups == {}


def test_a_collective_is_a_baseline_for_others_of_the_size_asked():
    rows = [row(op="sum"), row(collective="all_gather", bytes=1008, time_us=8)]
    assert with_speedups(rows, ["all_reduce"])[1].speedups == {"all_reduce": 0.5}


def test_a_kind_of_array_is_a_baseline_for_the_same_call_on_others():
    rows = [row(), row(arrays="tensor", time_us=8), row(arrays="tensor", method="new-result")]
    ratios = [each.speedups for each in with_speedups(rows, ["ordinary"])]
    assert ratios == [{}, {"ordinary": 0.5}, {}]


def test_a_row_takes_the_median_round_of_the_slowest_rank():
    rounds = np.array([[10, 10, 90, 10, 14], [9, 12, 9, 11, 9]], float)
    columns = Timing(20, [0, 5], rounds, np.array([[1, 2, 3], [4, 1, 1]], float)).columns()
    assert columns["rounds_us"] == [10, 12, 90, 11, 14]
    assert (columns["time_us"], columns["noise"]) == (12, 0.25)
    assert (columns["latency_us"], round(columns["tail_us"])) == (3, 4)
    assert (columns["slowest_rank"], columns["straggler"]) == (0, None)


def test_a_straggler_is_named():
    rounds = np.array([[10, 10, 10], [15, 16, 15], [10, 11, 10]], float)
    assert Timing(20, [0, 4, 7], rounds, np.empty((3, 0))).columns()["straggler"] == 4
    (note,) = straggler_notes([3e12, 1.5e12, 2.9e12, 3e12], ["a", "a", "b", "b"])
    assert "rank 1 on a" in note
    assert "50%" in note


def test_tuning_keeps_the_default_unless_it_clearly_loses():
    times = {16: (100, 99, 500), 64: (100, 80, 500), 256: (100, 90, 60), 1024: (100, 90, 60)}
    rows = []
    for size, (auto, swept, nccl) in times.items():
        rows += [
            row(size, time_us=auto),
            row(size, algorithm="sweep", ran="two-shot", blocks=4, threads=256, time_us=swept),
            row(size, algorithm="nccl", ran="nccl", time_us=nccl),
        ]
    assert choose(rows) == [
        Choice("all_reduce", 32, "auto"),
        Choice("all_reduce", 128, "two-shot@4x256"),
        Choice("all_reduce", 1024, "nccl"),
    ]


def test_a_tuned_limit_is_one_rank_s_input():
    rows = [row(4096, collective="all_gather", ranks=4)]
    assert choose(rows) == [Choice("all_gather", 1024, "auto")]


@pytest.mark.parametrize(
    ("overlapped", "share"),
    [({"time_us": 13}, 0.8), ({"time_us": 25}, 0.0), ({"time_us": 13, "wrong": 1}, None)],
)
def test_the_hidden_share_is_what_overlap_saves_of_the_call(overlapped, share):
    others = [row(time_us=10), row(time_us=21, method="serial"), row(time_us=1, algorithm="mpi")]
    rows = with_hidden_shares([*others, row(method="overlapped", **overlapped)])
    assert [each.hidden_share for each in rows] == [None, None, None, share]
    assert [line.mean for line in summarise(rows)] == [share] * (share is not None)


@pytest.mark.parametrize(("collective", "limit"), [("gather", 256), ("scatter", 1024)])
def test_a_profile_counts_the_input_of_a_rooted_call(collective, limit):
    assert choose([row(collective=collective, ranks=4)]) == [Choice(collective, limit, "auto")]


def test_tuning_does_not_replace_a_default_that_was_timed_on_a_busy_host():
    rows = [row(time_us=900, core_wait=0.5), row(algorithm="checked-mpi", ran="mpi")]
    assert [choice.algorithm for choice in choose(rows)] == ["auto"]


def test_times_from_a_busy_host_replace_no_entry_of_a_profile(monkeypatch, tmp_path):
    monkeypatch.setenv("COLLECTIVES_PROFILE_DIR", str(tmp_path))
    earlier = [Choice(name, 4096, "mpi") for name in ("all_reduce", "broadcast", "reduce")]
    save_profile("key", earlier)
    rows = [row(), row(4096, core_wait=0.5), row(collective="broadcast")]
    with pytest.raises(ResultsError, match="keeps its entries for all_reduce;"):
        save_choices("key", rows)
    assert {*load_profile("key").choices} == {*earlier[::2], Choice("broadcast", 1024, "auto")}
