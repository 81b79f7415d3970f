"""What the tests of `collectives inspect` share."""

import contextlib
import json
import subprocess
import textwrap
import time
import zlib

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


class MadeUpJob:
    """Ranks on one host. A call ends for all of its ranks 0.1 ms after the last has come."""

    def __init__(self, size, jitter=0.02):
        self.now, self._jitter, self._rng = np.zeros(size), jitter, np.random.default_rng(0)
        self.calls, self._unfinished = {rank: [] for rank in range(size)}, {}

    def work(self, seconds):
        self.now += seconds * self._rng.normal(1, self._jitter, len(self.now))

    def meet(self, line, *groups):
        for group in groups:
            site = line, "all_reduce", "members", tuple(map(int, group))
            self._call(dict.fromkeys(group, site), self._rng.integers(1, 2**63))

    def message(self, line, sender, receiver):
        send, recv = (line, "send", "sends_to"), (f"{line} ", "recv", "recvs_from")
        self._call({sender: (*send, (receiver,)), receiver: (*recv, (sender,))}, 0)

    def begin(self, line, group, on, *, has_failed=False):
        site = line, "all_reduce", "members", tuple(group)
        call = zlib.crc32(repr(site).encode()) << 32 | 1
        self._unfinished |= {rank: (site, call, self.now[rank] * 1e9, has_failed) for rank in on}

    def _call(self, sites, number):
        end = self.now[list(sites)].max() + 1e-4
        for rank, site in sites.items():
            self.calls[rank].append((site, number, self.now[rank], end - self.now[rank]))
            self.now[rank] = end

    def write(self, folder, lives=None, notes=()):
        """`lives` says for how long each rank lives on, until it is killed."""
        for rank, calls in self.calls.items():
            whole = np.zeros(1, layout.RECORD)
            header, times, numbers = whole[0]["header"], whole[0]["times"], {}
            for at, (site, number, start, seconds) in enumerate(calls):
                place, ns = numbers.setdefault(site, len(numbers) + 1), int(seconds * 1e9)
                totals = times["sites"][place]
                if not totals["calls"]:
                    totals["first"] = number, ns
                if number > totals["samples"][number % layout.SAMPLES]["id"]:
                    totals["samples"][number % layout.SAMPLES] = number, ns
                for field, amount in (("calls", 1), ("parts", 1), ("ns", ns)):
                    totals[field] += amount
                times["recent"][at % layout.RECENT] = number, place, 0, start * 1e9, ns
            times["finished"] = len(calls)
            if rank in self._unfinished:
                site, call, start, has_failed = self._unfinished[rank]
                totals = times["sites"][numbers.setdefault(site, len(numbers) + 1)]
                totals["running"], totals["begun_at"] = not has_failed, start
                totals["issued"], totals["issued_as"], totals["begun"] = call, 1, call
            said = [
                {"source": line, "collective": name, "description": name, "code": ""}
                | {"members": [], "sends_to": [], "recvs_from": []}
                | {role: [[peer, peer + 1, 1] for peer in peers]}
                for line, name, role, peers in numbers
            ]
            said += [notes[rank]] if rank in notes else []
            text = "".join(f"{json.dumps(note)}\n" for note in said).encode()
            whole[0]["notes"][: len(text)] = list(text)
            facts = {"magic": layout.MAGIC, "format": 1, "rank": rank, "size": len(self.now)}
            facts |= {"has_exited": not lives, "notes_bytes": len(text), "stack_progress": -1}
            facts["alive_at"] = (self.now.max() + (lives[rank] if lives else 0)) * 1e9
            for field, value in facts.items():
                header[field] = value
            whole.tofile(folder / f"rank{rank}.record")
