"""Jobs that must end well. Their ranks assert for themselves."""

from tests.support.fault_tools import BOTH, runs


def assert_quiet(job):
    assert "collectives:" not in job.check().stderr


@runs(
    """
    world = start()
    group = world.split([[0, 1], [2]])
    assert world.all_reduce(X)[0] == 3
    if world.rank == 0:
        group.close()
        world.close()
    if world.rank == 2:
        time.sleep(2)
""",
    under=BOTH,
)
def test_exiting_without_closing_finishes(job):
    assert_quiet(job)


@runs("""
    from mpi4py import MPI

    with start() as world:
        assert world.all_reduce(X)[0] == 3
        MPI.Finalize()
        assert "is closed" in str(error_from(world.barrier))
    assert "MPI has been finalized" in str(error_from(start))
""")
def test_the_user_may_finalize_mpi(job):
    assert_quiet(job)


@runs("""
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    first, second = start(), start()
    half = start(comm=everyone.Split(everyone.rank % 2, -everyone.rank))
    assert isinstance(error_from(first.all_reduce, X[: first.rank]), cc.MismatchError)
    assert second.all_reduce(X)[0] == 3
    assert half.all_gather(X[:1] * everyone.rank).tolist() == [[2, 0], [1], [2, 0]][everyone.rank]
    assert "intracommunicator" in str(error_from(start, comm=MPI.COMM_NULL))

    error = error_from(start, check=everyone.rank == 1)
    assert isinstance(error, cc.MismatchError) and "rank 1: init(" in str(error), error
    for world in (first, half, second):
        world.close()
    assert everyone.allreduce(1) == 3
""")
def test_worlds_fail_one_at_a_time(job):
    assert job.check().stderr.count("collectives: MismatchError") == 2


@runs(
    """
    import psutil

    def resources():
        return psutil.Process().num_threads(), count_descriptors()

    start().close()
    wait_until(lambda: threading.active_count() == 1)
    before = resources()
    for _ in range(5):
        with start() as world:
            world.split([[2, 0]])
            world.all_reduce(world.empty(1 << 16, "int8"))
            world.all_reduce(X, algorithm="mpi")
            ring = [(X, (world.rank + 1) % 3)], [(X.copy(), (world.rank - 1) % 3)]
            world.exchange(*ring, algorithm="mpi")
    wait_until(lambda: all(np.less_equal(resources(), before)))
    assert not psutil.Process().children()
""",
    under=BOTH,
)
def test_close_leaves_no_thread_or_descriptor(job):
    assert_quiet(job)


@runs("""
    import mpi4py
    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI

    assert MPI.Query_thread() < MPI.THREAD_MULTIPLE
    world = start()
    assert world.all_reduce(X)[0] == 3
    error = error_from(world.all_reduce, X[: 1 + (world.rank == 1)])
    assert "rank 1: all_reduce(float32[2]" in str(error), error

    world = start()
    if world.rank != 1:
        assert error_from(hurry(world, 1).barrier).missing_ranks == (1,)
    MPI.COMM_WORLD.Barrier()

    world = start()
    if world.rank == 0:
        note_call(world, "all_reduce(on a GPU)")
        FakeGpu(world).give_up(started=1)
        wait_for_failure(world)
        assert error_from(world.synchronize).missing_ranks is None
    MPI.COMM_WORLD.Barrier()

    world = start()
    if world.rank != 1:
        assert "can never finish: rank 1" in str(error_from(world.barrier))
""")
def test_mpi_without_threads_still_names_the_rank(job):
    job.check()


@runs("""
    import mpi4py
    mpi4py.rc.thread_level = "funneled"
    from mpi4py import MPI

    try:
        with start() as world:
            raise LookupError
    except LookupError:
        time.sleep(2 * (world.rank == 0))
""")
def test_mpi_without_threads_exits_from_a_world_that_was_left_long_ago(job):
    assert_quiet(job)


