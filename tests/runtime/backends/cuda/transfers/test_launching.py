"""When a message is launched, and on which stream: native/channel.h."""

import pytest

from collectives_runtime.backends.cuda.kernels import abi
from tests.support.fake_gpus import LARGE, wait_until
from tests.support.messages import payload, room_for, wrong


def streams_of_kernels(gpus):
    return [kernel.stream for kernel in gpus.driver.launched("transfer")]


def test_a_blocking_exchange_is_one_kernel_on_the_callers_stream(gpus):
    a, _, _ = gpus.group(3, share=8)
    outs = room_for(x := payload(1 << 20), x)
    assert a.exchange([(1, x), (2, x)], [(1, outs[0]), (2, outs[1])]) is None
    (kernel,) = gpus.driver.launched("transfer")
    assert (kernel.stream, kernel.details["blocks"]) == (a.stream, 4)


def test_sends_go_on_the_callers_stream_while_the_ring_has_room(gpus):
    a, _ = gpus.group()
    x = payload(abi.LANE_BYTES // 16 - abi.CACHE_LINE)
    requests = [a.isend(1, x) for _ in range(17)]
    a.await_offer(1, True)
    assert streams_of_kernels(gpus) == [a.stream] * 16
    assert [request.is_completed() for request in requests] == [True] * 16 + [False]


def test_a_waiting_send_is_launched_once_a_recv_has_made_room(gpus):
    a, b = gpus.group()
    x = payload(abi.LANE_BYTES // 16 - abi.CACHE_LINE)
    *_, last = (a.isend(1, x) for _ in range(17))
    a.await_offer(1, True)
    b.recv(0, *room_for(x))
    wait_until(last.is_completed)
    assert not a.status.fault


def test_a_small_send_does_not_make_its_stream_wait_for_an_earlier_one(gpus):
    a, _ = gpus.group()
    gate = gpus.driver.gate(other := gpus.driver.stream())
    a.isend(1, payload(8), stream=other)
    request = a.isend(1, payload(8))
    later = gpus.driver.enqueue(a.stream)
    gate.set()
    wait_until(request.is_completed)
    first, second = gpus.driver.launched("transfer")
    assert second.follows(first) and not later.follows(first)


def test_a_recv_has_no_kernel_until_its_send_has_begun(gpus):
    a, b = gpus.group()
    (out,) = room_for(x := payload(8))
    request, gate = b.irecv(0, out), gpus.driver.gate(a.stream)
    a.send(1, x)
    b.await_offer(0, False)
    assert streams_of_kernels(gpus) == [a.stream] and not request.is_completed()
    gate.set()
    wait_until(request.is_completed)
    assert not wrong([out], [x])


def test_a_recv_is_launched_by_its_wait_and_holds_up_only_what_follows_that(gpus):
    _, b = gpus.group()
    before = gpus.driver.enqueue(b.stream)
    request = b.irecv(0, *room_for(payload(8)))
    between = gpus.driver.enqueue(b.stream)
    b.await_offer(0, False)
    assert streams_of_kernels(gpus) == []
    request.wait()
    (kernel,) = gpus.driver.launched("transfer")
    assert kernel.follows(before) and not kernel.follows(between)
    assert gpus.driver.enqueue(b.stream).follows(kernel)


@pytest.mark.parametrize("late", [0, 1])
def test_a_large_message_has_no_kernel_until_both_streams_have_reached_it(gpus, late):
    a, b = members = gpus.group()
    (out,) = room_for(x := payload(LARGE))
    gate = gpus.driver.gate(members[late].stream)
    requests = a.isend(1, x), b.irecv(0, out)
    members[1 - late].await_offer(late, is_send=bool(late))
    assert streams_of_kernels(gpus) == []
    gate.set()
    wait_until(lambda: all(request.is_completed() for request in requests))
    assert not wrong([out], [x])


def test_an_earlier_messages_offer_does_not_launch_the_next(gpus):
    a, b = gpus.group()
    outs = room_for(x := payload(8), x)
    first, second = (b.irecv(0, out) for out in outs)
    b.await_offer(0, False)
    a.send(1, x)
    wait_until(first.is_completed)
    b.await_offer(0, False)
    assert len(streams_of_kernels(gpus)) == 2 and not second.is_completed()


@pytest.mark.parametrize("route", ["ring", "nccl"])
def test_a_waiting_recv_holds_up_no_other_direction_peer_or_collective(gpus, route):
    a, b, c = gpus.group(3, route=route)
    outs = room_for(x := payload(8), x, x)
    waiting = a.irecv(1, outs[0])
    a.send(1, x)
    a.recv(2, outs[1])
    a.collective()
    b.recv(0, outs[2])
    c.send(0, x)
    a.synchronize()
    assert not waiting.is_completed()
    b.send(0, x)
    wait_until(waiting.is_completed)
    assert not wrong(outs, [x] * 3)


@pytest.mark.parametrize("route", ["ring", "nccl"])
def test_a_non_blocking_message_connects_in_the_background(gpus, route):
    a, b = gpus.group(route=route, connects_at_once=False)
    outs = room_for(*(xs := [payload(8), payload(8, 1)]))
    requests = [a.isend(1, x) for x in xs] + [b.irecv(0, out) for out in outs]
    assert (a.connects, b.connects) == ([(1, True, False)], [(0, False, False)])
    assert gpus.driver.log == []
    a.connect(1, True)
    b.connect(0, False)
    wait_until(lambda: all(request.is_completed() for request in requests))
    assert not wrong(outs, xs)


@pytest.mark.parametrize("is_async", [False, True])
def test_all_channels_start_connecting_before_any_is_waited_for(gpus, is_async):
    a, _ = gpus.group(connects_at_once=False)
    if request := a.exchange([(1, payload(8))], [(1, payload(8))], is_async=is_async):
        request.wait()
    assert a.connects == [(1, True, False), (1, False, False), (1, True, True), (1, False, True)]


def test_flush_launches_all_that_is_pending(gpus):
    _, b = gpus.group()
    for out in room_for(payload(8), payload(8)):
        b.irecv(0, out)
    b.channel(0, False).flush()
    first, second = gpus.driver.launched("transfer")
    assert second.follows(first) and not b.channel(0, False).is_idle()


def test_all_ranks_launch_on_nccl_in_one_order_of_directions(gpus):
    """NCCL may block a host in a launch until the peer has made its own."""
    members, x = gpus.group(3, route="nccl"), payload(8)
    directions = [(s, r) for s in range(3) for r in range(3) if s != r]
    numbers = {members[0].group.communicator_number(ends): ends for ends in directions}
    for me, member in enumerate(members):
        peers, seen = [(me + 2) % 3, (me + 1) % 3], len(gpus.driver.launched("nccl"))
        member.exchange([(p, x) for p in peers], [(p, x.copy()) for p in peers])
        calls = gpus.driver.launched("nccl")[seen:]
        order = [numbers[call.details["communicator"]] for call in calls]
        assert order == [ends for ends in directions if me in ends]
        assert not any(a.follows(b) for a in calls for b in calls)
        assert all(map(gpus.driver.enqueue(member.stream).follows, calls))


@pytest.mark.parametrize("size", [0, 100])
def test_a_message_on_nccl_has_a_header_and_lies_between_two_marks(gpus, size):
    a, b = gpus.group(route="nccl")
    b.recv(0, *room_for(x := payload(size)), fingerprint=1234)
    marks = b.marks[0, 1]
    wait_until(lambda: marks.count)
    assert (marks.count, marks.number) == (1, b.number)
    a.send(1, x, fingerprint=1234)
    b.synchronize()
    assert (marks.count, marks.heard, b.status.fault) == (2, 1234, 0)
    assert [work.name for work in gpus.driver.log] == ["mark", "nccl", "mark"] * 2
    for is_send, call in enumerate(gpus.driver.launched("nccl")):
        posts = [(sends, peer, count) for sends, peer, _, count in call.details["posts"]]
        assert posts == [(is_send, is_send, count) for count in (8, size) if count]
