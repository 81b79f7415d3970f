import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.jobs import run_job, run_python

PRELUDE = """\
import ctypes, os, signal, sys, threading, time
import collectives as cc
from collectives_runtime.faults import watchdog
from tests.support.fault_tools import *
"""
#: These jobs mostly sleep.
AT_ONCE = 8


def pytest_generate_tests(metafunc):
    if launchers := getattr(metafunc.function, "launchers", None):
        metafunc.parametrize("job", launchers, indirect=True)


def run(source, ranks, env, launcher="mpirun"):
    source = PRELUDE + textwrap.dedent(source)
    if ranks is None:
        return run_python(source, env=env, timeout=120)
    return run_job(source, ranks, launcher=launcher, env=env, timeout=120)


@pytest.fixture(scope="module")
def started_jobs(request):
    tests = (item for item in request.session.items if item.path == request.path)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield {
            test: pool.submit(run, *test.function.job, test.callspec.params["job"])
            for test in tests
            if hasattr(test.function, "job")
        }
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def job(request, started_jobs):
    """The finished job that the test's `@runs` describes."""
    return started_jobs[request.node].result()
