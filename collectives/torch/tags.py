"""On CPUs a message finds the recv that has its tag, as on Gloo.

A group's messages match in order, so those with a tag travel in further groups, of two ranks.
"""

import threading

from collectives.api.for_torch import GroupForTorch
from collectives.api.group import side_group
from collectives_runtime.groups.plan_cache import CallKey

#: Tags that leave the same remainder share a group, and so keep their order. There must be a bound,
#: as a tag may count steps. It is a prime, as tags are often multiples of 10 or of 2.
_GROUPS_PER_PEER = 61


class TaggedGroups:
    """Those beside one group, with which they close."""

    def __init__(self, group: GroupForTorch) -> None:
        self._group, self._lock = group, threading.Lock()
        self.groups: dict[tuple[int, int], GroupForTorch] = {}

    def route(self, message: CallKey) -> tuple[GroupForTorch, CallKey]:
        """The group for a send or recv, and its key there."""
        name, algorithm, peer, tag = message
        group, key = self._group, (peer, tag % _GROUPS_PER_PEER)
        with self._lock:
            if key not in self.groups and peer != group.rank and 0 <= peer < group.size:
                pair = side_group(group, sorted([group.rank, peer]), f"tag {key[1]}")
                self.groups |= {key: GroupForTorch(pair)} if pair else {}
        if key not in self.groups:
            return group, message
        return self.groups[key], (name, algorithm, int(peer > group.rank), tag)
