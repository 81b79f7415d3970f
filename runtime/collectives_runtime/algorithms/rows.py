"""How the GPU kernels lay out the rows of an epilogue."""

from typing import NamedTuple

from collectives_runtime.arguments import ceil_div
from collectives_runtime.ops.epilogues import Epilogue

from .catalog import MAX_THREADS, PACKET, WARP

#: The most threads that share a row in a fused kernel, and the most that its grid has.
MAX_TEAM, MAX_FUSED_THREADS = 8 * MAX_THREADS, 96 * MAX_THREADS
#: It counts the packets of all rows in 32 bits.
MAX_FUSED_PACKETS = 1 << 31


class RowShape(NamedTuple):
    #: Of the total, in each row, padding included.
    packets: int
    #: The threads that must take their packets together, because they reduce them.
    team: int

    @classmethod
    def of(cls, epilogue: Epilogue) -> "RowShape":
        packets = ceil_div(epilogue.width * epilogue.dtype.itemsize, PACKET)
        if not epilogue.reductions:
            return cls(packets, 1)
        unit = min(WARP, 1 << (packets - 1).bit_length())
        padded = ceil_div(packets, unit) * unit
        return cls(padded, padded)

    def spans_blocks(self, threads: int) -> bool:
        """Whether blocks of so many `threads` hold anything but whole teams."""
        return threads % self.team != 0

    def stride(self, threads: int) -> int:
        """The bytes whose threads meet at each reduction, and so must all have a packet."""
        meet_in_block = self.team > 1 and not self.spans_blocks(threads)
        return PACKET * (threads if meet_in_block else self.team)
