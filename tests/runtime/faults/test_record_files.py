"""A rank's record on disk: when it stays, and that no disk can fail the job."""

import json
import os
import re
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

from collectives_runtime.bootstrap.launchers import widest_place
from collectives_runtime.faults import record, record_folder
from collectives_runtime.faults import record_layout as layout
from collectives_runtime.faults.record import JobPlace, Parties, Record
from tests.support.fake_gpus import wait_until
from tests.support.inspection import inspect
from tests.support.jobs import run_command, run_python

JOB = """
import os, sys
import numpy as np
import collectives as cc

world = cc.init(backend="host")
assert world.all_reduce(np.ones(2)).tolist() == [1, 1]
exec(sys.argv[1])
"""
FOLDER = f"collectives-records-{os.getuid()}"


def test_a_clean_exit_leaves_nothing_and_few_dead_jobs_are_kept(tmp_path):
    (folder := tmp_path / FOLDER).mkdir(0o700)
    for job in range(8):
        (folder / record_folder.file_name(f"2000-{job}", 0)).touch()
    alive = Record(JobPlace("1999", 0, 1), folder / record_folder.file_name("1999", 0))
    listing = f"print(len(os.listdir('{folder}')))"
    done = run_python(JOB, listing, env={"TMPDIR": str(tmp_path)}).check()
    kept = [alive.path.name, *(record_folder.file_name(f"2000-{job}", 0) for job in range(3, 8))]
    assert (sorted(os.listdir(folder)), int(done.stdout)) == (kept, len(kept) + 1)


def test_an_exception_leaves_the_record_for_a_bare_inspect(tmp_path, monkeypatch):
    run_python(JOB, "1 / 0", env={"TMPDIR": str(tmp_path)})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv(record_folder.FOLDER_VARIABLE, raising=False)
    report = inspect()
    assert [site["calls"] for site in report["sites"]] == [1]
    assert report["verdict"][1] == "Rank 0 raised ZeroDivisionError: division by zero."


@pytest.mark.parametrize("take", [Path.touch, lambda p: p.symlink_to(p.parent), Path.mkdir])
def test_a_default_folder_that_is_taken_gives_way_to_a_private_one(tmp_path, monkeypatch, take):
    take(tmp_path / FOLDER)
    (tmp_path / FOLDER).chmod(0o777)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv(record_folder.FOLDER_VARIABLE, raising=False)
    folder = record_folder.make_default_folder()
    assert (folder.parent, folder.lstat().st_mode & 0o777) == (tmp_path, 0o700)
    assert record_folder.make_default_folder() == folder
    Record(JobPlace("1", 0, 1), folder / "a.record")
    Record(JobPlace("2", 0, 1), tmp_path / "not-ours.record")
    assert inspect()["job"] == "1"


def test_a_clean_rank_s_record_stays_until_all_have_exited_cleanly(tmp_path):
    first, last = paths = [tmp_path / record_folder.file_name("job", rank) for rank in range(2)]
    for path in paths:
        path.touch()
    record_folder.remove_with_the_last(first, "job")
    assert len(list(tmp_path.glob("*.record"))) == 2
    record_folder.remove_with_the_last(last, "job")
    assert not os.listdir(tmp_path)


def test_ranks_of_multiprocessing_exit_like_any_other(tmp_path, monkeypatch):
    program = """
        import multiprocessing, sys
        import collectives as cc

        def rank(divisor):
            cc.init(backend="host").barrier()
            try:
                1 / divisor
            except ZeroDivisionError:
                sys.exit(1)

        for divisor in (0, 1):
            child = multiprocessing.get_context("fork").Process(None, rank, args=[divisor])
            child.start()
            child.join()
    """
    run_python(program, env={"TMPDIR": str(tmp_path)}).check()
    (path,) = (tmp_path / FOLDER).iterdir()
    assert inspect(path)["failure"].endswith("ZeroDivisionError: division by zero")


