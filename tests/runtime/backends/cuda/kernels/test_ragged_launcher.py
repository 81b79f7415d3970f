"""A call's own slices in place of its plan's counts: native/launchers.c, on the emulator."""

from unittest import mock

import numpy as np

from collectives_runtime.backends.cuda.extension import LaunchArguments, native
from collectives_runtime.ops.specs import check_call
from collectives_runtime.ops.uneven import UNEVEN_ALL_TO_ALL
from tests.support.emulator import EmulatedGroup
from tests.support.messages import payload, wrong

#: Rows, by sender and receiver. Only the plan's pieces are whole packets.
PLANNED, OWN = np.full((2, 2), 4), np.array([[1, 900], [0, 5]])


def test_slices_hold_for_one_call():
    group, row, launchers = EmulatedGroup(2), 12, []
    for rank in range(2):
        counts = {"send_counts": PLANNED[rank].tolist(), "recv_counts": PLANNED[:, rank].tolist()}
        call = check_call(UNEVEN_ALL_TO_ALL, (8, row), "uint8", 2, **counts)
        with mock.patch.object(group, "on_stream", lambda call, dimensions, thunk, rank: thunk):
            launchers.append(group.plan_uneven(call, rank).native)

    for rows, is_own in ((OWN, True), (PLANNED, False), (OWN.T, True)):
        sizes = rows * row
        pieces = [[payload(sizes[s, r], 2 * s + r) for r in range(2)] for s in range(2)]

        def run(rank, sizes=sizes, pieces=pieces, is_own=is_own):
            sent, due = sizes[rank], sizes[:, rank]
            x, out = np.concatenate(pieces[rank]), np.zeros(due.sum() + 16, np.uint8)
            slices = np.stack([sent.cumsum() - sent, sent, due.cumsum() - due, due], axis=1)
            sides, how = ([(a.ctypes.data,)] for a in (x, out)), LaunchArguments(0, 1)
            native.launch(launchers[rank], how, *sides, slices.tobytes() if is_own else None)
            return out

        wanted = [np.pad(np.concatenate(column), (0, 16)) for column in zip(*pieces, strict=True)]
        assert not wrong(group.on_each_rank(run), wanted)
