"""The simulated back end: one thread does a call's work for all, once all have arrived."""

import numpy as np

from .. import routes
from ..algorithms import REDUCTIONS, LaunchDimensions
from ..calls import Call
from ..communicator import Communicator
from ..faults.journal import fingerprint_of
from ..memory import as_bytes
from ..numerics import reduce_in_order
from ..thunks import CollectiveThunk
from .cluster import ThreadControl


class SimulatedThunk(CollectiveThunk):
    def __init__(self, call: Call, control: ThreadControl) -> None:
        super().__init__(call, control.health.position, LaunchDimensions("simulated"))
        self._control, self._fingerprint = control, fingerprint_of(str(call))

    def __call__(self, x: np.ndarray, *, out: np.ndarray | None) -> None:
        flat = x.reshape(-1), None if out is None else out.reshape(-1)
        self._control.meet(self._fingerprint, flat, self._run_for_all)

    def _run_for_all(self, operands: list[tuple[np.ndarray, np.ndarray]]) -> None:
        call = self.call
        inputs, outputs = zip(*operands, strict=True)
        if call.kind in REDUCTIONS:
            total = reduce_in_order(inputs, call.op)
            for position, out in enumerate(outputs):
                if out is not None:
                    start = position * out.size if call.kind == "reduce_scatter" else 0
                    out[...] = total[start : start + out.size]
            return
        for position, out in enumerate(outputs):
            transfers = routes.incoming(call, position)
            if not transfers:
                as_bytes(out).fill(0)
            for source, _, source_start, target_start, length in transfers:
                piece = inputs[source][source_start : source_start + length]
                out[target_start : target_start + length] = piece


class SimulatedCommunicator(Communicator):
    """Takes any back end's `algorithm=`, so that code written for a cluster runs unchanged."""

    control: ThreadControl

    def _collective_thunk(self, call: Call) -> CollectiveThunk:
        return SimulatedThunk(call, self.control)

    def _transfer(self, array: np.ndarray, peer: int, fingerprint: int, *, sending: bool) -> None:
        self.control.pair(peer, fingerprint, sending=sending, array=array)
