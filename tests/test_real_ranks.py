"""The tests that run on simulated ranks pass unchanged on real ones."""

import re

import pytest

from tests.support.jobs import ROOT, run_job

TORCH = "tests/collectives/torch"


@pytest.mark.parametrize(
    ("launcher", "folders"),
    [
        ("mpirun", ["tests", f"--ignore={TORCH}"]),
        ("mpirun", [TORCH]),
        ("bare", ["tests/collectives/behaviour", "tests/runtime"]),
    ],
    ids=["mpirun", "mpirun-torch", "store"],
)
def test_the_ranks_tests_pass_on_the_host_back_end(launcher, folders):
    if TORCH in folders:
        pytest.importorskip("torch")
    options = [
        "--collectives-backend=host",
        "--collectives-only",
        "-p",
        "no:cacheprovider",
        *folders,
    ]
    done = run_job(["-m", "pytest", "-q", *options], 4, launcher=launcher, cwd=ROOT, timeout=400)
    assert re.search(r"\b[1-9]\d* passed", done.check().stdout), done.output
