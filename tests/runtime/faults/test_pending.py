"""Non-blocking calls that nobody waits for."""

from tests.support.fault_tools import BOTH, runs


@runs(
    """
    world = start()
    time.sleep(0.2 * world.rank)
    if world.rank == 2:
        print(f"sum {world.all_reduce(X)[0]}")
    else:
        world.all_reduce(X, async_op=True)
    world.all_reduce(X[: 1 + (world.rank == 1)], async_op=True)
""",
    under=BOTH,
)
def test_a_dropped_handle_finishes_or_fails_the_job_at_exit(job):
    assert "sum 3.0" in job.stdout, job.output
    assert job.returncode and "exiting with a failed call" in job.stderr


@runs(
    """
    world = start()
    if world.rank == 1:
        world.recv(X.copy(), 0, async_op=True)
        sys.exit()
    print(error_from(world.barrier))
"""
)
def test_a_pending_recv_does_not_hold_up_an_exit(job):
    assert job.check().stdout.count("rank 1: has left the group") == 2


@runs(
    """
    world = start()
    if world.rank == 1:
        world.recv(X.copy(), 0, async_op=True)
        error_from(world.close)
    else:
        error_from(hurry(world).barrier)
"""
)
def test_the_call_that_close_waits_for_is_shown(job):
    assert "still pending: recv(float32[4], peer=0)" in job.check().stderr


@runs(
    """
    world = hurry(start())
    if world.rank == 0:
        error_from(world.send, X, 1, algorithm="mpi")
    else:
        error_from(world.recv, X, 0)
""",
    ranks=2,
)
def test_a_send_and_a_recv_on_different_transports_are_told_so(job):
    assert "must ask for the same algorithm" in job.check().stderr


@runs(
    """
    import threading

    def later():
        threading.main_thread().join()
        print(cc.simulate(lambda world: world.all_reduce(X, async_op=True).wait().tolist(), 2))

    threading.Thread(target=later).start()
""",
    ranks=None,
)
def test_a_thread_that_outlives_the_main_one_may_start_calls(job):
    assert job.check().stdout.count("2.0") == 8, job.output


@runs(
    """
    world = start()
    peer, big = 1 - world.rank, np.ones(1 << 18)
    world.exchange([(X, peer)], [(X.copy(), peer)])
    if world.rank == 1:
        world.send(big, 0, async_op=True)
        world.recv(X.copy(), 0, async_op=True)
        sys.exit()
    time.sleep(0.5)
    print(f"got {world.recv(0 * big, 1).sum()}")
    work = world.recv(X.copy(), 1, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    print(error_from(work.wait))
""",
    ranks=2,
    under=BOTH,
)
def test_an_exit_finishes_the_sends_in_the_rings_and_fails_the_peer_s_recv(job):
    assert "got 262144.0" in job.stdout, job.output
    assert "can never finish: rank 1 did not arrive" in job.stdout, job.output
