"""How a message fails, is lost, or is seen to wait for its peer."""

import numpy as np
import pytest

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.errors import CollectiveError
from tests.support.fake_driver import ILLEGAL_ADDRESS
from tests.support.fake_gpus import LARGE, wait_until
from tests.support.messages import payload, room_for


@pytest.mark.parametrize(("size", "fingerprint"), [(1000, 8), (8, 7), (1001, 7), (30000, 7)])
def test_a_recv_that_differs_from_its_send_fails_with_its_output_untouched(gpus, size, fingerprint):
    a, b = gpus.group()
    a.send(1, payload(1000), fingerprint=7)
    b.recv(0, out := payload(size) * 0, fingerprint=fingerprint)
    b.synchronize()
    assert (b.status.fault, b.status.number, b.status.absent) == (abi.MISMATCH, b.number, 1 << 0)
    assert not out.any()


def test_on_nccl_the_receiver_sees_another_fingerprint(gpus):
    a, b = gpus.group(route="nccl")
    a.send(1, payload(8), fingerprint=7)
    b.recv(0, payload(8), fingerprint=8)
    b.synchronize()
    a.synchronize()
    assert (a.status.fault, b.status.fault, b.status.number) == (0, abi.MISMATCH, b.number)


@pytest.mark.parametrize("is_send", [False, True])
@pytest.mark.parametrize("ending", ["deadline", "abort"])
def test_a_kernel_gives_up_on_an_absent_peer(gpus, is_send, ending):
    a, _, _ = gpus.group(3)
    a.status.timeout_ns = 10**6 if ending == "deadline" else 1 << 62
    (a.send if is_send else a.recv)(2, payload(LARGE if is_send else 8))
    a.status.abort = ending == "abort"
    a.synchronize()
    assert (a.status.fault, a.status.number, a.status.absent) == (abi.DEADLINE, a.number, 1 << 2)


def test_a_send_behind_a_failure_delivers_nothing(gpus):
    a, b = gpus.group()
    gate = gpus.driver.gate(a.stream)
    a.send(1, x := payload(8))
    a.status.fault = abi.MISMATCH
    gate.set()
    a.synchronize()
    b.status.timeout_ns = 10**6
    b.recv(0, out := x * 0)
    b.synchronize()
    assert b.status.fault == abi.DEADLINE and not out.any()


def test_a_failed_group_declines_messages(gpus):
    a, _ = gpus.group()
    a.status.abort = 1
    assert a.send(1, payload(8)) is a.isend(1, payload(8)) is NotImplemented
    assert gpus.driver.log == []


@pytest.mark.parametrize("cause", ["fault", "abort", "leave"])
@pytest.mark.parametrize("is_connected", [False, True])
def test_a_pending_message_is_lost(gpus, cause, is_connected):
    _, b = gpus.group(connects_at_once=is_connected)
    request = b.irecv(0, payload(8))
    if cause == "leave":
        b.channel(0, False).leave()
    else:
        setattr(b.status, cause, 1)
    wait_until(request.is_completed)
    request.wait()
    assert b.lost == [b.number] and gpus.driver.log == [] and b.channel(0, False).is_idle()


@pytest.mark.parametrize("route", ["ring", "nccl"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_message_on_a_channel_that_was_left_is_lost(gpus, route, is_async):
    a, _ = gpus.group(route=route)
    a.connect(1, True)
    a.channel(1, True).leave()
    if request := a.send(1, payload(8), is_async=is_async):
        request.wait()
    assert a.lost == [a.number] and gpus.driver.log == []


def test_an_error_in_the_background_is_raised_by_wait(gpus):
    a, _ = gpus.group(connects_at_once=False)
    request = a.isend(1, payload(8))
    gpus.driver.errors["cuLaunchKernel"] = ILLEGAL_ADDRESS
    a.connect(1, True)
    wait_until(request.is_completed)
    with pytest.raises(CollectiveError, match=f"error {ILLEGAL_ADDRESS}"):
        request.wait()


def test_a_message_whose_posting_fails_is_not_left_pending(gpus):
    _, b = gpus.group()
    gpus.driver.errors.update(cuEventCreate=ILLEGAL_ADDRESS, cuEventRecord=ILLEGAL_ADDRESS)
    with pytest.raises(CollectiveError, match=f"error {ILLEGAL_ADDRESS}"):
        b.irecv(0, payload(8))
    wait_until(b.channel(0, False).is_idle)
    assert gpus.driver.log == []


def test_an_error_of_nccls_is_raised_with_its_group_closed(gpus):
    a, _ = gpus.group(route="nccl")
    gpus.nccl.errors["ncclSend"] = 3
    for _ in range(2):  # the fake refuses to open a group within another
        with pytest.raises(CollectiveError, match="error -3"):
            a.send(1, payload(8))


@pytest.mark.parametrize("is_send", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_message_is_stalled_from_its_streams_arrival_until_its_peers(gpus, is_send, is_async):
    a, b = gpus.group()
    x, channel = payload(LARGE if is_send else 8), a.channel(1, is_send)
    gate = gpus.driver.gate(a.stream)
    (a.send if is_send else a.recv)(1, x, is_async=is_async)
    assert channel.stalled() is None
    gate.set()
    wait_until(channel.stalled)
    assert channel.stalled()[0] == a.number
    (b.recv if is_send else b.send)(0, x.copy())
    wait_until(channel.is_idle)
    assert channel.stalled() is None and not a.status.fault


def test_a_send_that_lies_in_the_ring_is_not_stalled(gpus):
    a, _ = gpus.group()
    a.send(1, payload(1 << 20))
    a.synchronize()
    assert a.channel(1, True).stalled() is None


def test_a_channel_that_was_left_is_not_stalled(gpus):
    _, b = gpus.group()
    b.recv(0, *room_for(payload(8)))
    wait_until((channel := b.channel(0, False)).stalled)
    channel.leave()
    assert channel.stalled() is None


@pytest.mark.parametrize("route", ["ring", "nccl"])
def test_a_recv_beside_a_graph_that_holds_one_fails_the_group(gpus, route):
    (a, b), driver, x = gpus.group(route=route), gpus.driver, np.zeros(8, np.uint8)
    driver.begin_capture(b.stream)
    b.recv(0, x.copy())
    driver.replay(driver.end_capture(b.stream), driver.stream())
    wait_until(
        lambda: b.marks[0, 1].count if route == "nccl" else b.group.ring(0, 1).is_locked(False)
    )
    b.recv(0, x.copy())
    wait_until(lambda: b.status.fault)
    assert (b.status.fault, b.status.number) == (abi.SIDE_BY_SIDE, 2)
    a.send(1, x), a.send(1, x)
