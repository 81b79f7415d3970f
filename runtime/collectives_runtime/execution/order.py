"""A group's collectives run in the order in which they were issued. Groups are independent."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.calls import Call

from .address_computation import AddressComputationThunk
from .lanes import Lanes
from .lists import pack_on_host
from .schedulers import InLane, Scheduler


class Order:
    """One group's, on the host. All its back ends share it."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        self.bootstrap, self.health, self.lanes = bootstrap, bootstrap.health, Lanes(bootstrap)

    def set_timeout(self, seconds: float) -> None:
        self.health.timeout = seconds

    def schedule(
        self, call: Call, thunk: AddressComputationThunk, dimensions: LaunchDimensions
    ) -> Scheduler:
        return InLane(thunk, self.lanes, self.health)

    def pack_natively(self, inner: object, bucket: Bucket) -> object:
        """A launcher that packs the members for the launcher `inner`, and unpacks them."""
        return pack_on_host(inner, bucket)

    def as_one_call(self, arrays: object, nbytes: int) -> AbstractContextManager[Any]:
        """Around a program, which uses `arrays` and takes its place among the collectives."""
        return contextlib.nullcontext()
