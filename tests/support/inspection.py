"""What the tests of `collectives inspect` share."""

import contextlib
import json
import subprocess
import textwrap
import time

import numpy as np
import pytest

from collectives.launch import prepared_job
from collectives.launch.processes import stop_child
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults import record_layout as layout
from tests.support.cli import invoke
from tests.support.jobs import checkout_environment

PATIENCE_SECONDS = 60


def inspect(*arguments):
    return json.loads(invoke("inspect", "--json", *arguments).stdout)


def line_of(program, mark):
    """The line that ends in this comment."""
    lines = enumerate(program.splitlines(), start=1)
    return next(number for number, line in lines if line.endswith(f"# {mark}"))


def site_at(report, program, mark, collective=None):
    ending = f":{line_of(program, mark)}"
    sites = [site for site in report["sites"] if site["source"].endswith(ending)]
    (site,) = [site for site in sites if collective in (None, site["collective"])]
    return site


def await_standstill(folder, is_running=lambda: True, holds=lambda report: True):
    """The first report in which some rank is waited for."""
    deadline, report = time.monotonic() + PATIENCE_SECONDS, None
    while time.monotonic() < deadline and is_running():
        with contextlib.suppress(ArgumentError):
            report = inspect(folder)
            if report["awaited_ranks"] and not report["missing_ranks"] and holds(report):
                return report
        time.sleep(0.1)
    pytest.fail(f"no rank is waited for: {report}")


@contextlib.contextmanager
def hung_job(program, ranks, folder, *arguments, gpus=False):
    """Gives the launcher and the report, once the job stands still."""
    (script := folder / "job.py").write_text(textwrap.dedent(program))
    with prepared_job(ranks, [str(script), *arguments], gpus=gpus) as job:
        variables = job.environment | {"COLLECTIVES_RECORD_DIR": str(folder)}
        launcher = subprocess.Popen(job.command, env=checkout_environment(variables))
        try:
            yield launcher, await_standstill(folder, lambda: launcher.poll() is None)
        finally:
            stop_child(launcher)


def write_job(folder, seconds, *, lines=None, name="20260101-000000.000-abcdef", ranks=None):
    """The records of a world that has exited. `seconds` has each rank's time in each all-reduce,
    and `lines` the line of each, from 1. Hosts have two ranks each, and clocks an hour apart."""
    size, count = np.shape(seconds)
    lines = np.ones(count, int) if lines is None else np.asarray(lines)
    ids = np.random.default_rng(0).integers(1, 2**63, count).astype(np.uint64)
    ends = np.cumsum(np.max(seconds, axis=0) + 1e-3) * 1e9
    whole = np.zeros(1, layout.RECORD)
    header, times, notes = whole[0]["header"], whole[0]["times"], b""
    calls = [np.flatnonzero(lines == line) for line in range(1, lines.max() + 1)]
    kept = [own[np.argsort(ids[own])] for own in calls]
    for line in range(1, lines.max() + 1):
        texts = {"collective": "all_reduce", "description": "all_reduce(float32[1])", "code": ""}
        parties = {"members": [[0, size, 1]], "sends_to": [], "recvs_from": []}
        notes += (
            json.dumps({**texts, "source": f"/app/train.py:{line}", **parties}).encode() + b"\n"
        )
    whole[0]["notes"][: len(notes)] = list(notes)
    facts = {"magic": layout.MAGIC, "format": layout.FORMAT, "job": name, "size": size}
    facts |= {"has_exited": True, "notes_bytes": len(notes), "stack_progress": -1}
    for rank in range(size) if ranks is None else ranks:
        ns, hours = (np.asarray(seconds[rank]) * 1e9).astype(np.int64), rank // 2 * 3600 * 10**9
        own = {"rank": rank, "host": f"node{rank // 2}", "boot": str(rank // 2)}
        clocks = {"started_on": 17 * 10**17 + hours, "started_at": 7 * hours}
        for field, value in (facts | own | clocks).items():
            header[field] = value
        for site, at, by_id in zip(times["sites"][1:], calls, kept, strict=False):
            site["calls"] = site["parts"] = len(at)
            site["bytes"], site["ns"], site["first"] = (
                4 * len(at),
                ns[at].sum(),
                (ids[at[0]], ns[at[0]]),
            )
            for field, values in (("id", ids), ("ns", ns)):
                site["samples"][field][ids[by_id] % layout.SAMPLES] = values[by_id]
        at, times["finished"] = np.arange(count)[-layout.RECENT :], count
        recent = {"id": ids, "what": lines, "start": ends - ns + 7 * hours, "ns": ns}
        for field, values in recent.items():
            times["recent"][field][at % layout.RECENT] = values[at]
        whole.tofile(folder / f"{name}-rank{rank}.record")
