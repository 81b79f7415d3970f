"""Messages arrive whole and in order, through native/channel.c and transfer.cu on a fake driver."""

import itertools
import random

import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels import abi
from tests.support.fake_gpus import LARGE, wait_until
from tests.support.messages import payload, room_for, wrong

SLICE = 32 << 10
on_both_routes = pytest.mark.parametrize("route", ["ring", "nccl"])


def finish(members, requests=()):
    for request in requests:
        request.wait()
    for member in members:
        member.synchronize()
    assert [(member.status.fault, member.lost) for member in members] == [(0, [])] * len(members)


@on_both_routes
@pytest.mark.parametrize(("x_offset", "out_offset"), [(0, 0), (1, 4), (8, 3)])
def test_awkward_sizes_arrive_and_touch_nothing_else(gpus, route, x_offset, out_offset):
    a, b = gpus.group(route=route)
    for size in (0, 1, 15, 16, 17, 128, 129, SLICE - 1, SLICE, SLICE + 1, 33 * SLICE + 5):
        x, memory = payload(size + x_offset, size)[x_offset:], np.zeros(size + 64, np.uint8)
        a.send(1, x)
        b.recv(0, memory[out_offset : out_offset + size])
        finish([a, b])
        assert not wrong([memory], [np.pad(x, (out_offset, 64 - out_offset))]), size


