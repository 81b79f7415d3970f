"""What the monitor asks about work that does not report by itself."""

from collectives_runtime.faults.diagnosis import Fault


class Watch:
    """Work whose waits are not those of our collective kernels, which report by themselves."""

    #: How many collectives the GPU has started there.
    started = 0
    #: Whether an abort may have left garbage in an output.
    was_cut = False

    def trouble(self) -> Fault | None:
        return None

    def seconds_stuck(self) -> float:
        """In a wait that only `abort` can end."""
        return 0.0

    def abort(self) -> None:
        """It does not block."""

    def has_lost(self, number: int) -> bool:
        return False

    def is_idle(self) -> bool:
        """Apart from collectives."""
        return True
