"""What a group asks of each of its transports."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.order import Order
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.foreign import Array
from collectives_runtime.ops.buckets import BUCKET_THRESHOLD, Bucket
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.experts import TokenRouting
from collectives_runtime.ops.routes import FusedReduction, Ragged, Routing

from .world_info import WorldInfo

#: The fingerprint of exchanges inside a call on which the ranks have already agreed.
AGREED = 0

#: Gives every rank's value, by position.
Share = Callable[[Any], list[Any]]


def sharing(bootstrap: Bootstrap) -> Share:
    return partial(bootstrap.all_gather, AGREED)


class Backend(ABC):
    """One rank's end of one transport. It sees calls as routings, and never by their names."""

    #: In the flight recorder, unless the call has a kernel's name.
    name: str
    #: The values of `algorithm=` that it answers to.
    algorithms: Collection[str]
    #: Arrays of a list that are smaller than this travel together.
    bucket_threshold = BUCKET_THRESHOLD

    def needs_opening(self, call: Call) -> bool:
        """Whether `open` must come before `prepare`. Equal on all ranks, call by call.

        Sends and recvs open what they need by themselves, and are then prepared again."""
        return False

    def open(self, call: Call) -> None:  # noqa: B027
        """Collective, as the first step of `call`, on which the ranks have yet to agree. If the
        transport cannot be had, all ranks find that, and `why_not` then says why."""

    def why_not(self, call: Call) -> str | None:
        """Why it cannot run `call`. Pure, equal on all its ranks, and blind to counts."""
        return None

    def takes(self, routing: Routing) -> bool:
        """If not, it gets the call as plain moves, which every back end takes."""
        return not isinstance(routing, Ragged)

    @abstractmethod
    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        """Compile and load all that a collective's launch needs. Sends nothing."""

    def prepare_bucket(
        self, bucket: Bucket, routing: Routing, dimensions: LaunchDimensions
    ) -> Thunk | None:
        """A thunk that takes the members where they are. With None, they are packed for it."""
        return None

    def prepare_fused(
        self, call: Call, routing: FusedReduction, dimensions: LaunchDimensions
    ) -> Thunk | None:
        """A thunk that also runs the epilogue. With None, that follows a plain all-reduce."""
        return None

    def prepare_tokens(
        self, call: Call, routing: TokenRouting, dimensions: LaunchDimensions
    ) -> Thunk | None:
        """The exchange of a dispatch or combine. With None, it is made of other collectives."""
        return None

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        """Sends, and then recvs, that go on together. None of them is with this rank itself."""
        raise AssertionError(f"{self.name} was chosen for {calls[0]}")

    def allocate(self, nbytes: int) -> Array | None:
        """Bytes that peers map, or None if that would not help this transport.

        Collective, and fails on all ranks or none."""
        return None

    def release(self, raw: Array) -> None:  # noqa: B027
        """Collective. The memory itself lives for as long as the user holds an array on it."""

    def close(self) -> None:  # noqa: B027
        """Local, once this rank's calls have finished, and before it tells the others."""

    def abandon(self) -> None:  # noqa: B027
        """Let go of what no peer can touch any more. Local, and also follows `close`."""


class Unavailable(Backend):
    """Stands in for a transport that a group cannot have, to say why."""

    def __init__(self, name: str, algorithms: Collection[str], reason: str) -> None:
        self.name, self.algorithms, self.reason = name, algorithms, reason

    def why_not(self, call: Call) -> str:
        return self.reason

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        raise AssertionError(f"{self.name} was chosen although {self.reason}")


#: Makes a group's back ends, the preferred ones first. Local and cheap: each gets its
#: resources in the first call that needs them.
Connect = Callable[[WorldInfo, Bootstrap], tuple[Order, list[Backend]]]


def compare_calls(bootstrap: Bootstrap, call: Call) -> Callable[[], object]:
    """A function that waits for the other ranks, and fails unless their calls are equal."""
    return partial(bootstrap.all_gather, call.fingerprint)
