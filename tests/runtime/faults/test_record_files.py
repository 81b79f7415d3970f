"""A rank's record on disk: when it stays, and that no disk can fail the job."""

import json
import os
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

from collectives_runtime.faults import record_folder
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
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv(record_folder.FOLDER_VARIABLE, raising=False)
    assert [site["calls"] for site in inspect()["sites"]] == [1]


def test_a_folder_that_others_can_use_is_refused(tmp_path, monkeypatch):
    (tmp_path / FOLDER).mkdir()
    (tmp_path / FOLDER).chmod(0o777)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(PermissionError, match="not a folder of this user's alone"):
        record_folder.default_folder()


@pytest.mark.parametrize("options", ["size=64k", "ro"])
def test_a_full_or_read_only_disk_fails_no_job(tmp_path, options):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if run_command([*unshare, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    script = f'mount -t tmpfs -o {options} none {tmp_path} && "$@" && ls {tmp_path}'
    command = [*unshare, "sh", "-c", script, "-", sys.executable, "-c", JOB, "pass"]
    done = run_command(command, env={record_folder.FOLDER_VARIABLE: str(tmp_path)}).check()
    assert f"rank 0 keeps no record in {tmp_path}" in done.stderr
    assert not done.stdout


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


def test_the_c_and_python_layouts_agree(tmp_path):
    header = Path(layout.__file__).parents[1] / "execution/native/record.h"
    checks = [f"sizeof(struct times) == {layout.TIMES.itemsize}"]
    for name, dtype in (("times", layout.TIMES), ("site", layout.SITE)):
        checks += [f"offsetof(struct {name}, {f}) == {dtype.fields[f][1]}" for f in dtype.names]
    asserts = "".join(f'_Static_assert({check}, "");\n' for check in checks)
    (tmp_path / "a.c").write_text(f'#include <stddef.h>\n#include "{header}"\n{asserts}')
    include = sysconfig.get_path("include")
    run_command(["cc", "-fsyntax-only", f"-I{include}", tmp_path / "a.c"]).check()
