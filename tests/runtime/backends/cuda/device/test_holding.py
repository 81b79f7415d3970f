"""How long a call's arrays are held: native/holding.c and request.c on a fake driver."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.fake_gpus import wait_until

#: Enough that the next call asks what has finished.
MUCH = 1 << 30
each_kind = pytest.mark.parametrize("kind", ["collective", "send"])


class Owner:
    """Of a call's memory."""


def call(member, kind, nbytes=MUCH, **options):
    """A weak reference to what owns the call's arrays, and the call's request."""
    options.update(owners=(owner := Owner()), owned_bytes=nbytes)
    if kind == "collective":
        return weakref.ref(owner), member.collective(**options)[1]
    return weakref.ref(owner), getattr(member, kind)(1 - member.position, np.ones(8), **options)


def is_held(member, owner):
    member.gpu.device.take_finished()
    return owner() is not None


@pytest.mark.parametrize("route", ["ring", "nccl"])
@pytest.mark.parametrize("kind", ["collective", "send", "exchange"])
def test_tensors_are_not_held_past_a_blocking_call(gpus, kind, route):
    a, b = gpus.group(route=route)
    gpus.driver.gate(a.stream)
    if kind == "exchange":  # on NCCL, it runs on other streams
        owner = weakref.ref(tensors := Owner())
        a.exchange([(1, np.ones(8))], [(1, np.ones(8))], owners=tensors, are_all_tensors=True)
        b.exchange([(0, np.ones(8))], [(0, np.ones(8))], are_all_tensors=True)
        del tensors
    else:
        owner, _ = call(a, kind, are_all_tensors=True)
    assert owner() is None and not a.gpu.wakes


@pytest.mark.parametrize("kind", ["collective", "send", "recv"])
def test_tensors_are_held_until_wait(gpus, kind):
    a, _ = gpus.group()
    gpus.driver.gate(a.stream)
    owner, request = call(a, kind, are_all_tensors=True, is_async=True)
    assert is_held(a, owner)
    request.wait()
    assert owner() is None


def test_a_wait_on_another_stream_does_not_free_tensors_to_the_callers(gpus):
    a, _ = gpus.group()
    gate = gpus.driver.gate(a.stream)
    owner, request = call(a, "collective", are_all_tensors=True, is_async=True)
    a.gpu.stream = gpus.driver.stream()
    request.wait()
    assert is_held(a, owner)
    gate.set()
    wait_until(lambda: not is_held(a, owner))


@each_kind
@pytest.mark.parametrize("manner", ["blocking", "waited", "dropped", "dropped tensors"])
def test_other_arrays_live_until_the_gpu_is_done(gpus, kind, manner):
    a, _ = gpus.group()
    gate, options = gpus.driver.gate(a.stream), {"are_all_tensors": "tensors" in manner}
    owner, request = call(a, kind, is_async=manner != "blocking", **options)
    if manner == "waited":
        request.wait()
    else:
        del request
    assert is_held(a, owner) and a.gpu.wakes == 1 and not a.gpu.device.let_reaper_sleep()
    gate.set()
    wait_until(lambda: not is_held(a, owner))
    assert a.gpu.device.let_reaper_sleep()


def test_a_dropped_recv_keeps_its_array_while_it_is_pending(gpus):
    a, b = gpus.group()
    owner = call(b, "recv", is_async=True, are_all_tensors=True)[0]
    b.await_offer(0, False)
    assert is_held(b, owner) and not b.gpu.device.let_reaper_sleep()
    a.send(1, np.ones(8))
    wait_until(lambda: not is_held(b, owner))


def test_a_request_keeps_its_arrays_until_its_last_message_has_ended(gpus):
    a, b = gpus.group(route="nccl")
    owner = weakref.ref(arrays := Owner())
    a.exchange([(1, np.ones(8))], [(1, np.ones(8))], owners=arrays, is_async=True)
    del arrays
    wait_until(a.channel(1, True).is_idle)
    assert is_held(a, owner)
    b.send(0, np.ones(8))
    wait_until(lambda: not is_held(a, owner))


@each_kind
def test_a_later_call_frees_what_has_finished_behind_a_stuck_group(gpus, kind):
    (a, _), (stuck,) = gpus.group(), gpus.group(1)
    gpus.driver.gate(stream := gpus.driver.stream())
    of_stuck, _ = call(stuck, "collective", stream=stream)
    gate = gpus.driver.gate(a.stream)
    owner, _ = call(a, kind)
    gate.set()
    a.synchronize()
    assert owner()
    call(a, kind)
    assert owner() is None and of_stuck()


@each_kind
@pytest.mark.parametrize("is_async", [False, True])
def test_nothing_is_freed_during_a_capture(gpus, kind, is_async):
    (a, _), driver = gpus.group(), gpus.driver
    gate = driver.gate(a.stream)
    finished, _ = call(a, kind)
    gate.set()
    a.synchronize()
    a.gpu.device.parked.append(Owner())
    driver.begin_capture(a.stream)
    captured, request = call(a, kind, is_async=is_async)
    if request:
        request.wait()
    driver.end_capture(a.stream)
    assert finished() and a.gpu.device.parked
    assert captured() is None  # a graph's arrays are the user's to keep
    call(a, kind)
    assert finished() is None and not a.gpu.device.parked


def test_the_reapers_questions_do_not_spoil_a_capture(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    driver.gate(a.stream)
    call(a, "collective")
    driver.begin_capture(stream := driver.stream())
    assert a.gpu.device.take_finished() == [] and driver.misuses == []
    driver.end_capture(stream)


def test_a_host_that_holds_too_much_waits_for_all_but_its_latest_call(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    a.gpu.device.most_held_bytes = 2 * MUCH
    gates, owners = [], []
    for _ in range(2):
        gates.append(driver.gate(a.stream))
        owners.append(call(a, "collective")[0])
    driver.gate(a.stream)
    with ThreadPoolExecutor(1) as pool:
        asked = driver.queries
        third = pool.submit(call, a, "collective", 3 * MUCH)
        try:
            wait_until(lambda: driver.queries > asked + 10 or third.done())
            gates[0].set()
            wait_until(lambda: not owners[0]())
            asked = driver.queries
            wait_until(lambda: driver.queries > asked + 10 or third.done())
            assert not third.done()
        finally:
            for gate in gates:
                gate.set()
        assert third.result()[0]() and not owners[1]()


def test_a_host_does_not_wait_for_what_another_group_holds(gpus):
    (a,), (stuck,) = gpus.group(1), gpus.group(1)
    gpus.driver.gate(stream := gpus.driver.stream())
    owners = [call(stuck, "collective", stream=stream)[0] for _ in range(2)]
    a.gpu.device.most_held_bytes = 1
    call(a, "collective")
    assert all(owner() for owner in owners)
