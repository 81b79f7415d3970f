"""One pytest session across the processes of a job.

All processes collect the same tests and meet after each phase of each, so that they share one
outcome, which rank 0 reports. A rank that fails and cannot meet the others ends the job.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import pytest

from collectives.pytest_plugin.endings import EarlyEnd, early_end
from collectives.pytest_plugin.items import ranks_of, timeout_of
from collectives.pytest_plugin.meetings import Meeting, meet
from collectives.pytest_plugin.processes import job_processes
from collectives.pytest_plugin.worlds import Worlds
from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults.exit import abort_job, say

# How long a rank that failed waits for the others: once before it leaves the world, once after.
_GRACE_SECONDS = 1.5
_STDERR = 2


class JointSession:
    def __init__(self, session: pytest.Session, backend: str) -> None:
        try:
            processes = job_processes()
        except CollectiveError as error:
            raise pytest.UsageError(str(error)) from None
        self.rank: int = processes.rank
        self._session = session
        self._timeout = timeout_of(session.config)
        self._keep_going: bool = session.config.getoption("collectives_keep_going")
        self._worlds = Worlds(backend, self._timeout)
        self._real_stderr = os.dup(_STDERR)
        #: The errors of its subtests, while a test runs.
        self._in_subtests: list[BaseException] | None = None
        self._check_same_tests()
        for item in session.items:
            if (ranks := ranks_of(item) or 0) > processes.size:
                reason = f"needs {ranks} ranks, and this job has {processes.size}"
                item.add_marker(pytest.mark.skip(reason=reason))

    def run(self, test: Callable[[Any], None], ranks: int) -> None:
        if self.rank < ranks:
            with self._uncaptured_stderr():
                world = self._worlds.get(ranks)
                test(world)
                # What a kernel finds wrong must fail this test, and not the next.
                if self._worlds.is_usable(ranks):
                    world.synchronize()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """Processes need not run the same subtests, so they share only the whole test's outcome."""
        errors = self._in_subtests = list[BaseException]()
        try:
            yield
        finally:
            self._in_subtests = None
        if errors:
            raise errors[0]

    # Outermost, so that xfail marks and other plugins see the outcome that all ranks share.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if self._in_subtests is not None:
            report = yield
            if report.failed and call.excinfo:
                self._in_subtests.append(call.excinfo.value)
            return report
        ends = self._meet(item, early_end(item, call))
        if not ends:
            report = yield
        else:
            cause = min(ends, key=lambda rank: (ends[rank].kind, rank))
            if self.rank != cause:
                call.excinfo = ends[cause].retold(cause)
            report = yield
            self._share_verdict(report, cause, ends)
        if (ends or call.when == "call") and (ranks := ranks_of(item)):
            with self._uncaptured_stderr():
                self._worlds.drop_if_broken(ranks, suspect=bool(ends))
        if report.failed and not self._keep_going:
            self._session.shouldfail = "stopping at a failure; see --collectives-keep-going"
        elif report.failed and self.rank == 0:
            # Shown now as well, because a job that is aborted later prints no summary.
            say(f"\n{item.nodeid} failed:\n{report.longreprtext}")
        return report

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest raises Interrupted itself, on all ranks alike, after an error in collection.
        if not excinfo.errisinstance(pytest.Session.Interrupted):
            self._abort(f"rank {self.rank} was stopped: {excinfo.exconly()}")

    def pytest_internalerror(self, excrepr: object) -> None:
        self._abort(f"pytest failed on rank {self.rank}:\n{excrepr}")

    def pytest_sessionfinish(self) -> None:
        self._worlds.close()

    def pytest_unconfigure(self) -> None:
        # A launcher ends the job when one rank exits with a failure: let rank 0 finish its report.
        meet(None)

    def _check_same_tests(self) -> None:
        names = [item.nodeid for item in self._session.items]
        digest = hashlib.sha256(repr((names, self._session.testsfailed)).encode()).digest()
        digests = meet(digest)
        if differing := [rank for rank in digests if digests[rank] != digests[0]]:
            raise pytest.UsageError(
                f"ranks {differing} collected other tests than rank 0, or in another order; "
                "parametrize over nothing that differs between processes, such as a set's order"
            )

    def _meet(self, item: pytest.Item, own: EarlyEnd | None) -> dict[int, EarlyEnd]:
        meeting = Meeting(own)
        if own is not None and not meeting.wait(_GRACE_SECONDS):
            # Ranks that wait for this one in a collective now fail, and come too.
            self._worlds.abandon(ranks_of(item) or 0)
            patience = self._timeout if self._keep_going else 0
            if own.kind.is_unexpected and not meeting.wait(_GRACE_SECONDS + patience):
                self._abort(
                    f"{item.nodeid} failed on rank {self.rank}, and other ranks are still in it; "
                    f"ending the job.\n{own.text}"
                )
        return meeting.notes()

    def _share_verdict(
        self, report: pytest.TestReport, cause: int, ends: dict[int, EarlyEnd]
    ) -> None:
        """Follow the rank that has the real exception, by which xfail(raises=...) judges."""
        verdict = (report.outcome, getattr(report, "wasxfail", None))
        report.outcome, expected = meet(verdict)[cause]
        if expected is not None:
            report.wasxfail = expected
        if others := [f"rank {rank}: {end.summary}" for rank, end in ends.items() if rank != cause]:
            report.sections.append(("Other ranks", "\n".join(others)))

    @contextmanager
    def _uncaptured_stderr(self) -> Iterator[None]:
        """Let through what MPI, NCCL and the watchdog say: captured, it would die with the job."""
        captured = os.dup(_STDERR)
        os.dup2(self._real_stderr, _STDERR)
        try:
            yield
        finally:
            os.dup2(captured, _STDERR)
            os.close(captured)

    def _abort(self, last_words: str) -> NoReturn:
        say(f"\n{last_words}")
        abort_job(pytest.ExitCode.TESTS_FAILED)