def test_worlds_within_a_launcher_s_job_keep_its_ranks_and_agree_on_a_name(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "2", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    for name, value in {"_own": None, "_widest": 0, "_open": Record}.items():
        monkeypatch.setattr(record, name, value)
    own, ranks = record.join([record.proposed_place(*widest_place(0, 2)), JobPlace("9", 3, 4)], 0)
    assert (own.place[1:], ranks) == ((2, 4), (2, 3))
    record.join([JobPlace("0", 0, 4), record.proposed_place(*widest_place(1, 2))], 1)
    assert own.place == ("0", 2, 4)


@pytest.fixture
def unshare():
    command = ["unshare", "--map-root-user", "--mount"]
    if run_command([*command, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    return command


@pytest.mark.parametrize("options", ["size=64k", "ro"])
def test_a_full_or_read_only_disk_fails_no_job(tmp_path, unshare, options):
    script = f'mount -t tmpfs -o {options} none {tmp_path} && "$@" && ls {tmp_path}'
    command = [*unshare, "sh", "-c", script, "-", sys.executable, "-c", JOB, "pass"]
    done = run_command(command, env={record_folder.FOLDER_VARIABLE: str(tmp_path)}).check()
    assert re.search(f"rank 0 keeps no record: .*{tmp_path}", done.stderr)
    assert not done.stdout


@pytest.mark.parametrize("mishap", ["cat /dev/zero > $TMPDIR/log", "mount -o remount,ro $TMPDIR"])
def test_records_are_found_on_a_disk_that_takes_no_more(tmp_path, unshare, mishap):
    folder = tmp_path / "collectives-records-0"
    prepare = f"mount -t tmpfs -o size=64k none $TMPDIR && mkdir -m 700 {folder}"
    script = f'{prepare} || exit; {mishap}; "$@"'
    program = f"from {record_folder.__name__} import *; print(*default_folders())"
    command = [*unshare, "sh", "-c", script, "-", sys.executable, "-c", program]
    assert run_command(command, env={"TMPDIR": str(tmp_path)}).check().stdout == f"{folder}\n"


def test_a_temporary_folder_that_is_none_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "of-another-host"))
    monkeypatch.setenv("TEMP", __file__)
    monkeypatch.setenv("TMP", str(tmp_path))
    assert record_folder.make_default_folder() == tmp_path / FOLDER


def test_a_file_that_is_not_mapped_is_written_at_each_beat(tmp_path, monkeypatch):
    monkeypatch.setattr(record_folder, "is_safe_to_map", lambda descriptor: False)
    record = Record(JobPlace("job", 0, 1), tmp_path / "a.record")
    site = record.site(Parties(range(1)), "barrier", "barrier()", sys._getframe().f_code, 0)
    record.times["sites"][site]["calls"] = 3
    assert inspect(tmp_path)["sites"] == []
    record.beat()
    wait_until(lambda: [site["calls"] for site in inspect(tmp_path)["sites"]] == [3])


def test_a_file_system_that_hangs_holds_up_neither_the_watchdog_nor_a_failure(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(record_folder, "is_safe_to_map", lambda descriptor: False)
    record, is_back = Record(JobPlace("job", 0, 1), tmp_path / "a.record"), threading.Event()
    ended = []
    monkeypatch.setattr(os, "pwrite", lambda *_: ended.append(is_back.wait(30)))
    record.beat()
    record.note_failure("a deadline")
    assert not ended
    is_back.set()
    wait_until(lambda: ended == [True])


def test_a_rank_that_has_read_its_own_file_still_counts_as_running(tmp_path):
    record = Record(JobPlace("job", 0, 1), tmp_path / "a.record")
    record.path.read_bytes()
    record.beat()
    done = run_command([sys.executable, "-m", "collectives", "inspect", tmp_path, "--json"]).check()
    assert [rank["state"] for rank in json.loads(done.stdout)["ranks"]] == ["running"]


def test_shapes_and_lines_beyond_the_room_share_sites():
    record, parties = Record(JobPlace("job", 0, 1)), Parties(range(1))

    def site(file, description):
        return record.site(parties, "send", description, compile("", file, "exec"), 0)

    assert len({site("a.py", f"send({size})") for size in range(1000)}) == 5
    sites = [site(f"{number}.py", "send()") for number in range(1000)]
    assert (max(sites), sites[-1]) == (layout.SITES - 1, layout.OTHER_LINES)


def test_sites_leave_room_for_a_failure(tmp_path):
    own = Record(JobPlace("job", 0, 1), tmp_path / "a.record")
    for length in range(3000, 0, -10):
        own.site(Parties((0,) * length), "send", "", compile("", "a.py", "exec"), 0)
    own.note_failure(text := "late " * 800)
    assert inspect(tmp_path)["failure"] == text


def test_the_c_and_python_layouts_agree(tmp_path):
    header = Path(layout.__file__).parents[1] / "execution/native/record.h"
    checks = [f"sizeof(struct times) == {layout.TIMES.itemsize}"]
    for name, dtype in (("times", layout.TIMES), ("site", layout.SITE)):
        checks += [f"offsetof(struct {name}, {f}) == {dtype.fields[f][1]}" for f in dtype.names]
    asserts = "".join(f'_Static_assert({check}, "");\n' for check in checks)
    (tmp_path / "a.c").write_text(f'#include <stddef.h>\n#include "{header}"\n{asserts}')
    include = sysconfig.get_path("include")
    run_command(["cc", "-fsyntax-only", f"-I{include}", tmp_path / "a.c"]).check()
