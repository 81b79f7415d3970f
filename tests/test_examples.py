"""The examples check their own results, so it is enough that they run."""

import runpy

import pytest

import collectives as cc
from tests.support.jobs import ROOT, run_job, run_python

EXAMPLES = ROOT / "examples"
SCRIPTS = [
    "data_parallel",
    "halo_exchange",
    "layerwise_reduce_scatter",
    "pipeline",
    "quantised_layer",
    "tensor_parallel",
]


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def main(request):
    return load(request.param)["main"]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("main", SCRIPTS, indirect=True)
def test_on_any_back_end(world, main):
    main(world)


@pytest.mark.parametrize("ranks", [1, 2, 9])
@pytest.mark.parametrize("main", ["halo_exchange", "pipeline"], indirect=True)
def test_on_few_and_many_ranks(main, ranks):
    """Nine give a tile with four neighbours, and more stages than microbatches."""
    cc.simulate(main, ranks)


@pytest.mark.parametrize("name", SCRIPTS)
def test_under_plain_python(name):
    assert run_python(EXAMPLES / f"{name}.py").check().stdout.startswith("4 simulated ranks")


def test_under_a_launcher_with_an_odd_number_of_ranks():
    done = run_job(EXAMPLES / "halo_exchange.py", 3, env={"CUDA_VISIBLE_DEVICES": ""}).check()
    assert done.stdout.startswith("3 host ranks")


def test_the_user_s_test_file_passes():
    assert "4 passed" in run_python(EXAMPLES / "test_distributed_mean.py").check().stdout


@pytest.fixture
def user_test():
    return load("test_distributed_mean")["test_ranks_with_more_values_weigh_more"]


@pytest.mark.ranks(4)
def test_the_user_s_test_on_any_back_end(world, user_test):
    user_test(world)
