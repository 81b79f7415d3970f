"""The host back end."""

from collections.abc import Callable

import numpy as np

from ..calls import Call
from ..communicator import Communicator
from ..errors import ArgumentError
from ..faults.journal import fingerprint_of
from ..library import LibraryThunk
from ..memory import as_bytes
from ..mpi.control import MpiControl
from ..thunks import CollectiveThunk
from .mpi_library import MpiLibrary


class HostCommunicator(Communicator):
    control: MpiControl

    def _connect(self) -> None:
        self._library = MpiLibrary(self.control)

    def _collective_thunk(self, call: Call) -> CollectiveThunk:
        if call.algorithm not in ("auto", "mpi"):
            raise ArgumentError(
                f"algorithm {call.algorithm!r} is not on the host back end; use 'auto' or 'mpi'"
            )
        fingerprint = fingerprint_of(str(call))

        def guard(launch: Callable[[], None]) -> None:
            self._agree(fingerprint)
            launch()

        return LibraryThunk(call, self.position, self._library, self.memory, guard)

    def _transfer(self, array: np.ndarray, peer: int, fingerprint: int, *, sending: bool) -> None:
        self.control.pair(peer, fingerprint, sending=sending)
        message = [(peer, as_bytes(array))]
        self._library.exchange(message if sending else [], [] if sending else message)
