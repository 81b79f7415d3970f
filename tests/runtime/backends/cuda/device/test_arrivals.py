"""A large call waits for its peers before its kernel starts: native/arrivals.c on a fake driver."""

import time

import numpy as np
import psutil
import pytest

from collectives_runtime.backends.cuda.extension import LaunchArguments, native
from tests.support.fake_gpus import address, wait_until

LARGE = native.LARGE_CALL_BYTES


def beside_a_peer(member):
    """Gives the member's word, and that of a peer which the test plays."""
    words = np.zeros(2, np.uint32)
    places = [(address(words[k:]),) * 2 for k in range(2)]
    member.queue.use_arrivals(native.Arrivals(words, places))
    return words


@pytest.mark.parametrize("is_async", [False, True])
def test_a_large_call_starts_once_its_peer_has_arrived(gpus, is_async):
    (a,) = gpus.group(1)
    words = beside_a_peer(a)
    before, words[1] = gpus.driver.enqueue(a.stream), 2
    call, _ = a.collective(tells_arrival=True, owned_bytes=LARGE, is_async=is_async)
    (arrival,) = gpus.driver.launched("arrival")
    assert arrival.details["waits"] and arrival.follows(before) and call.follows(arrival)
    wait_until(call.done.is_set)
    assert words.tolist() == [2, 2]


def test_a_rank_with_little_to_move_tells_of_its_arrival_and_does_not_wait(gpus):
    (a,) = gpus.group(1)
    words = beside_a_peer(a)
    a.collective(tells_arrival=True, owned_bytes=LARGE - 1)
    a.synchronize()
    assert words.tolist() == [2, 0]


def test_kernels_start_without_a_peer_that_never_comes_and_so_have_their_deadline(gpus):
    (a,) = gpus.group(1)
    words, held_up = beside_a_peer(a), gpus.driver.gate(a.stream)
    for _ in range(100):
        a.collective(tells_arrival=True, owned_bytes=LARGE)
    held_up.set()
    wait_until(lambda: words[1])
    assert words[1] == 201
    a.synchronize()


def test_a_wait_ends_though_a_peer_has_written_over_our_word(gpus):
    (a,) = gpus.group(1)
    words = beside_a_peer(a)
    a.collective(tells_arrival=True, owned_bytes=LARGE)
    wait_until(lambda: words[0])
    words[0] = 1000
    a.synchronize()
    assert words[1]


def test_a_graph_waits_in_its_kernels(gpus):
    (a,) = gpus.group(1)
    beside_a_peer(a)
    gpus.driver.begin_capture(a.stream)
    a.collective(tells_arrival=True, owned_bytes=LARGE)
    assert "arrival" not in [node.name for node in gpus.driver.end_capture(a.stream).nodes]


def test_a_rank_can_tell_of_all_the_calls_of_a_graph_at_once(gpus):
    (a,) = gpus.group(1)
    words = beside_a_peer(a)
    a.queue.enter(LaunchArguments(a.stream, 5), 0, True)
    a.synchronize()
    assert words.tolist() == [10, 0]


def test_only_a_large_recv_by_itself_waits_for_its_sender(gpus):
    (a, b), driver = gpus.group(2), gpus.driver
    x = np.arange(LARGE // 4, dtype=np.uint32)
    for sent, waits in ((x[:-1], 0), (x, 1)):
        b.recv(0, out := np.zeros_like(sent))
        a.send(1, sent)
        b.synchronize()
        assert len(driver.launched("arrival")) == waits and (out == sent).all()
    for member, peer in ((a, 1), (b, 0)):
        member.exchange([(peer, x)], [(peer, np.zeros_like(x))])
    assert len(driver.launched("arrival")) == 1


def test_a_large_message_takes_few_blocks(gpus):
    a, b = gpus.group(2, share=0)
    for nbytes in (LARGE // 8, LARGE):
        a.send(1, x := np.arange(nbytes // 4, dtype=np.uint32))
        b.recv(0, out := np.zeros_like(x))
        b.synchronize()
        assert (out == x).all()
    assert [work.details["blocks"] for work in gpus.driver.launched("transfer")] == [8, 8, 4, 4]


def test_the_sampler_seldom_wakes_for_calls_that_are_not_recorded(gpus):
    (a,) = gpus.group(1)
    beside_a_peer(a)[1] = 1 << 30
    threads = (psutil.Process(thread.id) for thread in psutil.Process().threads())

    def wakes_each_ms(sampler):
        began, before = time.monotonic(), sampler.num_ctx_switches().voluntary
        for _ in range(50):
            a.collective(tells_arrival=True, owned_bytes=LARGE)
            a.synchronize()
        return (sampler.num_ctx_switches().voluntary - before) / (time.monotonic() - began) / 1000

    sampler = next(thread for thread in threads if thread.name() == "collectives-spl")
    wait_until(lambda: wakes_each_ms(sampler) < 1)
