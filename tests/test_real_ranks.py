"""The tests that run on simulated ranks pass unchanged on MPI processes."""

import re

from tests.support.jobs import ROOT, run_job


def test_the_ranks_tests_pass_on_the_host_back_end():
    options = ["--collectives-backend=host", "--collectives-only", "-p", "no:cacheprovider"]
    done = run_job(["-m", "pytest", "-q", *options], 4, cwd=ROOT, timeout=400).check()
    assert re.search(r"\b[1-9]\d* passed", done.stdout), done.output
