"""Who is blamed, in made-up jobs whose lateness passes from rank to rank."""

import json

import numpy as np
import pytest

from tests.support.inspection import MadeUpJob, inspect


def blamed(job, folder):
    job.write(folder)
    return {site["source"]: site["late_ranks"] for site in inspect(folder)["sites"]}


def culprits(job, folder):
    return {rank for ranks in blamed(job, folder).values() for rank in ranks}


def speeds(size, *slow):
    return 1 + np.isin(range(size), slow)


def grid(job, paces, steps, width=2):
    """Tensor parallel in rows, and data parallel in columns."""
    rows = np.arange(len(paces)).reshape(-1, width)
    for _ in range(steps):
        for _ in range(3):
            job.work(0.02 * paces)
            job.meet("rows", *rows)
        job.meet("columns", *rows.T)
        job.meet("world", rows.ravel())


def pipeline(job, paces, steps, *, backward=True):
    stages = range(len(paces))
    for _ in range(steps):
        for order in [stages, stages[::-1]][: 1 + backward]:
            for stage in order:
                job.work(0.02 * paces * np.equal(stages, stage))
                if stage != order[-1]:
                    job.message(f"step {order.step}", stage, stage + order.step)
        if backward:
            job.meet("world", stages)


def stream(job, paces, steps):
    pipeline(job, paces, steps, backward=False)


@pytest.mark.parametrize("slow", [(), (0,), (3,), (5,)])
@pytest.mark.parametrize("shape", [grid, pipeline, stream])
def test_only_the_slow_rank_is_blamed(tmp_path, shape, slow):
    shape(job := MadeUpJob(6), speeds(6, *slow), 40)
    assert culprits(job, tmp_path) == set(slow)


@pytest.mark.parametrize(("size", "last"), [(2, 0), (2, 1), (3, 0), (3, 2)])
def test_an_uneven_start_makes_no_culprit_in_a_pipeline(tmp_path, size, last):
    (job := MadeUpJob(size)).work(0.3 * np.equal(range(size), last))
    pipeline(job, speeds(size), 30)
    assert culprits(job, tmp_path) == set()


@pytest.mark.parametrize("size", [2, 5])
def test_a_rank_that_starts_late_does_not_hide_a_slow_one(tmp_path, size):
    (job := MadeUpJob(size)).work(0.4 * np.equal(range(size), 0))
    for _ in range(10):
        job.work(0.02 * speeds(size, 1))
        job.meet("world", range(size))
    assert culprits(job, tmp_path) == {1}


@pytest.mark.parametrize(("size", "width"), [(4, 2), (6, 3), (12, 2), (12, 3)])
def test_work_that_varies_by_chance_makes_no_culprit(tmp_path, size, width):
    grid(job := MadeUpJob(size, jitter=0.3), speeds(size), 60, width)
    assert culprits(job, tmp_path) == set()


def test_a_wait_that_is_passed_on_is_charged_to_its_origin(tmp_path):
    job = MadeUpJob(3, jitter=0)
    for _ in range(10):
        job.work([0.1, 0, 0])
        job.meet("a.py:1", [0, 1])
        job.meet("a.py:2", [1, 2])
    job.write(tmp_path)
    report = inspect(tmp_path)
    caused = [rank["caused_wait_s"] for rank in report["ranks"]]
    assert caused == pytest.approx([2, 0, 0], abs=0.01)
    relayed = "Rank 0 keeps rank 2 waiting in all_reduce at a.py:2, by way of other ranks"
    assert relayed in " ".join(report["verdict"])


@pytest.mark.parametrize("steps_since", [0, 450])
def test_a_rank_that_mostly_waits_is_still_blamed_for_its_checkpoint(tmp_path, steps_since):
    grid(job := MadeUpJob(4), speeds(4, 1), 100)
    job.work([3, 0, 0, 0])
    job.meet("saved", range(4))
    grid(job, speeds(4, 1), steps_since)
    found = blamed(job, tmp_path)
    assert (found["saved"], found["rows"]) == ([0], [1])


def test_nobody_is_blamed_for_a_slow_rank_without_a_record(tmp_path):
    grid(job := MadeUpJob(6), speeds(6, 3), 40)
    del job.calls[3]
    assert culprits(job, tmp_path) == set()


def test_a_slow_host_s_ranks_are_named_together(tmp_path):
    job = MadeUpJob(8)
    for _ in range(40):
        job.work(0.02 * speeds(8, 4, 5, 6))
        job.meet("world", range(8))
    assert blamed(job, tmp_path) == {"world": [4, 5, 6]}
    assert inspect(tmp_path)["verdict"][1].startswith("Ranks 4, 5, 6 keep ranks 0, 1, 2, 3, 7 ")


