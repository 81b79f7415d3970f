"""What native/nccl.c asks of NCCL for a collective, and the marks around that."""

import numpy as np
import pytest

from collectives_runtime.errors import CollectiveError
from tests.support import fake_gpus
from tests.support.fake_gpus import ALL_REDUCE, SENDS_AND_RECVS, address, wait_until

UINT8, TYPE, OP, ROOT = 1, 7, 2, 3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("all_reduce", {"type": TYPE, "op": OP}),
        ("reduce", {"type": TYPE, "op": OP, "root": ROOT}),
        ("reduce_scatter", {"type": TYPE, "op": OP}),
        ("all_gather", {"type": UINT8}),
        ("broadcast", {"type": UINT8, "root": ROOT}),
    ],
)
def test_a_collective_lies_between_two_marks(gpus, name, options):
    (a,), (x, out) = gpus.group(1), np.zeros((2, 5))
    a.number = 20
    a.launch(a.nccl_launcher(getattr(fake_gpus, name.upper()), 5, (TYPE, OP, ROOT)), [x], [out])
    assert [(work.name, work.stream, work.details) for work in gpus.driver.log] == [
        ("write", a.stream, {"value": 2 * 21 + 1}),
        (name, a.stream, {"x": address(x), "out": address(out), "count": 5, **options}),
        ("write", a.stream, {"value": 2 * 21}),
    ]
    a.synchronize()
    assert a.marks[None].eager == 2 * 21


def test_in_a_graph_the_marks_move_with_each_replay(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    driver.begin_capture(a.stream)
    a.communicator.mark(a.stream, 5, 7, True)
    gate = driver.gate(a.stream)
    a.launch(a.nccl_launcher(ALL_REDUCE, is_marked=False))
    a.communicator.mark(a.stream, 5, 7, False)
    a.launch(a.nccl_launcher(ALL_REDUCE))
    graph, marks = driver.end_capture(a.stream), a.marks[None]
    for _ in range(2):
        driver.replay(graph, a.stream)
    wait_until(lambda: marks.count)
    assert (marks.count, marks.started, marks.number) == (1, 1, 5)
    gate.set()
    a.synchronize()
    assert (marks.count, marks.started, marks.number, marks.eager) == (8, 4, a.number, 0)


def test_a_calls_own_slices_replace_those_of_its_plan(gpus):
    members, xs = gpus.group(), np.arange(1, 17, dtype=np.uint8).reshape(2, 8)
    # By rank and peer: the start and bytes of the send, and then of the recv.
    planned = [[(0, 0, 0, 0), (0, 2, 0, 2)], [(0, 2, 0, 2), (0, 0, 0, 0)]]
    own = [[(7, 1, 0, 1), (1, 3, 0, 0)], [(0, 0, 1, 3), (0, 0, 0, 0)]]
    launchers = [
        m.nccl_launcher(SENDS_AND_RECVS, 4, slices=s) for m, s in zip(members, planned, strict=True)
    ]

    def run(slices):
        outs = np.full((2, 4), 99, np.uint8)
        for me, member in enumerate(members):
            member.launch(launchers[me], [xs[me]], [outs[me]], slices[me])
        for member in members:
            member.synchronize()
        return outs.tolist()

    assert run(own) == [[8, 99, 99, 99], [99, 2, 3, 4]]
    assert run([None, None]) == [[9, 10, 0, 0], [1, 2, 0, 0]]
    assert [work.name for work in gpus.driver.log[:3]] == ["write", "nccl", "write"]


@pytest.mark.parametrize("is_send", [False, True])
def test_a_slice_that_would_connect_a_direction_is_declined(gpus, is_send):
    (a, b), x = gpus.group(), np.zeros(8, np.uint8)
    launcher = a.nccl_launcher(SENDS_AND_RECVS, slices=np.zeros((2, 4)))
    slices = [(0, 0, 0, 0), (0, 8, 0, 0) if is_send else (0, 0, 0, 8)]
    a.is_connected[1, int(is_send)] = False
    assert a.launch(launcher, [x], [x], slices) is NotImplemented and gpus.driver.log == []
    a.is_connected[1] = ~a.is_connected[1]
    assert a.launch(launcher, [x], [x], slices) is None
    # So that the recv ends.
    b.launch(b.nccl_launcher(SENDS_AND_RECVS, slices=[(0, 8, 0, 0), (0, 0, 0, 0)]), [x])


def test_other_collectives_decline_slices(gpus):
    (a,) = gpus.group(1)
    assert a.launch(a.nccl_launcher(ALL_REDUCE), slices=[(0, 1, 0, 1)]) is NotImplemented
    assert gpus.driver.log == []


def test_a_communicator_that_has_ended_is_not_called(gpus):
    (a,) = gpus.group(1)
    a.communicator.has_ended = True
    with pytest.raises(CollectiveError, match="error -5"):
        a.launch(a.nccl_launcher(ALL_REDUCE))
    assert gpus.driver.launched("all_reduce") == []
