import threading

import numpy as np
import pytest

import collectives as cc


def test_results_come_by_rank_and_no_thread_is_left():
    before = threading.active_count()
    results = cc.simulate(lambda w: (w.rank, w.backend, w.all_reduce(np.array(1)).item()), ranks=64)
    assert results == [(rank, "simulated", 64) for rank in range(64)]
    assert threading.active_count() <= before


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3)], ids=repr)
def test_a_rank_s_own_error_is_raised_and_not_its_echo(error):
    def fail_on_one(world):
        if world.rank == 2:
            raise error
        world.barrier()

    with pytest.raises(type(error)) as caught:
        cc.simulate(fail_on_one, 3)
    assert caught.value is error
    assert error.__notes__ == ["Raised on simulated rank 2 of 3."]


def test_sends_that_wait_for_each_other_are_a_deadlock():
    with pytest.raises(cc.CollectiveTimeout):
        cc.simulate(lambda world: world.send(np.zeros(1), 1 - world.rank), 2)


def test_a_rank_may_close_its_world_and_start_another_simulation():
    def outer(world):
        with world:
            count = world.all_reduce(np.array(1)).item()
        return cc.simulate(lambda inner: inner.size, count + 1, timeout=1e300)

    assert cc.simulate(outer, 2) == [[3, 3, 3]] * 2


def test_a_simulated_rank_cannot_start_a_job_of_its_own():
    with pytest.raises(cc.ArgumentError, match="use the world"):
        cc.simulate(lambda world: cc.init(), 2)


def test_shapes_may_change_on_every_call():
    def many_shapes(world):
        totals = [world.all_reduce(np.ones(length)).sum() for length in range(1100)]
        return totals == list(range(1100)), len(world._plans) < 1100

    assert cc.simulate(many_shapes, 1) == [(True, True)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"ranks": 0}, "ranks"),
        ({"ranks": 2.0}, "ranks"),
        ({"timeout": 0}, "timeout"),
        ({"fn": 4}, "function"),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(cc.ArgumentError, match=cause):
        cc.simulate(**{"fn": print, "ranks": 2, **arguments})


def test_ranks_start_in_the_caller_s_context_and_change_only_their_own():
    def step(world):
        if world.rank == 0:
            np.seterr(over="ignore")
        world.barrier()
        return np.geterr()["over"]

    with np.errstate(over="raise"):
        assert cc.simulate(step, 2) == ["ignore", "raise"]
        assert np.geterr()["over"] == "raise"


def test_ranks_start_in_the_caller_s_autograd_mode():
    torch = pytest.importorskip("torch")

    def modes(world):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert cc.simulate(modes, 2) == [modes(None)] * 2


def test_a_call_is_compared_with_few_of_those_that_are_pending(monkeypatch):
    compared, shares_memory = [], np.shares_memory
    monkeypatch.setattr(
        np, "shares_memory", lambda *pair: compared.append(1) or shares_memory(*pair)
    )

    def on_rank(world):
        rows, total = np.ones((300, 2)), np.ones(1)
        works = [world.all_reduce(row, out=row, async_op=True) for row in rows]
        works += [world.all_reduce(total, out=total, op="max", async_op=True) for _ in rows]
        return [work.wait().tolist() for work in works]

    assert cc.simulate(on_rank, 2)[0] == [[2, 2]] * 300 + [[1]] * 300
    assert 0 < len(compared) < 10 * 600
