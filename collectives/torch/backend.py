"""Our calls as one of PyTorch's `Backend`s, which Python can subclass from 2.14."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Backend

from collectives.api.group import Group, subgroup_with_timeout
from collectives.torch_plugin import NAME
from collectives_runtime.errors import ArgumentError

from .calls import Calls
from .releases import IS_BEFORE_2_16


class CollectivesBackend(Calls, Backend):  # type: ignore[misc]
    # Before 2.16, reading one that a subclass has not set recurses without end.
    supports_coalescing = supports_reconfigure = supports_shrinking = supports_window = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(
        self, groups: Sequence[Group], timeout: timedelta, *, is_borrowed: bool = False
    ) -> None:
        Backend.__init__(self, groups[0].rank, groups[0].size)  # type: ignore[call-arg]
        Calls.__init__(self, groups, is_borrowed=is_borrowed)
        self._options = Backend.Options(NAME, timeout)

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        """Not for `new_group`, which would hand us to NCCL as the communicator to split."""
        return sys._getframe(1).f_code.co_name != "_get_split_source"

    def split(self, store: Any, ranks: list[int], options: Any) -> "CollectivesBackend | None":
        if self._rank not in ranks:
            if IS_BEFORE_2_16:  # which would crash on None
                raise ArgumentError(
                    f"split_ranks leaves out rank {self._rank}; give it a list of its own"
                )
            return None
        seconds = options._timeout.total_seconds()
        groups = [subgroup_with_timeout(group, ranks, seconds) for group in self.groups]
        return CollectivesBackend(groups, options._timeout)
