"""Records are files that users hand us: old, cut, foreign, or with hostile text."""

import html.parser
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from collectives.inspection import terminal
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults import record_layout as layout
from tests.support.cli import invoke
from tests.support.inspection import inspect, write_job

#: Rank 1 is 50 ms late in ten steps, and then hangs until both are killed.
FORMAT_1 = Path(__file__).with_name("format_1")
SOUND = (FORMAT_1 / "rank1.record").read_bytes()


def changed(folder, change):
    """The stored job, after `change` has had rank 1's record."""
    shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)
    whole = np.frombuffer(bytearray(SOUND), layout.RECORD)
    change(whole[0])
    whole.tofile(folder / "rank1.record")


def write_all(folder):
    """Gives the text, the page and the trace."""
    page, trace = folder / "page.html", folder / "trace.json"
    text = invoke("inspect", folder, "--html", page, "--perfetto", trace).stdout
    return text, page.read_text(), json.loads(trace.read_text(), parse_constant=pytest.fail)


def test_format_1_still_opens():
    report = inspect(FORMAT_1)
    assert report["verdict"] == [
        "The job has died: rank 0 waited for rank 1 in all_reduce at train.py:9, after 4.28 s.",
        "Rank 0 fell silent first: killed, suspended, or holding the GIL.",
        "Communication takes 50% of 531 ms: 251 ms waiting for other ranks, and 17 ms in transfer.",
        "Rank 1 keeps rank 0 waiting in all_reduce at train.py:9: 502 ms in all, 50.2 ms a call.",
    ]
    (site,) = report["sites"]
    assert (site["source"], site["calls"], site["bytes"]) == ("/app/train.py:9", 10, 40960)
    assert [round(rank["caused_wait_s"], 2) for rank in report["ranks"]] == [0, 0.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (SOUND[:9], "is cut off: it has 9 bytes"),
        (SOUND[:-1], "is cut off"),
        (SOUND + b"\n", "is too long"),
        (b'{"format": 1}', "is not a rank's record"),
        (SOUND.replace(b"\n", b"\r\n"), "has been changed as if it were text"),
        (SOUND[:16] + b"\2" + SOUND[17:], "has format 2, and we read 1"),
        (SOUND.replace(b'"members"', b'"mambers"'), "is damaged"),
        (SOUND[:24] + b"\7" + SOUND[25:], "it is rank 7 of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    (path := tmp_path / "bad.record").write_bytes(content)
    with pytest.raises(ArgumentError, match=f"bad.record .*{message}"):
        inspect(path)
    shutil.copy(FORMAT_1 / "rank0.record", tmp_path)
    report = inspect(tmp_path)
    assert (report["missing_ranks"], report["awaited_ranks"]) == ([1], [1])
    assert message in report["remarks"][0]


def test_a_folder_without_records_says_so(tmp_path):
    with pytest.raises(ArgumentError, match=r"holds no \.record file"):
        inspect(tmp_path)
    with pytest.raises(ArgumentError, match="there is no folder"):
        inspect(tmp_path / "nowhere")


def test_the_latest_of_several_jobs_is_read(tmp_path):
    for name, size in (("20260101-1", 3), ("20260102-0", 2)):
        write_job(tmp_path, np.ones((size, 1)), name=name)
    report = inspect(tmp_path)
    assert (report["size"], "2 jobs" in report["remarks"][0]) == (2, True)
    assert len(inspect(report["remarks"][0].rpartition("give ")[2])["ranks"]) == 3


def test_a_note_that_a_kill_has_cut_off_is_passed_over(tmp_path):
    def cut(whole):
        whole["notes"][whole["header"]["notes_bytes"]] = ord("{")
        whole["header"]["notes_bytes"] += 100

    changed(tmp_path, cut)
    assert inspect(tmp_path)["verdict"] == inspect(FORMAT_1)["verdict"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_numbers_give_a_report(tmp_path, seed):
    def scramble(whole):
        rng, times = np.random.default_rng(seed), whole["times"]
        for part in (times["sites"][:2], times["recent"][:12]):
            words = part.view(np.uint64)
            chosen = rng.random(len(words)) < 0.4
            words[chosen] = rng.integers(2**64, size=chosen.sum(), dtype=np.uint64)
        field = ("started_on", "started_at", "alive_at", "quiet_since")[seed % 4]
        whole["header"][field] = rng.integers(-(2**63), 2**63)
        times["finished"] = 10 if seed % 3 else 2**64 - 1

    changed(tmp_path, scramble)
    assert "2 ranks on 1 host" in write_all(tmp_path)[0]
    assert len(inspect(tmp_path)["ranks"]) == 2


def test_text_stays_text(tmp_path):
    hostile = "</title></pre><script>'\"[red]\x1b[2J\u202e{{ 1 }}"

    def plant(whole):
        note = json.loads(whole["notes"][: whole["header"]["notes_bytes"]].tobytes())
        note |= dict.fromkeys(("collective", "description", "code"), hostile + "\ud800")
        notes = (
            f"{json.dumps(note | {'source': 'onload=1 <i>'})}\n{json.dumps({'failure': hostile})}\n"
        )
        whole["notes"][: len(notes)], whole["header"]["notes_bytes"] = (
            list(notes.encode()),
            len(notes),
        )
        whole["header"]["host"] = whole["stack"] = hostile.encode()

    changed(tmp_path, plant)
    text, page, trace = write_all(tmp_path)
    assert "\x1b" not in text + page
    assert text.count(r"[red]\x1b[2J\u202e") > 3
    tags, parser = set(), html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(page)
    assert "rect" in tags
    assert not tags & {"script", "i", "onload"}
    assert hostile in trace["traceEvents"][-1]["name"]
    assert inspect(tmp_path)["failure"] == hostile


def test_a_job_that_runs_on_after_a_caught_failure_is_not_stuck(tmp_path, monkeypatch):
    def fail(whole):
        start, note = whole["header"]["notes_bytes"], b'{"failure": "MismatchError"}\n'
        whole["notes"][start : start + len(note)] = list(note)
        whole["header"]["notes_bytes"] += len(note)

    changed(tmp_path, fail)
    monkeypatch.setattr("collectives.inspection.records._state", lambda *_: "running")
    (tmp_path / "rank0.record").unlink()
    assert inspect(tmp_path)["verdict"][0].startswith("Communication takes")


def test_watching_follows_a_job_until_it_ends(tmp_path, monkeypatch):
    changed(tmp_path, lambda whole: None)
    states = iter(["running"] * 4 + ["killed"] * 2)
    monkeypatch.setattr("collectives.inspection.records._state", lambda *_: next(states))
    monkeypatch.setattr(terminal, "_REFRESH_SECONDS", 0)
    lines = invoke("inspect", tmp_path, "--watch").stdout.splitlines()
    assert [line.partition(":")[0] for line in lines[:3]] == [
        *["The job is stuck"] * 2,
        "The job has died",
    ]
