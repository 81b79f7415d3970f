"""What calls on NCCL leave to be compared."""

import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.nccl.terms import TermReader
from collectives_runtime.faults.comparison import weight_of
from tests.support.fake_gpus import ALL_REDUCE, SENDS_AND_RECVS


def reader_of(member):
    return TermReader(member.communicator, member.marks[None], 1)


def replays_of(reader):
    return np.frombuffer(reader.take().replays)


def captured(gpus, member, calls=1):
    gpus.driver.begin_capture(member.stream)
    for _ in range(calls):
        member.launch(member.nccl_launcher(ALL_REDUCE))
    return gpus.driver.end_capture(member.stream)


@pytest.mark.parametrize("position", [0, 2])
def test_each_call_leaves_one_term_and_its_steps_none(gpus, position):
    a = gpus.group(3)[position]
    a.launch(a.nccl_launcher(ALL_REDUCE, fingerprint=2**32 - 1))
    a.communicator.mark(a.stream, 2, 9, True)
    a.launch(a.nccl_launcher(ALL_REDUCE, is_marked=False))
    a.communicator.mark(a.stream, 2, 9, False)
    captured(gpus, a)
    reader = reader_of(a)
    numbers, calls, _ = reader.take()
    assert np.frombuffer(numbers, np.int64).tolist() == [1, 2, 3]
    assert (np.frombuffer(calls) / weight_of(position, 3)).tolist() == [2**32 - 1, 9, 7]
    assert reader.take() is None


@pytest.mark.parametrize(
    ("due", "balances"),
    [([1, 2, 3], True), ([1, 2, 4], False), ([2, 1, 3], False), ([0, 2, 3], False)],
)
def test_balances_cancel_only_if_each_rank_expects_what_it_is_sent(gpus, due, balances):
    members, x, total = gpus.group(3), np.zeros(8, np.uint8), 0
    for me, member in enumerate(members):
        expected = due if me == 1 else [1, 2, 3]
        slices = [(0, me + 1, 0, count) for count in expected]
        gpus.driver.begin_capture(member.stream)  # so that nothing runs
        member.launch(member.nccl_launcher(SENDS_AND_RECVS), [x], [x], slices)
        gpus.driver.end_capture(member.stream)
        total += np.frombuffer(reader_of(member).take().calls).item()
    assert (total == 0) == balances


@pytest.mark.parametrize(
    ("ours", "theirs"), [("ABeA", "ABeA"), ("AB", "BA"), ("AA", "AB"), ("eA", "Ae")]
)
def test_digests_follow_the_order_of_graphs_and_eager_calls(gpus, ours, theirs):
    digests = []
    for member, order in zip(gpus.group(), (ours, theirs), strict=True):
        graphs = {name: captured(gpus, member, calls=2) for name in "AB"}
        for name in order:
            if name == "e":
                member.launch(member.nccl_launcher(ALL_REDUCE))
            else:
                gpus.driver.replay(graphs[name], member.stream)
        member.synchronize()
        assert not member.status.fault
        digests.append(replays_of(reader_of(member)))
    assert len(digests[0]) == 2 * len(ours.replace("e", ""))
    assert (digests[0][-1] == digests[1][-1]) == (ours == theirs)


def test_slots_that_were_overwritten_or_are_on_their_way_are_not_read(gpus):
    (a,), last = gpus.group(1), 2**32 + 5
    reader, marks = reader_of(a), a.marks[None]
    reader._read, marks.replayed = last - abi.REPLAY_SLOTS - 10, last
    for step in range(reader._read, last):
        marks.replays[step % abi.REPLAY_SLOTS] = step % 2**32 << 32 | 3
    np.testing.assert_array_equal(replays_of(reader), [np.nan] * 9 + [3] * abi.REPLAY_SLOTS)
    marks.replays[last % abi.REPLAY_SLOTS] = last % 2**32 << 32 | 4
    assert replays_of(reader).tolist() == [4]


def test_a_graph_that_starts_inside_another_fails_the_group(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    other = captured(gpus, a)
    driver.begin_capture(a.stream)
    a.communicator.mark(a.stream, 2, 7, True)
    driver.replay(driver.end_capture(a.stream), a.stream)
    a.synchronize()
    driver.replay(other, a.stream)
    a.synchronize()
    assert (a.status.fault, a.status.number) == (abi.SIDE_BY_SIDE, 1)
