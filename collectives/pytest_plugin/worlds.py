"""The worlds that tests on real ranks run in."""

from __future__ import annotations

from contextlib import suppress

import collectives
from collectives.api.group import abandon, is_usable
from collectives.pytest_plugin.meetings import meet
from collectives.pytest_plugin.processes import job_processes
from collectives_runtime.errors import CollectiveError


class Worlds:
    """Keeps one world of each size, on the job's first ranks: making one on GPUs takes seconds."""

    def __init__(self, backend: str, timeout: float) -> None:
        self._backend = backend
        self._timeout = timeout
        self._by_size: dict[int, collectives.Group] = {}

    def get(self, size: int) -> collectives.Group:
        """Return the world of `size` ranks. All its members call this, and no other process."""
        if size not in self._by_size:
            self._by_size[size] = collectives.init(
                backend=self._backend, timeout=self._timeout, **job_processes().first(size)
            )
        return self._by_size[size]

    def is_usable(self, size: int) -> bool:
        return size in self._by_size and is_usable(self._by_size[size])

    def drop_if_broken(self, size: int, *, suspect: bool) -> None:
        """Forget a world that a test has broken or closed on any rank. Every process calls this.

        `suspect` says that the test ended early somewhere, so that ranks may be out of step.
        """
        if self._is_broken_anywhere(size):
            self.abandon(size)
        elif suspect:
            if world := self._by_size.get(size):
                with suppress(CollectiveError):
                    world.barrier()
                    world.synchronize()
            self.drop_if_broken(size, suspect=False)

    def abandon(self, size: int) -> None:
        """Leave a world without waiting for its other ranks."""
        if world := self._by_size.pop(size, None):
            abandon(world)

    def close(self) -> None:
        while self._by_size:
            self._by_size.popitem()[1].close()

    def _is_broken_anywhere(self, size: int) -> bool:
        is_broken = job_processes().rank < size and not self.is_usable(size)
        return bool(meet(is_broken or None))
