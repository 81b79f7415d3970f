"""Floors in a benchmark's file, and the verdict against them."""

from dataclasses import replace

import pytest

from collectives.bench.acceptance import judge, with_floor
from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.bench.results.display import Display
from collectives.bench.results.schema import Row
from collectives.reports.files import read_run
from tests.support.jobs import run_cli

HOSTS = ["a", "a", "b", "b"]
CASE = "name: c\ncollective: all_reduce\nsizes: [1K, 1M]\nalgorithm: [auto, mpi]\nbaseline: mpi\n"


@pytest.fixture
def read(tmp_path):
    def read(floors, more=""):
        (tmp_path / "c.yaml").write_text(f"{CASE}min_busbw: {floors}\n{more}")
        return read_benchmarks(tmp_path / "c.yaml", Overrides())

    return read


def row(size, busbw, **fields):
    usual = {"case": "c", "collective": "all_reduce", "dtype": "float32", "algorithm": "auto"}
    usual |= {"ran": "x", "time_us": 1.0, "algbw": busbw, "wrong": 0, "slowest_rank": 1}
    return Row(bytes=size, busbw=busbw, **usual | fields)


def verdict_on(benchmarks, *rows):
    return judge([with_floor(each, benchmarks[0]) for each in rows], benchmarks, HOSTS)


def test_a_floor_holds_from_its_size_to_the_next_and_not_for_the_baseline(read):
    (benchmark,) = read("{1 MiB: 20 GB/s, 4K: 0.5}")
    sizes = (1024, 4096, 65536, 1 << 20, 1 << 30)
    assert [with_floor(row(n, 1), benchmark).min_busbw for n in sizes] == [None, 0.5, 0.5, 20, 20]
    assert with_floor(row(4096, 1, algorithm="mpi"), benchmark).min_busbw is None
    assert with_floor(row(8, 1), read("3")[0]).min_busbw == 3


@pytest.mark.parametrize(
    ("floors", "message"),
    [
        ("400 Gb/s", "c.yaml:6: min_busbw: '400 Gb/s' is not a bandwidth"),
        ("1,5", "'1,5' is not a bandwidth"),
        ("-1", "not a bandwidth"),
        ("nan", "not a bandwidth"),
        ("[1, 2]", "expected one value"),
        ("{}", "the mapping is empty"),
        ("{large: 1}", "'large' is not a size"),
        ("{1M: 1, 1MiB: 2}", "1 MiB has a floor already"),
        ("{1M: 1,5}", "the value is missing"),
    ],
)
def test_a_bad_floor_is_refused_with_its_line(read, floors, message):
    with pytest.raises(ConfigError, match=message):
        read(floors)


def test_the_slowest_group_and_its_slowest_rank_are_named(read, capsys):
    def pairs(size, first, second):
        by_rank = {"0": 1.0, "1": 9.0, "2": 3.0, "3": 2.0}
        return row(size, 0, busbw_by_group={"{0,1}": first, "{3,2}": second}, ranks_us=by_rank)

    verdict = verdict_on(read("{1K: 1, 1M: 10}"), pairs(1024, 2, 2), pairs(1 << 20, 12, 8))
    Display(1, active=True, progress=False).pronounce(verdict)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[3:5] == ["auto 1 MiB {0,1} 12.000 10 1 pass", "auto 1 MiB {3,2} 8.000 10 2 fail"]
    assert lines[6].startswith("# Slowest: group {3,2}, and in it rank 2 on b, with 8 GB/s")
    assert lines[-1] == "# Verdict: FAIL. Below the floor: 1 of 2 measurements."


def test_ranks_that_no_group_holds_are_pointed_out(read):
    pair = row(1024, 2, busbw_by_group={"{1,0}": 2}, ranks_us={"0": 1.0, "1": 1.0})
    assert (
        "leave out 2 of 4 ranks, the first being rank 2" in verdict_on(read("1"), pair).remarks[0]
    )
    assert len(verdict_on(read("1"), row(1024, 2)).remarks) == 1


def test_only_right_results_that_were_measured_pass(read):
    fast = row(1 << 20, 10)
    assert verdict_on(read("10"), fast).word == "PASS"
    assert verdict_on(read("10"), replace(fast, wrong=1)).word == "FAIL"
    assert verdict_on(read("10"), replace(fast, algorithm="mpi")).word == "FAIL"
    assert verdict_on(read("{1G: 1}"), fast).word == "FAIL"
    assert verdict_on(read("10", "ranks: 8")).failures == ["No case with a floor runs on 4 ranks."]
    assert "1 GiB was not put to the test" in verdict_on(read("{1M: 1, 1G: 9}"), fast).remarks[0]


def test_a_job_ends_with_the_verdict_and_fails_below_a_floor(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "backend: host\ncollective: broadcast\nsizes: 4K\nrounds: 1\ncalls: 2\ntiming: rewritten\n"
        "cases:\n"
        "  - {name: low, min_busbw: 0, arrays: [ordinary, list of 3], algorithm: [auto, mpi]}\n"
        "  - {name: high, min_busbw: 1e9, replica_groups: [[2], [1, 0]]}\n"
    )
    done = run_cli("bench", tmp_path / "a.yaml", "--json", tmp_path / "r.json")
    assert done.returncode == 1
    assert "# Verdict: FAIL. Below the floor: 1 of " in done.stdout
    results = read_run(tmp_path / "r.json")
    assert (results.run["verdict"], {row.wrong for row in results.rows}) == ("FAIL", {0})
    last = results.rows[-1]
    times = {"{2}": last.ranks_us["2"], "{1,0}": max(last.ranks_us["0"], last.ranks_us["1"])}
    expected = {group: 4096 / time_us / 1e3 for group, time_us in times.items()}
    assert last.busbw_by_group == pytest.approx(expected, rel=1e-2)