def test_the_trace_shows_the_waits_of_messages(tmp_path):
    stream(job := MadeUpJob(2, jitter=0), speeds(2, 0), 5)
    job.write(tmp_path)
    inspect(tmp_path, "--perfetto", trace := tmp_path / "trace.json")
    events = json.loads(trace.read_text())["traceEvents"]
    waits = [event["dur"] for event in events if event.get("cat") == "wait"]
    assert waits == pytest.approx([4e4, *[2e4] * 4], rel=0.01)


def ends(folder, job, **endings):
    job.write(folder, **endings)
    report = inspect(folder)
    return report["awaited_ranks"], " ".join(report["verdict"])


@pytest.fixture
def waiting_for_rank_2():
    job = MadeUpJob(3)
    job.meet("a.py:1", range(3))
    job.begin("a.py:2", range(3), on=[0, 1])
    return job


@pytest.mark.parametrize(
    ("lives", "culprit", "is_told"),
    [
        ([0.5, 0.1, 0.5], 1, True),
        ([0.5, 0.45, 0.5], 2, False),
        ([0.5, 0.5, 5], 2, False),
        ([9, 8, 9], 2, True),
    ],
)
def test_the_rank_that_died_first_is_blamed_unless_it_had_long_waited(
    tmp_path, waiting_for_rank_2, lives, culprit, is_told
):
    awaited, verdict = ends(tmp_path, waiting_for_rank_2, lives=lives)
    assert (awaited, "Rank 1 fell silent first" in verdict) == ([culprit], is_told)


def test_a_file_that_is_written_late_is_no_early_death(tmp_path, waiting_for_rank_2):
    late = {"lives": [0.5, 0.2, 0.5], "notes": {1: {"lag_s": 0.25}}}
    assert ends(tmp_path, waiting_for_rank_2, **late)[0] == [2]


def test_a_rank_that_raised_is_blamed(tmp_path, waiting_for_rank_2):
    notes = {0: {"raised": "KeyError: 1", "a key of a later release": []}}
    awaited, verdict = ends(tmp_path, waiting_for_rank_2, lives=[0.5] * 3, notes=notes)
    assert (awaited, "Rank 0 raised KeyError: 1." in verdict) == ([0], True)


@pytest.mark.parametrize("life", [0.1, 5])
def test_a_rank_whose_call_has_failed_is_not_blamed_for_the_next_group_s_wait(tmp_path, life):
    (job := MadeUpJob(3)).meet("a.py:1", range(3))
    job.begin("a.py:2", [1, 2], on=[1], has_failed=True)
    job.begin("a.py:3", [0, 1], on=[0])
    notes = {1: {"failure": "CollectiveTimeout"}}
    awaited, verdict = ends(tmp_path, job, lives=[life] * 3, notes=notes)
    assert (awaited, "ranks 0, 1 waited for rank 2" in verdict) == ([2], True)
    assert "from outside" not in verdict


@pytest.mark.parametrize(
    ("lives", "is_doubted"), [([0.1] * 3, True), ([5] * 3, False), ([0.5, 0.5, 0.1], False)]
)
def test_a_job_that_is_killed_as_it_moves_is_not_told_as_a_hang(
    tmp_path, waiting_for_rank_2, lives, is_doubted
):
    verdict = ends(tmp_path, waiting_for_rank_2, lives=lives)[1]
    assert ("ended from outside" in verdict) == is_doubted


def test_a_suspended_rank_does_not_count_as_moving(tmp_path, monkeypatch, waiting_for_rank_2):
    monkeypatch.setattr("collectives.inspection.records._state", lambda *_: "running")
    verdict = ends(tmp_path, waiting_for_rank_2, lives=[4, 4, 0.1])[1]
    assert verdict.startswith("The job is stuck: ranks 0, 1 wait for rank 2")


def test_a_rank_that_froze_in_a_call_is_blamed(tmp_path, monkeypatch):
    monkeypatch.setattr("collectives.inspection.records._state", lambda *_: "running")
    (job := MadeUpJob(3)).begin("a.py:1", range(3), on=range(3))
    awaited, verdict = ends(tmp_path, job, lives=[20, 0.1, 20])
    assert (awaited, "The job is stuck: ranks 0, 2 wait for rank 1" in verdict) == ([1], True)


@pytest.mark.parametrize(("movers", "opening"), [([0, 1], "Communication"), ([1], "Part of the")])
def test_a_job_that_moves_is_not_called_stuck(tmp_path, monkeypatch, movers, opening):
    monkeypatch.setattr("collectives.inspection.records._state", lambda *_: "running")
    (job := MadeUpJob(2)).begin("a.py:1", range(2), on=[0])
    job.work(5)
    job.meet("a.py:2", movers)
    assert ends(tmp_path, job, lives=[0.1, 0.1])[1].startswith(opening)
