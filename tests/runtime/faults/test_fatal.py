"""Faults that end the job: with a non-zero status, one report, and long before the deadline."""

import re
from pathlib import Path

import psutil

from tests.support.fault_tools import BOTH, runs


def assert_ended(job, *phrases):
    assert job.returncode != 0, job.output
    for phrase in phrases:
        assert job.stderr.count(phrase) == 1, f"{phrase!r} should be there once in\n{job.output}"


def assert_nothing_left(job):
    """Ranks print the lines that this reads with `declare_resources`."""
    processes = re.findall(r"process (\d+) from (\S+)", job.stdout)
    assert len(processes) == 3, job.output
    for pid, created in processes:
        assert has_ended(int(pid), float(created))
    assert not [path for path in re.findall(r"maps (\S+)", job.stdout) if Path(path).exists()]


def has_ended(pid, created):
    try:
        process = psutil.Process(pid)
        if process.create_time() == created and process.status() != psutil.STATUS_ZOMBIE:
            process.wait(20)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:
        return False
    return True


@runs("""
    with start() as world:
        for _ in range(7):
            world.all_reduce(X, algorithm="mpi")
        for _ in range(3000):
            note_call(world, "barrier()")
        world.all_gather(X[: 2 + (world.rank == 1)], algorithm="mpi")
""")
def test_an_uncaught_mismatch_is_reported_once(job):
    assert_ended(
        job,
        "recent calls of ranks 0, 1, 2",
        "2047 x barrier() at job.py:",
        "then on ranks 0, 2\n     1 x all_gather(float32[2], axis=0, algorithm='mpi') by mpi at",
        "then on rank 1\n     1 x all_gather(float32[3], axis=0, algorithm='mpi') by mpi at",
        "7 all_reduce by mpi, 112 B; 1 all_gather by mpi, 12 B",
        "rank 1: all_gather(float32[3]",
        "Traceback",
    )
    report = job.stderr[job.stderr.index("collectives:") : job.stderr.index("ending the job")]
    assert len(report.splitlines()) < 20


@runs(
    """
    world = start()
    if world.rank == 1:
        time.sleep(FOR_EVER)
    hurry(world, 1).all_reduce(X)
""",
    under=BOTH,
)
def test_a_late_rank_is_shown_where_it_is(job):
    assert_ended(job, "recent calls of ranks 0, 1, 2", "Traceback")
    assert re.search(r"rank 1: is at \S+job.py:\d+: time.sleep\(FOR_EVER\)", job.stderr)


@runs(
    """
    with start() as world:
        declare_resources(world)
        world.all_reduce(X)
        if world.rank == 1:
            raise LookupError("the cause")
        world.all_gather(X)
""",
    under=BOTH,
)
def test_an_exception_inside_with_ends_the_job(job):
    assert_ended(
        job,
        "recent calls of ranks 0, 1, 2",
        "1 x all_reduce(float32[4]",
        "uncaught exception on rank 1\nTraceback",
        "LookupError: the cause",
    )
    assert job.returncode == 1
    assert_nothing_left(job)


@runs("""
    world = start()
    if world.rank == 1:
        raise LookupError("the cause")
    time.sleep(FOR_EVER)
""")
def test_an_exception_outside_with_ends_the_job(job):
    assert_ended(job, "uncaught exception on rank 1\nTraceback", "LookupError: the cause")


@runs("""
    world = start()
    try:
        if world.rank == 1:
            raise LookupError("the cause")
        world.all_reduce(X)
    finally:
        world.close()
""")
def test_an_exception_is_not_hidden_by_the_timeout_that_it_causes(job):
    assert_ended(job, "LookupError: the cause")


@runs("""
    with start() as world:
        pass
    if world.rank == 1:
        raise LookupError("the cause")
    time.sleep(FOR_EVER)
""")
def test_an_exception_after_close_ends_the_job(job):
    assert_ended(job, "uncaught exception on rank 1\nTraceback", "LookupError: the cause")


@runs(
    """
    world = start()
    quitter = threading.Thread(target=sys.exit)
    quitter.start()
    quitter.join()
    import ctypes
    logger = threading.Thread(target=lambda: {}["a daemon dies alone"], daemon=True)
    logger.start()
    logger.join()
    try:
        {}["only printed"]
    except KeyError:
        sys.excepthook(*sys.exc_info())
    ctypes.pythonapi.PyRun_SimpleString(b"[][0]")  # prints as a C++ destructor does
    world.barrier()
    if world.rank == 1:
        threading.Thread(target=lambda: 1 / 0).start()
    time.sleep(FOR_EVER)
""",
    under=BOTH,
)
def test_an_exception_in_a_thread_ends_the_job_unless_that_is_a_daemon(job):
    assert_ended(job, "uncaught exception on rank 1\nTraceback", "ZeroDivisionError")
    assert "only printed" in job.stderr and "IndexError" in job.stderr


