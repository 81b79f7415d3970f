"""An executable explains the plans that it loaded, and the command predicts them."""

import numpy as np
import pytest

import collectives as cc
from collectives.programs.explanation import render
from collectives_runtime.algorithms.catalog import KERNEL_ALGORITHMS, NCCL_ALGORITHMS
from collectives_runtime.algorithms.choice import KERNELS
from collectives_runtime.algorithms.profiles import Choice, Profile
from collectives_runtime.backends import simulated
from tests.support.programs import explained, hlo

#: A bucket, a large array for our kernels, and one that is too large for them.
TUPLE = hlo(
    """
    a = f32[8] parameter(0)
    b = f32[262148] parameter(1)
    c = f32[4194308] parameter(2)
    ROOT r = (f32[8], f32[262148], f32[4194308], f32[8]) all-reduce(a, b, c, a), to_apply=%sum
    """,
    "replica_count=2",
)
UNTUNED = "two-shot 32 blocks x 352 threads, then nccl, then one-shot 1 blocks x 256 threads"


def launches_in(text):
    (line,) = (line for line in text.splitlines() if "  all-reduce %" in line)
    return line.split("; ")[-2]


def loaded(monkeypatch, *, obstacle=None, profile=None):
    """What ranks load, if simulated back ends pass for our kernels and for NCCL."""
    connect = simulated.connect

    def like_gpus(job, bootstrap):
        (order, (kernels,)), (_, (nccl,)) = connect(job, bootstrap), connect(job, bootstrap)
        kernels.name, kernels.algorithms = KERNELS, KERNEL_ALGORITHMS
        nccl.name, nccl.algorithms = "nccl", NCCL_ALGORITHMS
        kernels.why_not = lambda call: obstacle
        return order, [kernels, nccl]

    def explain(world):
        world._communicator._planner.profile = profile
        return launches_in(world.compile(cc.Program.from_hlo(TUPLE)).explain())

    monkeypatch.setattr(simulated, "connect", like_gpus)
    (launches,) = set(cc.simulate(explain, 2))
    return launches


def test_the_command_predicts_every_launch_of_a_tuple(monkeypatch):
    predicted = launches_in(render(explained(cc.Program.from_hlo(TUPLE))))
    assert predicted == loaded(monkeypatch) == UNTUNED


def test_it_shows_a_fallback_to_nccl(monkeypatch):
    assert loaded(monkeypatch, obstacle="no peer maps") == "nccl, then nccl, then nccl"


def test_it_shows_a_profile_s_choice(monkeypatch):
    profile = Profile((Choice("all_reduce", 64, "two-shot@3x64"),))
    assert loaded(monkeypatch, profile=profile).endswith("then two-shot 3 blocks x 64 threads")


@pytest.mark.ranks(2)
def test_it_names_the_algorithm_that_then_runs(world):
    x = world.xp.zeros(8, np.float32)
    body = "x = f32[8] parameter(0) y = f32[8] all-reduce(x), to_apply=%sum"
    executable = world.compile(cc.Program.from_hlo(hlo(body, "replica_count=2")))
    executable(x)
    ran = next(call for call in reversed(world.recent_calls()) if call.collective == "all_reduce")
    assert launches_in(executable.explain()).split()[0] == ran.algorithm
