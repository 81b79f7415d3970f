"""Ranks that leave or die while others go on. They assert for themselves."""

from tests.support.fault_tools import BARE, BOTH, runs


@runs(
    """
    watchdog.UNOBSERVED_SECONDS = watchdog.ANSWER_SECONDS = 0.3
    with start() as world:
        world.gather(X)
        hurry(world, 0.3)
        if world.rank == 0:
            time.sleep(1.5)
        if world.rank == 1:
            ctypes.PyDLL(None).sleep(2)  # holds the GIL, and so answers nobody
    print("written", flush=True)
""",
    under=BOTH,
)
def test_a_rank_that_owes_no_call_may_work_for_as_long_as_it_likes(job):
    assert job.check().stdout.count("written") == 3
    assert not job.stderr


@runs(
    """
    world = start()
    world.all_reduce(X, algorithm="mpi")
    if world.rank == 0:
        world.close()
        os._exit(0)
    wait_for_failure(world)
    world.close()
""",
    under=BARE,
)
def test_close_raises_nothing_when_the_stores_host_has_gone_after_the_last_call(job):
    assert "collectives:" not in job.check().stderr


@runs(
    """
    world = start()
    in_memory, in_gloo, on_gpu, idle_gpu, closed = (world.subgroup(range(3)) for _ in range(5))
    survivors = world.split([[0, 1]])
    in_memory.all_reduce(X)
    in_gloo.all_reduce(X, algorithm="mpi")
    FakeGpu(idle_gpu)
    note_call(idle_gpu, "all_reduce(finished)")
    world.barrier()
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)

    closed.close()
    FakeGpu(on_gpu).is_waiting = True
    note_call(on_gpu, "all_reduce(pending)")
    errors = [error_from(in_memory.all_reduce, X)]
    errors += [error_from(in_gloo.all_reduce, X, algorithm="mpi")]
    wait_for_failure(on_gpu)
    errors += [error_from(on_gpu.synchronize)]
    for error in errors:
        assert error.missing_ranks == (2,) and "rank 2: has died" in str(error), error
    wait_until(health_of(closed).have_all_left)
    idle_gpu.synchronize()
    assert survivors.all_reduce(X)[0] == 2
    print("survived", flush=True)
""",
    under=BARE,
)
def test_a_dead_rank_fails_only_the_calls_that_wait_for_it(job):
    assert job.stdout.count("survived") == 2, job.output
    assert "Ending the job" not in job.stderr


@runs(
    """
    watchdog.UNOBSERVED_SECONDS = watchdog.ANSWER_SECONDS = 1
    hide_processes()
    world = start()
    world.all_reduce(X, algorithm="mpi")
    world.barrier()
    if hurry(world).rank == 2:
        os._exit(0)
""",
    under=BARE,
)
def test_no_rank_waits_at_its_exit_for_one_that_has_died_on_another_host(job):
    assert "collectives:" not in job.check().stderr


@runs(
    """
    from collectives.api.group import abort

    control, world = start(), start()
    group = world.split([[0, 1, 2]])
    if world.rank < 2:
        group.all_reduce(X, async_op=True)
        world.recv(X.copy(), 2, async_op=True)
        abort(world)
    control.barrier()
    if world.rank == 2:
        assert set(error_from(group.all_reduce, X).missing_ranks) <= {0, 1}
    assert control.all_reduce(X)[0] == 3
""",
    under=BOTH,
)
def test_abort_gives_up_on_the_calls_that_wait_for_a_stuck_rank(job):
    assert "Ending the job" not in job.check().stderr


@runs(
    """
    world = start()
    world.barrier()
    if world.rank == 2:
        world.barrier()
    world.close()
    wait_until(lambda: threading.active_count() == 1)
    print("went on", flush=True)
""",
    under=BARE,
)
def test_ranks_that_have_left_outlive_the_failure_of_one_that_has_not(job):
    assert job.stdout.count("went on") == 2, job.output
    assert "uncaught exception on rank 2" in job.stderr


@runs(
    """
    import torch.distributed as dist
    import collectives.torch

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for _ in range(2):
        dist.init_process_group("collectives")
        rank = dist.get_rank()
        dist.barrier()
        time.sleep(0.3 * (rank == 0))  # while the other connects to its store again
        dist.destroy_process_group()
        if rank == 0:
            wait_until(lambda: threading.active_count() == 1)
""",
    ranks=2,
    under=BARE,
)
def test_the_store_stays_for_a_rank_that_is_early_for_the_next_process_group(job):
    job.check()


@runs(
    """
    import psutil
    from collectives_runtime.backends.host import gloo_addresses

    def resources():
        return psutil.Process().num_threads(), count_descriptors()

    def counting(bootstrap):
        return lambda value: rounds.append(value) or sharing(bootstrap)(value)

    rounds, sharing, gloo_addresses.sharing = [], gloo_addresses.sharing, counting
    world = start(topology=cc.Topology(hosts=(0, 1, 2)))
    before = resources()
    groups = [world.subgroup(range(3)), world.split([[2, 1, 0]])]
    world.barrier()
    wait_until(lambda: np.less_equal(resources(), before).all())
    world.barrier()

    if world.rank < 2:  # rank 2 waits elsewhere, so a mesh could not be made
        got = X * 0
        groups[0].exchange([(X * world.rank, 1 - world.rank)], [(got, 1 - world.rank)])
        assert got[0] == 1 - world.rank
    world.barrier()
    assert not rounds
    assert groups[1].permute(X, [(0, 1)])[0] == (groups[1].rank == 1)
    assert groups[1].all_reduce(X, async_op=True).wait()[0] == 3
    assert len(rounds) == 1, "whole addresses had to travel"
""",
    under=BARE,
)
def test_gloo_connects_only_what_a_call_needs(job):
    job.check()


@runs(
    """
    world = start()
    for _ in range(300):
        with world.subgroup([0, 1]) as group:
            group.all_reduce(X, algorithm="mpi")
    wait_until(lambda: len(health_of(world).channel.groups) == 1)
    assert not group._communicator.bootstrap.comm
    world.close()
    wait_until(lambda: threading.active_count() == 1)
    assert not world._communicator.bootstrap.comm
    assert not health_of(world).channel.out_of_band.is_open
""",
    ranks=2,
)
def test_communicators_are_freed_once_all_have_left(job):
    job.check()
