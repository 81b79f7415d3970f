"""Messages through a store, which holds one key for each rank however long the job runs."""

import itertools
import struct
from collections.abc import Sequence
from typing import Any

#: A `torch.distributed.Store`.
Store = Any

#: The sender, its count of messages, the length of this one, and how many ranks share its keys.
_HEADER = struct.Struct("<IQQI")
#: A longer message is written once, under keys of its own, so that inboxes stay small.
_INLINE_BYTES, _INLINE_BYTES_FOR_SEVERAL = 2 << 10, 128
#: TCPStore drops a client that sends a value of more than 8 MiB.
_CHUNK_BYTES = 4 << 20
_FULL_BYTES = 256 << 10
_ABSENT = b"\0absent"


def peek(store: Store, key: str) -> bytes:
    """The value, or nothing. `get` would wait for a missing key, even just after a `check`."""
    value: bytes = store.compare_set(key, _ABSENT, _ABSENT)
    return b"" if value == _ABSENT else value


class Inbox:
    """Senders append to the receiver's key, in one step, so one that dies holds up no other."""

    def __init__(self, store: Store, prefix: str, rank: int) -> None:
        self._store, self._prefix, self._rank = store, prefix, rank
        self._serials = itertools.count()
        #: How much of the key's value has been received already.
        self._offset = 0

    def send(self, ranks: Sequence[int], message: bytes) -> None:
        serial = next(self._serials)
        is_inline = len(message) <= max(_INLINE_BYTES // len(ranks), _INLINE_BYTES_FOR_SEVERAL)
        entry = _HEADER.pack(self._rank, serial, len(message), 0 if is_inline else len(ranks))
        if is_inline:
            entry += message
        else:
            for start in range(0, len(message), _CHUNK_BYTES):
                key = self._part_key(self._rank, serial, start)
                self._store.set(key, message[start : start + _CHUNK_BYTES])
        for rank in ranks:
            self._store.append(self._key(rank), entry)

    def receive(self) -> list[tuple[int, bytes]]:
        """Senders and messages. With none, this is one request to the store."""
        key, messages = self._key(self._rank), []
        value = peek(self._store, key)
        while self._offset < len(value):
            sender, serial, length, readers = _HEADER.unpack_from(value, self._offset)
            self._offset += _HEADER.size
            if readers:
                message = self._take(sender, serial, length, readers)
            else:
                message = value[self._offset : self._offset + length]
                self._offset += length
            messages.append((sender, message))
        # Emptying the key sends its value back, and fails if more has come. So wait for a lull.
        is_due = value and (not messages or len(value) > _FULL_BYTES)
        if is_due and not self._store.compare_set(key, value, b""):
            self._offset = 0
        return messages

    def delete_all(self, size: int) -> None:
        """Only when no rank sends any more: FileStore's append spins if its key vanishes."""
        for rank in range(size):
            self._store.delete_key(self._key(rank))

    def _key(self, rank: int) -> str:
        return f"{self._prefix}/inbox/{rank}"

    def _part_key(self, sender: int, serial: int, part: int | str) -> str:
        return f"{self._prefix}/message/{sender}/{serial}/{part}"

    def _take(self, sender: int, serial: int, length: int, readers: int) -> bytes:
        """The last of its readers deletes it."""
        keys = [self._part_key(sender, serial, start) for start in range(0, length, _CHUNK_BYTES)]
        message = b"".join(map(self._store.get, keys))
        if readers > 1:
            keys.append(self._part_key(sender, serial, "readers"))
        if readers == 1 or self._store.add(keys[-1], 1) == readers:
            for key in keys:
                self._store.delete_key(key)
        return message
