"""What the watchdog makes of a communicator's marks, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.nccl.watch import NcclWatch
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause

TIMEOUT, MEMBERS = 10.0, (4, 6)


class Watched:
    """Also the watch's communicator."""

    def __init__(self, peer):
        self.marks, self.now, self.departures = abi.Marks(), 100.0, {}
        self.is_broken = self.is_aborted = False
        self.health = SimpleNamespace(
            timeout=TIMEOUT,
            members=MEMBERS,
            recorder=SimpleNamespace(count=50),
            channel=SimpleNamespace(departures=lambda health: self.departures),
        )
        self.watch = NcclWatch(self.marks, self, self.health, peer)

    def has_failed(self):
        return self.is_broken

    def abort(self):
        self.is_aborted = True

    def mark_eagerly(self, number, *, is_inside):
        self.marks.eager = 2 * number + is_inside

    def trouble_after(self, seconds):
        self.watch.trouble()
        self.now += seconds
        fault = self.watch.trouble()
        return fault and (fault.cause, fault.number, fault.absent)


@pytest.fixture
def watched(monkeypatch):
    def make(peer=None):
        made = Watched(peer)
        monkeypatch.setattr(clock, "now", lambda: made.now)
        return made

    return make


def test_only_a_call_that_stands_still_misses_its_deadline(watched):
    group = watched()
    group.mark_eagerly(7, is_inside=False)
    assert group.trouble_after(9 * TIMEOUT) is None
    for number in (8, 9):
        group.mark_eagerly(number, is_inside=True)
        assert group.trouble_after(0.75 * TIMEOUT) is None
    assert group.trouble_after(0.75 * TIMEOUT) == (Cause.DEADLINE, 9, ())
    assert group.watch.seconds_stuck() == 1.5 * TIMEOUT


def test_each_replay_of_a_graph_has_its_own_deadline(watched):
    group = watched()
    group.marks.number = 3
    for group.marks.count in (1, 3):
        assert group.trouble_after(0.75 * TIMEOUT) is None
    assert group.trouble_after(0.75 * TIMEOUT) == (Cause.DEADLINE, 3, ())


def test_a_number_is_found_again_after_its_mark_has_wrapped(watched):
    group, number = watched(), (3 << 31) - 1
    group.health.recorder.count = number + 5
    group.mark_eagerly(number, is_inside=True)
    assert group.trouble_after(2 * TIMEOUT) == (Cause.DEADLINE, number, ())


@pytest.mark.parametrize("cause", [Cause.MISMATCH, Cause.DEPARTURE, Cause.CONNECTION])
def test_a_stuck_message_with_a_known_cause_does_not_wait_for_its_deadline(watched, cause):
    pair = watched(peer=1)
    pair.marks.count, pair.marks.number, pair.departures[MEMBERS[0]] = 1, -4, "not the peer"
    assert pair.trouble_after(2) is None
    pair.marks.heard, pair.is_broken = cause == Cause.MISMATCH, cause == Cause.CONNECTION
    if cause == Cause.DEPARTURE:
        pair.departures[MEMBERS[1]] = "exited"
    assert pair.trouble_after(0) == (cause, -4, MEMBERS[1:])


def test_a_dropped_recv_is_no_trouble_and_loses_nothing(watched):
    pair = watched(peer=1)
    pair.marks.count, pair.watch.is_dropped = 1, True
    assert pair.trouble_after(2 * TIMEOUT) is None
    pair.watch.abort()
    assert pair.is_aborted and not pair.watch.was_cut


@pytest.mark.parametrize(
    ("is_inside", "goes_on", "lost"),
    [(True, False, [8, 9]), (True, True, [8, 9]), (False, True, [9]), (False, False, [])],
)
def test_an_abort_loses_the_calls_that_had_not_ended(watched, is_inside, goes_on, lost):
    group = watched()
    group.mark_eagerly(8, is_inside=is_inside)
    assert not group.watch.was_cut
    group.watch.abort()
    if goes_on:  # an aborted call ends as if it had succeeded
        group.mark_eagerly(9, is_inside=False)
        group.watch.abort()
    assert [number for number in (7, 8, 9) if group.watch.has_lost(number)] == lost
    assert group.is_aborted and group.watch.was_cut == bool(lost)
