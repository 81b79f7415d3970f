"""What only a job that meets through a store can suffer."""

from tests.support.fault_tools import BARE, runs


@runs(
    """
    world = start()
    pair = world.split([[1, 2]])
    world.barrier()
    if world.rank == 0:
        time.sleep(0.5)  # until the others have left the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    error = str(error_from(world.all_reduce, X, algorithm="mpi"))
    assert "rank 0 died" in error or "rank 0: has died" in error, error
    wait_for_failure(pair)
    print(error_from(pair.barrier))
    print(error_from(start))
""",
    under=BARE,
)
def test_the_death_of_the_stores_host_is_an_error(job):
    for what in ("group [1, 2] has failed", "init failed"):
        assert job.stdout.count(f"{what}, because the store is lost") == 2, job.output


@runs(
    """
    world = start()
    world.barrier()
    if world.rank == 0:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGSTOP)
    hurry(world, 2).barrier()
""",
    under=BARE,
)
def test_a_stopped_store_does_not_hold_up_the_deadline(job):
    assert job.returncode == 1, job.output
    assert "did not finish within 2 s: rank 0 did not arrive" in job.stderr
    assert "no answer (the store has stopped answering)" in job.stderr


@runs(
    """
    from collectives_runtime.bootstrap.store import connection

    watchdog.UNOBSERVED_SECONDS = watchdog.ANSWER_SECONDS = connection._CLOSE_SECONDS = 0.3
    world = start()
    host = world.all_gather(np.array([os.getpid()]))[0]
    world.barrier()
    if world.rank == 0:
        time.sleep(60)
    os.kill(host, signal.SIGSTOP)
    hurry(world)
""",
    ranks=2,
    under=BARE,
)
def test_a_stopped_store_does_not_hold_up_the_exit(job):
    assert job.returncode == 1, job.output
    assert "rank 1 is exiting, and the store does not answer" in job.stderr


@runs(
    """
    import torch.distributed as dist
    from collectives_runtime.bootstrap.store.startup import from_launcher

    class Connected(dist.PrefixStore):
        def clone(self):  # a new connection to PyTorch's store sometimes takes 5 s
            return self

    open_store, rank, _ = from_launcher(60)
    with start() as world:
        for absent in (2, 0):
            store = dist.PrefixStore(f"without {absent}", open_store())
            own = Connected(f"without {absent}", open_store().clone())
            world.barrier()
            if rank != absent:
                error = error_from(cc.init, timeout=2, store=own, rank=rank, size=3)
                assert error.missing_ranks == (absent,), error
            world.barrier()
            start(store=store, rank=rank, size=3).close()  # whatever the failure left in the store
        if rank < 2:
            error = error_from(start, store=store, rank=rank, size=2 + rank)
            assert isinstance(error, cc.MismatchError) and "rank 1: init(size=3)" in str(error)
""",
    under=BARE,
)
def test_ranks_that_miss_init_or_differ_in_size_are_named(job):
    job.check()


@runs(
    """
    if os.environ["RANK"] != "0":
        error = error_from(cc.init, timeout=1)
        print(f"{type(error).__name__} {error}")
""",
    under=BARE,
)
def test_a_store_that_never_starts_is_a_timeout(job):
    report = "CollectiveTimeout init did not finish within 1 s: the store did not answer"
    assert job.check().stdout.count(report) == 2, job.output
    assert not job.stderr


DIES_IN_GLOO = """
    world = start()
    for peer in (0, 1) if world.rank == 2 else ():
        world.send(X, peer, algorithm="mpi")
    if world.rank < 2:
        world.recv(X.copy(), 2, algorithm="mpi")
    else:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    world.recv(X.copy(), 2, algorithm="mpi")
"""


@runs(DIES_IN_GLOO, under=BARE)
def test_a_rank_that_dies_is_named_by_those_that_wait_in_gloo(job):
    assert "recv in group [0, 1, 2] can never finish: rank 2 did not arrive" in job.stderr
    assert "rank 2: has died" in job.stderr
    assert "collectives: ending the job." in job.stderr


@runs("    hide_processes()" + DIES_IN_GLOO, under=BARE)
def test_a_rank_that_dies_unseen_is_named_by_its_lost_connection(job):
    assert "recv in group [0, 1, 2] lost a connection: rank 2 did not arrive" in job.stderr


@runs(
    """
    if os.environ["RANK"] == "1":
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-network"
    print(error_from(start().all_reduce, X, algorithm="mpi"))
""",
    under=BARE,
)
def test_a_rank_whose_gloo_cannot_start_fails_the_first_call_on_all(job):
    assert "name a network that all hosts share in GLOO_SOCKET_IFNAME" in job.check().stdout
    assert job.stdout.count("can never finish: rank 1 did not arrive") == 2, job.output
