"""Small pieces of pinned or device memory. Allocating each would be slow, and freeing can wait."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

SLOT_BYTES = 256
_PAGE_BYTES = 64 << 10


class Slots:
    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate, self._lock = allocate, threading.Lock()
        self._pages: list[Any] = []
        self._free: list[int] = []

    def take(self, owner: object) -> int:
        """The address of one that is `owner`'s for as long as that lives. It holds anything."""
        with self._lock:
            if not self._free:
                self._pages.append(page := self._allocate(_PAGE_BYTES))
                self._free.extend(range(page.ptr, page.ptr + _PAGE_BYTES, SLOT_BYTES))
            address = self._free.pop()
        weakref.finalize(owner, self._free.append, address).atexit = False
        return address
