"""A deadline for NCCL, from the marks that native/nccl.c puts around each call."""

from typing import Protocol

from collectives_runtime.backends.cuda.device.watch import Watch
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause, Fault
from collectives_runtime.faults.health import Health

#: A call that stands still this long is worth asking NCCL about.
_SUSPICIOUS_SECONDS = 1.0
#: An eager collective's mark holds its number, modulo this, above a bit for being inside it.
_NUMBERS = 1 << 31
_HOLDS_UP = (
    "A send or recv that waits on NCCL holds up whatever loads a kernel, frees GPU memory or "
    "synchronizes the GPU. If its peer needs such a step first, warm that up before the transfer."
)


class Abortable(Protocol):
    def has_failed(self) -> bool: ...

    def abort(self) -> None: ...


class NcclWatch(Watch):
    def __init__(
        self, marks: abi.Marks, communicator: Abortable, health: Health, peer: int | None
    ) -> None:
        self._marks, self._communicator, self._health, self._peer = (
            marks,
            communicator,
            health,
            peer,
        )
        self._seen, self._seen_since = self._words(), 0.0
        self._at_abort: tuple[int, int] | None = None
        #: Set if nobody will read what it receives.
        self.is_dropped = False

    @property
    def started(self) -> int:  # type: ignore[override]
        return self._marks.started + self._marks.eager // 2

    @property
    def was_cut(self) -> bool:  # type: ignore[override]
        words, at_abort = self._words(), self._at_abort
        return at_abort is not None and (_is_inside(words) or words != at_abort)

    def has_lost(self, number: int) -> bool:
        if self._peer is not None or not (self._at_abort and self.was_cut):
            return False
        eager = self._at_abort[1]
        return number > self._unwrapped(eager) - eager % 2

    def seconds_stuck(self) -> float:
        words, now = self._words(), clock.now()
        if words != self._seen:
            self._seen_since, self._seen = now, words
        return now - self._seen_since if _is_inside(words) else 0.0

    def trouble(self) -> Fault | None:
        waited, marks, health = self.seconds_stuck(), self._marks, self._health
        if waited < min(_SUSPICIOUS_SECONDS, health.timeout) or self.is_dropped:
            return None
        number = self._unwrapped(marks.eager) if marks.eager % 2 else marks.number
        peers = () if self._peer is None else (health.members[self._peer],)
        if marks.heard != marks.expected:
            return Fault(Cause.MISMATCH, number, peers)
        if health.channel.departures(health).keys() & peers:
            return Fault(Cause.DEPARTURE, number, peers)
        if waited > health.timeout:
            return Fault(Cause.DEADLINE, number, peers, self.started, _HOLDS_UP if peers else "")
        if self._communicator.has_failed():
            return Fault(Cause.CONNECTION, number, peers, self.started)
        return None

    def abort(self) -> None:
        if self._at_abort is None and not self.is_dropped:
            self._at_abort = self._words()
        self._communicator.abort()

    def _words(self) -> tuple[int, int]:
        """Each is odd inside a call."""
        return self._marks.count, self._marks.eager

    def _unwrapped(self, mark: int) -> int:
        latest = self._health.recorder.count
        return latest - (latest - mark // 2) % _NUMBERS


def _is_inside(words: tuple[int, int]) -> bool:
    return any(word % 2 for word in words)