@runs("""
    watchdog.UNOBSERVED_SECONDS = 3
    for observe in ("synchronize", "barrier", "close"):
        world = start()
        group = world.split([[0, 1, 2]])
        gpu = FakeGpu(group)
        if world.rank == 0:
            note_call(group, "all_reduce(garbage)")
            gpu.give_up(absent=(2,))
        assert gpu.aborted.wait(60)
        call = getattr(group if observe == "barrier" else world, observe)
        if observe == "close" and world.rank:
            call()  # the failure has cost this rank nothing
        else:
            assert error_from(call).missing_ranks == (2,)
    time.sleep(4)
""")
def test_an_error_on_the_gpu_surfaces_at_the_next_call_synchronize_or_close(job):
    assert job.check().stderr.count("collectives: CollectiveTimeout") == 3


@runs("""
    for started, missing, finding in (
        ([1, 1, 1], (), "the ranks disagree on the call"),
        ([1, 1, 0], (2,), "rank 2: has issued the call, but had not started it"),
    ):
        with start() as world:
            group = world.split([[0, 1, 2]])
            gpu = FakeGpu(group)
            gpu.started = started[world.rank]
            note_call(group, f"all_reduce(float32[{4 + (world.rank == 2)}])")
            world.barrier()
            if world.rank < 2:
                gpu.give_up(started=1)
            wait_for_failure(group)
            error = error_from(group.synchronize)
            assert error.missing_ranks == missing and finding in str(error), error
""")
def test_a_stuck_library_call_is_explained_by_the_ranks_answers(job):
    assert job.check().stderr.count("collectives: CollectiveTimeout") == 2


@runs(
    """
    def interrupt(*_):
        raise KeyboardInterrupt

    world = start()
    if world.rank == 0:
        signal.signal(signal.SIGUSR1, interrupt)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        try:
            world.all_reduce(X, algorithm="mpi")
        except KeyboardInterrupt:
            assert "cut short by KeyboardInterrupt" in str(error_from(world.barrier))
    start().close()
    if world.rank != 0:
        error = error_from(world.all_reduce, X, algorithm="mpi")
        assert error.missing_ranks == (0,), error
""",
    under=BOTH,
)
def test_a_caught_interrupt_fails_the_call_on_the_other_ranks(job):
    job.check()


@runs("""
    watchdog.UNOBSERVED_SECONDS = 3
    world = start()
    if world.rank == 1:
        wait_for_failure(world)
    assert error_from(hurry(world, 1).barrier).missing_ranks == (1,)
    if world.rank == 1:
        time.sleep(5)
        print("checkpoint written")
""")
def test_a_rank_may_take_its_time_after_a_failure(job):
    assert "checkpoint written" in job.check().stdout


@runs("""
    import warnings
    from mpi4py import MPI
    from collectives_runtime.groups import world as bootstrap
    from collectives_runtime.backends.cuda.device import discovery
    from collectives_runtime.algorithms.topology import Gpu

    def open_gpu(device):
        if rank == 2:
            raise RuntimeError("it is busy")

    rank, gpu = MPI.COMM_WORLD.rank, Gpu("GPU-0", "Fake", 132)
    discovery.visible_gpus, discovery.describe_gpu = lambda: [gpu], lambda device: gpu
    bootstrap._open_gpu = open_gpu
    for reason, expected in (
        ("no CuPy", "rank 1 cannot use the cuda back end: no CuPy"),
        (None, "rank 2 cannot use the cuda back end: GPU 0 would not open (RuntimeError: it is"),
    ):
        discovery.unusable_reason = lambda: reason if rank == 1 else None
        with warnings.catch_warnings(record=True) as caught, cc.init() as world:
            assert (world.backend, world.all_reduce(X)[0]) == ("host", 3)
        shown = [(expected in str(warning.message), warning.filename) for warning in caught]
        assert shown == [(True, __file__)] * (rank == 0), caught
        assert expected in str(error_from(cc.init, backend="cuda"))
    assert "only GPUs 0 to 0" in str(error_from(cc.init, device=rank))
    wait_until(lambda: threading.active_count() == 1)
""")
def test_all_ranks_fall_back_when_one_cannot_use_its_gpu(job):
    assert_quiet(job)