@runs("""
    sys.excepthook = lambda kind, error, trace: print(f"the user's hook saw {error}", flush=True)
    world = start()
    if world.rank == 1:
        raise LookupError("the cause")
    time.sleep(FOR_EVER)
""")
def test_the_users_own_exception_hook_still_runs(job):
    assert_ended(job, "uncaught exception on rank 1\nLookupError: the cause")
    assert "the user's hook saw the cause" in job.stdout


@runs(
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    with start() as world:
        declare_resources(world)
        if world.rank == 1:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            world.all_reduce(X)
        time.sleep(FOR_EVER)
""",
    under=BOTH,
)
def test_ctrl_c_in_a_call_ends_the_job(job):
    assert_ended(job, "uncaught exception on rank 1\nTraceback", "\nKeyboardInterrupt")
    assert "world.all_reduce(X)\nKeyboardInterrupt" in job.stderr
    assert job.returncode == 130
    assert_nothing_left(job)


@runs("""
    with start() as world:
        declare_resources(world)
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        world.all_reduce(X)
""")
def test_a_killed_rank_ends_the_job(job):
    assert_ended(job)
    assert_nothing_left(job)


@runs(
    """
    with start() as world:
        declare_resources(world)
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        hurry(world, 2).all_reduce(X)
""",
    under=BOTH,
)
def test_a_stopped_rank_is_named(job):
    assert_ended(job, "recent calls of ranks 0, 2", "rank 1: no answer")
    assert "did not finish within 2 s: rank 1 did not arrive" in job.stderr
    assert_nothing_left(job)


@runs(
    """
    world = start()
    if world.rank == 1:
        sys.exit(3)
    world.all_reduce(X)
""",
    under=BOTH,
)
def test_sys_exit_on_one_rank_fails_the_others_next_call(job):
    assert_ended(job, "rank 1: has left the group")
    assert "all_reduce in group [0, 1, 2] can never finish: rank 1 did not arrive" in job.stderr


@runs(
    """
    with start() as world:
        if world.rank == 1:
            sys.exit(3)
""",
    under=BOTH,
)
def test_sys_exit_keeps_its_status_when_the_others_only_close(job):
    assert job.returncode == 3, job.output
    assert "collectives:" not in job.stderr


@runs(
    """
    watchdog.UNOBSERVED_SECONDS = 1
    world = start()
    if world.rank == 1:
        time.sleep(FOR_EVER)
    error_from(hurry(world, 1).barrier)
""",
    under=BOTH,
)
def test_a_caught_timeout_does_not_become_a_hang_at_exit(job):
    assert_ended(job)
    assert "to exit, and rank 1 still did not arrive. Ending the job." in job.stderr


@runs("""
    world = start()
    if world.rank == 0:
        note_call(hurry(world, 1), "barrier()")
        with health_of(world).blocking():
            ctypes.CDLL(None).sleep(FOR_EVER)
    time.sleep(FOR_EVER)
""")
def test_a_call_blocked_in_c_ends_the_job(job):
    assert_ended(
        job,
        "barrier in group [0, 1, 2] did not finish within 1 s: ranks 1, 2 did not arrive",
        "rank 0 is blocked in a library call, so it cannot raise the CollectiveTimeout",
    )


@runs("""
    watchdog.UNOBSERVED_SECONDS = 3
    world = start()
    gpu = FakeGpu(world)
    if world.rank == 0:
        note_call(world, "all_reduce(garbage)")
        gpu.give_up(absent=(1,))
        gpu.aborted.wait()
        print("aborted", file=sys.stderr, flush=True)
        time.sleep(1)
        print("still running", flush=True)
    time.sleep(FOR_EVER)
""")
def test_an_unobserved_error_ends_the_job(job):
    assert_ended(job, "rank 1 did not arrive", "rank 0 has held wrong results for 3 s")
    assert job.stderr.index("rank 1 did not arrive") < job.stderr.index("aborted")
    assert "still running" in job.stdout


@runs("""
    world = start()
    if world.rank == 0:
        gpu = FakeGpu(world)
        note_call(world, "all_reduce(garbage)")
        gpu.give_up(absent=(1,))
""")
def test_exiting_with_an_unobserved_error_is_a_failure(job):
    assert_ended(job, "rank 0 is exiting with wrong results")


@runs("""
    from collectives_runtime.bootstrap.launchers import launcher_local_rank

    if launcher_local_rank() == 1:
        time.sleep(FOR_EVER)
    cc.init(backend="host", timeout=2)
""")
def test_a_rank_that_never_starts_mpi_ends_the_job(job):
    assert_ended(job)
    assert re.search(r"CollectiveTimeout: (MPI did not start|init did not finish)", job.stderr)


@runs("""
    from mpi4py import MPI

    watchdog.UNOBSERVED_SECONDS = 1
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 1:
        time.sleep(FOR_EVER)
    error = error_from(cc.init, backend="host", timeout=3)
    print(f"{type(error).__name__} {error.missing_ranks} {error}", flush=True)
""")
def test_a_rank_that_misses_init_is_named(job):
    assert_ended(job)
    assert "CollectiveTimeout (1,) init did not finish within 3 s: rank 1 did not" in job.stdout
    assert "init had failed" in job.stderr