@pytest.mark.parametrize("shares", [(2, 6), (6, 4)])
def test_a_message_may_outgrow_the_ring_whatever_the_two_grids(gpus, shares):
    a, b = gpus.group(share=shares)
    xs = [payload(1000), payload(LARGE + 3 * SLICE + 7, 1), payload(3, 2)]
    outs = room_for(*xs)
    for x, out in zip(xs, outs, strict=True):
        a.send(1, x)
        b.recv(0, out)
    finish([a, b])
    assert not wrong(outs, xs)
    grids = [kernel.details["blocks"] for kernel in gpus.driver.launched("transfer")]
    assert grids == [1, 1, shares[0] // 2, shares[1] // 2, 1, 1]


@on_both_routes
@pytest.mark.parametrize("is_async", [False, True])
def test_arrays_may_have_gaps(gpus, route, is_async):
    a, b = gpus.group(route=route)
    x, memory = payload(600).reshape(20, 30)[::2, 3:8], np.zeros((5, 30), np.uint8)
    expected = memory.copy()
    expected[:, ::3] = x.T
    requests = b.recv(0, memory[:, ::3].T, is_async=is_async), a.send(1, x, is_async=is_async)
    finish([a, b], filter(None, requests))
    assert not wrong([memory], [expected])


@on_both_routes
@pytest.mark.parametrize("waits", [(0, 1, 2), (2, 1, 0), (1,), ()])
def test_a_direction_keeps_its_order_however_it_is_waited_for(gpus, route, waits):
    a, b = gpus.group(route=route)
    xs = [payload(100, seed) for seed in range(4)]
    outs, gate = room_for(*xs), gpus.driver.gate(slow := gpus.driver.stream())
    requests = [b.irecv(0, outs[0], stream=slow), b.irecv(0, outs[1]), b.irecv(0, outs[2])]
    for k in waits:
        requests[k].wait()
    b.recv(0, outs[3])
    a.isend(1, xs[0], stream=slow)
    a.isend(1, xs[1])
    a.send(1, xs[2], stream=gpus.driver.stream())
    a.isend(1, xs[3])
    gate.set()
    finish([b])
    assert not wrong(outs, xs)


@on_both_routes
@pytest.mark.parametrize("size", [0, 100, LARGE])
def test_data_lands_though_nobody_waits(gpus, route, size):
    a, b = gpus.group(route=route)
    (out,) = room_for(x := payload(size))
    requests = b.irecv(0, out), a.isend(1, x)
    wait_until(lambda: all(request.is_completed() for request in requests))
    assert not wrong([out], [x]) and not a.status.fault and not b.status.fault


def test_data_lands_though_the_requests_are_dropped(gpus):
    a, b = gpus.group()
    xs = [payload(SLICE, seed) for seed in range(20)]  # more than the first lane holds
    outs = room_for(*xs)
    for x in xs:
        a.isend(1, x)
    for out in outs:
        b.irecv(0, out)
    wait_until(b.channel(0, False).is_idle)
    assert not wrong(outs, xs)


@pytest.mark.parametrize("manner", ["blocking", "batch", "send first", "recv first"])
def test_large_messages_cross(gpus, manner):
    members, xs = gpus.group(), [payload(LARGE, seed) for seed in range(2)]
    outs, requests = room_for(*xs), []
    for me, member in enumerate(members):
        send, recv = (1 - me, xs[me]), (1 - me, outs[1 - me])
        if manner in ("blocking", "batch"):
            requests.append(member.exchange([send], [recv], is_async=manner == "batch"))
        else:
            both = [member.isend(*send), member.irecv(*recv)]
            requests += both if manner == "send first" else both[::-1]
    finish(members, filter(None, requests))
    assert not wrong(outs, xs)


def test_batches_cross_that_need_several_kernels(gpus):
    # The first send goes ahead, so the last is in one kernel and its recv in the next.
    sizes = [1, LARGE, *[1] * (abi.MESSAGES_PER_LAUNCH - 2), LARGE]
    members, xs = gpus.group(), [payload(size, seed) for seed, size in enumerate(sizes)]
    outs = [room_for(*xs) for _ in members]
    for me, member in enumerate(members):
        gate = gpus.driver.gate(member.stream)  # keeps the progress thread out of it
        sends, recvs = ([(1 - me, array) for array in side] for side in (xs, outs[me]))
        member.exchange(sends, recvs, is_async=True).wait()
        gate.set()
    finish(members)
    assert not wrong(outs[0], xs) and not wrong(outs[1], xs)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_pending_recv_does_not_hold_up_the_send_of_a_later_exchange(gpus, is_async):
    a, b = gpus.group()
    question, *answers = payload(LARGE if is_async else 8), payload(8, 1), payload(8, 2)
    outs = room_for(question, *answers)
    a.irecv(1, outs[1])
    if request := a.exchange([(1, question)], [(1, outs[2])], is_async=is_async):
        request.wait()
    b.recv(0, outs[0])
    for answer in answers:
        b.send(0, answer)
    finish([a, b])
    assert not wrong(outs, [question, *answers])


@on_both_routes
@pytest.mark.parametrize("is_async", [False, True])
def test_a_graph_replays_its_messages_among_eager_ones(gpus, route, is_async):
    members, driver = gpus.group(route=route), gpus.driver
    xs, outs, graphs = np.zeros((2, 300), np.uint8), np.zeros((2, 300), np.uint8), []
    for me, member in enumerate(members):
        driver.begin_capture(member.stream)
        if request := member.exchange([(1 - me, xs[me])], [(1 - me, outs[me])], is_async=is_async):
            request.wait()
        graphs.append(driver.end_capture(member.stream))
    for seed in range(3):
        xs[:] = payload(600, seed).reshape(2, -1)
        for member, graph in zip(members, graphs, strict=True):
            driver.replay(graph, member.stream)
        (eager,) = room_for(x := payload(50, seed))
        finish(members, [members[0].isend(1, x), members[1].irecv(0, eager)])
        assert not wrong([*outs, eager], [*xs[::-1], x])
    assert all(member.queue.was_captured for member in members)


@pytest.mark.parametrize("seed", range(6))
def test_a_random_mix(gpus, seed):
    """All ranks go through one list of messages, so none waits for what comes later."""
    rng = random.Random(seed)
    routes = {
        ends: rng.choice(["ring"] * 3 + ["nccl"]) for ends in itertools.permutations(range(3), 2)
    }
    members = gpus.group(3, route=lambda *ends: routes[ends], connects_at_once=seed % 2)
    streams = [[member.stream, gpus.driver.stream()] for member in members]
    xs, outs, requests = [], [], []
    for _ in range(20):
        batch = []
        for sender, receiver in rng.choices(list(routes), k=rng.choice([1, 1, 2, 12])):
            xs.append(payload(rng.choice([0, 1, 100, SLICE, 2 * SLICE + 9]), len(xs)))
            outs += room_for(xs[-1])
            batch.append((sender, receiver, xs[-1], outs[-1]))
        for me, member in rng.sample(list(enumerate(members)), 3):
            sends = [(receiver, x) for sender, receiver, x, _ in batch if sender == me]
            recvs = [(sender, out) for sender, receiver, _, out in batch if receiver == me]
            if sends or recvs:
                options = {"stream": rng.choice(streams[me]), "is_async": rng.random() < 0.7}
                requests += filter(None, [member.exchange(sends, recvs, **options)])
        if requests and rng.random() < 0.5:
            rng.choice(requests).wait()
        for member in members:
            if rng.random() < 0.3:
                for link in member.channels:
                    member.connect(*link)
    for member in members:
        for link in member.channels:
            member.connect(*link)
    wait_until(lambda: all(c.is_idle() for member in members for c in member.channels.values()))
    finish(members, requests)
    assert not wrong(outs, xs)