@runs(
    """
    os.environ["PMI_SIZE"] = os.environ["SLURM_STEP_NUM_TASKS"] = "1"
    start().close()
    del os.environ["PMI_SIZE"], os.environ["SLURM_STEP_NUM_TASKS"]
    for variable, launcher in (
        ("OMPI_COMM_WORLD_SIZE", "Open MPI's mpirun"),
        ("PMI_SIZE", "MPICH's mpiexec"),
        ("SLURM_STEP_NUM_TASKS", "srun"),
    ):
        os.environ[variable] = "4"
        error = str(error_from(start))
        assert error.startswith(launcher) and "4 separate jobs" in error, error
        assert "world of one" in str(error_from(cc.init, backend="simulated"))
        del os.environ[variable]
    """,
    ranks=None,
)
def test_a_foreign_launcher_is_refused(job):
    assert_quiet(job)


@runs(
    """
    with start() as world:
        assert (world.size, world.all_reduce(X)[0]) == (1, 1)
    assert cc.simulate(lambda world: world.all_reduce(X)[0], 2) == [2, 2]
    os.environ["PMI_SIZE"] = "2"
    assert "pip install 'collectives-runtime[" in str(error_from(start))
    del os.environ["PMI_SIZE"]
    os.environ["PMIX_RANK"] = "0"
    assert "MPI cannot be loaded" in str(error_from(start))
    """,
    ranks=None,
    env={"MPI4PY_LIBMPI": "/no/such/libmpi.so"},
)
def test_without_mpi_only_a_world_of_one_starts(job):
    assert_quiet(job)


@runs(
    """
    import gc, multiprocessing

    def worker():
        for call in (lambda: world.all_reduce(X * 100), group.barrier, start):
            assert "was forked from a rank" in str(error_from(call))
        assert cc.simulate(lambda inner: inner.all_reduce(X)[0], 2) == [2, 2]

    with start() as world:
        group = world.split([[0, 1, 2]])
        world.all_reduce(X)
        child = multiprocessing.get_context("fork").Process(target=worker)
        child.start()
        child.join()
        assert child.exitcode == 0
        for leave in (sys.exit, lambda status: (world.close(), gc.collect(), sys.exit(status))):
            if (pid := os.fork()) == 0:
                leave(7)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        time.sleep(1.5)  # for the others to hear, had a child said that this rank has left
        for algorithm in ("auto", "mpi"):
            assert world.all_reduce(X, algorithm=algorithm)[0] == 3
        group.split([[1, 0]])
""",
    under=BOTH,
)
def test_a_forked_child_is_refused_and_its_exit_harms_nobody(job):
    assert_quiet(job)


@runs(
    """
    import psutil

    def threads():
        return psutil.Process().num_threads()

    start().close()
    wait_until(lambda: threading.active_count() == 1)
    before = threads()
    for attempt in range(4):
        try:
            with start() as world:
                group = world.split([[0, 1, 2]])
                if attempt == 0:
                    FakeGpu(group)
                if attempt == 1:
                    group.all_reduce(X[: world.rank])
                raise LookupError
        except (LookupError, cc.MismatchError):
            pass
    wait_until(lambda: threads() <= before)
""",
    under=BOTH,
)
def test_worlds_that_all_ranks_have_left_keep_no_thread(job):
    job.check()


@runs(
    """
    import subprocess

    with start() as world:
        pids = " ".join(map(str, world.all_gather(np.array([os.getpid()]))))
        if world.rank == 0:
            # The late rank goes on last, so that the others look at their clocks before it comes.
            first = pids.partition(" ")[2]
            script = f"sleep 0.3; kill -STOP {pids}; sleep 6; kill -CONT {first}; sleep 0.3"
            subprocess.run(f"{script}; kill -CONT {pids}", shell=True)
        assert hurry(world, 5).all_reduce(X)[0] == 3
""",
    under=BOTH,
)
def test_a_suspended_job_is_not_late(job):
    assert_quiet(job)
