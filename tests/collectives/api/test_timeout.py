"""A deadline can be switched off, changed, and set from outside."""

import contextlib
import time

import numpy as np
import pytest

import collectives as cc
from tests.support.fault_tools import error_from, wait_for_failure
from tests.support.gpu import captured, own_stream
from tests.support.jobs import run_job


@pytest.mark.parametrize(
    ("text", "seconds"), [("", 300), ("7", 7), (" 0.5 ", 0.5), ("1e3", 1000), ("None", None)]
)
def test_the_variable_is_the_default_and_an_argument_wins(monkeypatch, text, seconds):
    monkeypatch.setenv("COLLECTIVES_TIMEOUT", text)
    assert cc.simulate(lambda world: world.timeout, 2) == [seconds] * 2
    for options in ({}, {"timeout": 300}, {"timeout": None}):
        with cc.init(backend="simulated", **options) as world:
            assert world.timeout == options.get("timeout", seconds)


@pytest.mark.parametrize("text", ["0", "-1", "5m", "nan", "inf"])
def test_a_bad_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("COLLECTIVES_TIMEOUT", text)
    with pytest.raises(cc.ArgumentError, match=f"COLLECTIVES_TIMEOUT is '{text}'"):
        cc.init(backend="simulated")


def test_a_group_starts_with_its_parents_and_then_has_its_own():
    with cc.init(backend="simulated", timeout=None) as world:
        child = world.subgroup([0])
        world.timeout = 5
        assert (child.timeout, world.split([[0]]).timeout) == (None, 5)
        with pytest.raises(cc.ArgumentError, match="positive"):
            world.timeout = 0


def _forms_of_a_sum(group, x, out, stream):
    """All prepared under the deadline that the group has now."""
    program = cc.trace(cc.ops.all_reduce, np.ones(4, np.float32), ranks=group.size)
    compiled = group.compile(program)
    forms = {
        "eager": lambda: group.all_reduce(x, out=out),
        "compiled": lambda: compiled(x),
        "exchange": lambda: group.exchange([(x, 1 - group.rank)], [(out, 1 - group.rank)]),
    }
    if stream:
        graph = captured(stream, forms["eager"])
        forms["graph"] = lambda: graph.launch(stream)
    for form in forms.values():
        form()
    group.barrier()
    return forms


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["eager", "compiled", "exchange", "graph"])
def test_a_new_deadline_holds_for_what_was_prepared_before(world, form):
    is_on_gpu = world.backend == "cuda"
    if form == "graph" and not is_on_gpu:
        pytest.skip("needs the cuda back end")
    x, out = (world.xp.asarray(np.ones(4, np.float32)) for _ in range(2))
    with (
        own_stream(world.xp) if is_on_gpu else contextlib.nullcontext() as stream,
        world.split([[0, 1]]) as group,
    ):
        call = _forms_of_a_sum(group, x, out, stream)[form]
        group.timeout = None
        time.sleep(0.3 * group.rank)
        call()
        group.barrier()

        began = time.monotonic()
        if group.rank:
            wait_for_failure(group)
        else:
            group.timeout = 0.2
        error = error_from(lambda: (call(), group.synchronize()))
        assert isinstance(error, cc.CollectiveTimeout) and time.monotonic() - began < 20


@pytest.mark.parametrize("launcher", ["mpirun", "bare"])
def test_a_job_starts_and_ends_without_a_deadline(launcher):
    source = """
        import collectives as cc
        world = cc.init(backend="host")
        print(f"{world.timeout} {world.all_reduce(1)}")
    """
    done = run_job(source, 2, launcher=launcher, env={"COLLECTIVES_TIMEOUT": "none"})
    assert done.check().stdout.count("None 2") == 2


def test_pytorchs_groups_take_the_variable_unless_the_script_gives_a_timeout():
    source = """
        import os, datetime, torch.distributed as dist, collectives.torch as cct
        os.environ["COLLECTIVES_TIMEOUT"] = "none"
        dist.init_process_group("collectives")
        groups = [None, dist.new_group(timeout=datetime.timedelta(minutes=30))]
        for text in ("44", ""):
            os.environ["COLLECTIVES_TIMEOUT"] = text
            groups.append(dist.new_group())
        dist.barrier(timeout=datetime.timedelta(seconds=55))
        print([cct.group_of(group).timeout for group in groups])
    """
    assert (
        run_job(source, 2, launcher="bare").check().stdout.count("[None, 1800.0, 44.0, 1800.0]")
        == 2
    )
