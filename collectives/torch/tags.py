"""On CPUs a message finds the recv that has its tag, as on Gloo.

A group's messages match in order, so those with a tag travel in further groups, of two ranks.
"""

import threading

from collectives.api.group import Group, called_through_torch, side_group

#: Tags that leave the same remainder share a group, and so keep their order. There must be a bound,
#: as a tag may count steps. It is a prime, as tags are often multiples of 10 or of 2.
_GROUPS_PER_PEER = 61


class TaggedGroups:
    """Those beside one group, with which they close."""

    def __init__(self, group: Group) -> None:
        self._group, self._lock = group, threading.Lock()
        self.groups: dict[tuple[int, int], Group] = {}

    def route(self, peer: int, tag: int) -> tuple[Group, int]:
        """The group for a message, and the peer's position in it."""
        group, key = self._group, (peer, tag % _GROUPS_PER_PEER)
        with self._lock:
            if key not in self.groups and peer != group.rank and 0 <= peer < group.size:
                pair = side_group(group, sorted([group.rank, peer]), f"tag {key[1]}")
                self.groups |= {key: called_through_torch(pair)} if pair else {}
        return (self.groups[key], int(peer > group.rank)) if key in self.groups else (group, peer)
