import importlib.util

import pytest

from tests.support.jobs import ROOT, run_job, run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
EXAMPLE = ROOT / "examples" / "jax_function.py"


def test_under_plain_python():
    printed = run_python(EXAMPLE, timeout=120).check().stdout
    assert printed.startswith("4 simulated ranks match JAX")
    assert "became a reduce-scatter" in printed


def test_under_a_launcher():
    done = run_job(EXAMPLE, 2, timeout=120, env={"CUDA_VISIBLE_DEVICES": ""}).check()
    assert done.stdout.startswith("2 host ranks match JAX")
