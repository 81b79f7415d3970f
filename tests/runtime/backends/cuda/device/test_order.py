"""What a group's collective waits for: native/queue.c on a fake driver."""

from itertools import pairwise

import numpy as np
import pytest

from collectives_runtime.backends.cuda.extension import LaunchArguments
from collectives_runtime.errors import CollectiveError
from tests.support.fake_driver import ILLEGAL_ADDRESS
from tests.support.fake_gpus import ALL_REDUCE, wait_until


@pytest.mark.parametrize("first_is_async", [False, True])
@pytest.mark.parametrize("second_is_async", [False, True])
def test_a_call_follows_the_previous_one_and_nothing_behind_that(
    gpus, first_is_async, second_is_async
):
    (a,), driver = gpus.group(1), gpus.driver
    first, _ = a.collective(is_async=first_is_async)
    behind, before = driver.enqueue(a.stream), driver.enqueue(other := driver.stream())
    second, _ = a.collective(stream=other, is_async=second_is_async)
    assert second.follows(first) and second.follows(before) and not second.follows(behind)


def test_a_call_follows_one_on_a_destroyed_stream_of_the_same_handle(gpus):
    (a,) = gpus.group(1)
    first, _ = a.collective()
    second, _ = a.collective(stream=gpus.driver.stream(a.stream))
    assert second.follows(first)


def test_a_blocking_call_is_on_the_callers_stream(gpus):
    (a,) = gpus.group(1)
    call, request = a.collective()
    assert (call.stream, request) == (a.stream, None)


def test_a_non_blocking_call_holds_up_only_the_stream_that_waits_for_it(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    gate = driver.gate(poster := a.stream)
    call, request = a.collective(is_async=True)
    a.gpu.stream = driver.stream()
    request.wait()
    assert driver.enqueue(a.stream).follows(call) and not driver.enqueue(poster).follows(call)
    assert not request.is_completed() and not a.queue.is_idle()
    gate.set()
    a.synchronize()
    assert request.is_completed() and a.queue.is_idle()


def test_a_request_waits_for_its_own_call_and_no_later_one(gpus):
    (a,) = gpus.group(1)
    (first, request), (second, _) = (a.collective(is_async=True) for _ in range(2))
    request.wait()
    after = gpus.driver.enqueue(a.stream)
    assert after.follows(first) and not after.follows(second)


@pytest.mark.parametrize(
    ("share", "blocks", "followed"),
    [(0, [99, 99], 0), (8, [4, 4], 0), (8, [4, 5], 1), (8, [8, 0], 0), (8, [3, 3, 3], 1)],
)
def test_groups_wait_for_each_other_only_beyond_the_share(gpus, share, blocks, followed):
    calls = []
    for count in blocks:
        (member,) = gpus.group(1, share=share)
        gpus.driver.gate(stream := gpus.driver.stream())
        calls.append(member.collective(count, stream=stream)[0])
    assert sum(map(calls[-1].follows, calls)) == followed


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_groups_largest_unfinished_call_counts_against_the_share(gpus, has_finished):
    (a,), (b,) = gpus.group(1, share=8), gpus.group(1, share=8)
    gate = gpus.driver.gate(a.stream)
    a.collective(8)
    if has_finished:
        gate.set()
        a.synchronize()
    gpus.driver.gate(a.stream)
    small, _ = a.collective(1)
    call, _ = b.collective(1, stream=gpus.driver.stream())
    assert call.follows(small) != has_finished


def test_a_graph_has_an_order_of_its_own(gpus):
    (a,), (b,), driver = gpus.group(1, share=8), gpus.group(1, share=8), gpus.driver
    eager, _ = a.collective(8, is_async=True)
    assert not a.queue.was_captured
    for _ in range(2):  # the second must not wait for an event of the first
        driver.begin_capture(stream := driver.stream())
        a.gpu.stream = stream
        first, request = a.collective(8, is_async=True)
        other, other_request = b.collective(8, is_async=True)
        second, _ = a.collective()
        request.wait()
        other_request.wait()
        driver.end_capture(stream)
        assert second.follows(first) and other.follows(first) and not first.follows(eager)
    assert a.queue.was_captured and a.collective()[0].follows(eager)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_slow_path_keeps_the_same_order(gpus, is_async):
    (a,), driver = gpus.group(1), gpus.driver
    first, _ = a.collective(stream=driver.stream())
    stream = a.queue.enter(LaunchArguments(a.stream, 1, is_async=is_async), 0)
    second = driver.enqueue(stream)
    request = a.queue.leave(LaunchArguments(stream, 2, is_async=is_async))
    third, _ = a.collective(stream=driver.stream())
    assert third.follows(second) and second.follows(first)
    assert (stream != a.stream, request is not None) == (is_async, is_async)


@pytest.mark.parametrize("is_async", [False, True])
def test_arrays_with_gaps_are_copied_within_the_call(gpus, is_async):
    (a,), driver = gpus.group(1), gpus.driver
    x, out = np.zeros((2, 8))[:, ::2]
    first, _ = a.collective(stream=driver.stream())
    call, _ = a.collective(inputs=[x], outputs=[out], is_async=is_async)
    last, _ = a.collective(stream=driver.stream())
    filling, spreading = driver.launched("copy")
    chain = first, filling, call, spreading, last
    assert all(later.follows(earlier) for earlier, later in pairwise(chain))


def test_a_checkpoint_is_outside_the_order(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    gate = driver.gate(stream := driver.stream())
    request = a.queue.checkpoint(LaunchArguments(stream, 0))
    a.collective()
    a.synchronize()
    assert not request.is_completed()
    gate.set()
    wait_until(request.is_completed)


@pytest.mark.parametrize("word", ["fault", "abort"])
def test_a_failed_group_declines_calls_and_doubts_its_requests(gpus, word):
    (a,) = gpus.group(1)
    call, request = a.collective(is_async=True)
    setattr(a.status, word, 1)
    assert a.collective() == (call, NotImplemented)
    request.wait()
    assert a.lost == [1]


@pytest.mark.parametrize("function", ["cuEventRecord", "cuStreamWaitEvent"])
def test_an_error_of_the_drivers_is_raised(gpus, function):
    (a,) = gpus.group(1)
    launcher = a.queue.launcher(a.nccl_launcher(ALL_REDUCE), 0)
    gpus.driver.errors[function] = ILLEGAL_ADDRESS
    with pytest.raises(CollectiveError, match=f"error {ILLEGAL_ADDRESS}"):
        a.launch(launcher, is_async=True)
