"""moe_all_to_all."""

import threading

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.algorithms.launch_dimensions import kernel_obstacle
from tests.support.experts import ROUTINGS, Layer, options
from tests.support.fault_tools import error_from, wait_until
from tests.support.trials import Trials, download, upload

pytestmark = pytest.mark.ranks(2)


def algorithms(group):
    if group.backend != "cuda" or group.size == 1:
        return ["auto", "mpi"][: 1 + (group.backend == "host")]
    if kernel_obstacle(group.members, group.topology):
        return ["nccl"]
    return ["token-push", "token-post", "token-direct", "nccl"]


def check_routings(world, **changes):
    given = options(world.size, **changes)
    layers = [Layer(world.size, given, seed, routing) for seed, routing in enumerate(ROUTINGS)]
    layers.insert(1, Layer(world.size, given, 7, tokens=[0] * world.size))
    layers += [Layer(world.size, given, 8, scales=shape) for shape in ((), (5,))]
    with Trials(world) as check:
        for algorithm in algorithms(world):
            with world.moe_all_to_all(**given, algorithm=algorithm) as moe:
                for index, layer in enumerate(layers):
                    wrong = layer.wrong_on(world, moe, in_place=index % 2)
                    check.expect(not wrong, f"{wrong} of layer {index} by {algorithm}")


@pytest.mark.ranks(1, 2, 3, 4, 8)
@pytest.mark.parametrize(("layout", "align"), [("rank", 1), ("expert", 4)])
def test_random_routings_match_plain_loops(world, layout, align):
    check_routings(world, layout=layout, align=align)


@pytest.mark.ranks(3)
def test_narrow_rows_and_wide_ones(world):
    check_routings(world, hidden=7, dtype="float16", top_k=1, per_rank=1, layout="expert")
    check_routings(world, hidden=777, dtype="float32", top_k=35, max_tokens=40, per_rank=5)


def test_the_worst_routing_fits(world):
    """Every token names every expert of one rank, and each of those needs the most padding."""
    given = options(2, max_tokens=5, layout="expert", align=9)
    with world.moe_all_to_all(**given) as moe:
        assert not Layer(2, given, 0, "all to the last three", [5, 5]).wrong_on(world, moe)


def test_operands_may_have_gaps_or_lie_in_the_buffers(world):
    me, ids = world.rank, upload(world, np.int32([[0, 9, 1], [1, 9, -1]]))[:, ::2]
    x, weights = (upload(world, np.float32([[1, 2], [3, 4]]) + 10 * me) for _ in range(2))
    with world.moe_all_to_all(
        num_experts=2, top_k=2, max_tokens=2, hidden=2, dtype="float32"
    ) as moe:
        got = moe.dispatch(x.T, ids, weights)
        assert moe.combine(got.tokens, got, x.T) is not None
        assert (download(x) - np.multiply(10 * me, [2, 1]) == [[2, 2], [6, 4]]).all()
        again = moe.combine(got.results[:], got)
        assert download(again).tolist() == download(x).T.tolist()
        got = moe.dispatch(got.tokens[:1], ids[:1], weights[:1])  # rank 0's first, on both ranks
        assert download(got.tokens)[::2].tolist() == [[1, 3], [1, 3]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 3}, "3 experts do not split evenly over 2 ranks"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"max_tokens": 2**30}, "too large"),
        ({"dtype": "float8_e4m3fn"}, "use float16, bfloat16 or float32"),
        ({"layout": "experts"}, "did you mean 'expert'"),
        ({"align": 2}, "pass layout='expert'"),
        ({"algorithm": "two-shot"}, "unknown algorithm"),
    ],
)
def test_bad_options_are_refused(world, changes, message):
    with pytest.raises(cc.ArgumentError, match=f"moe_all_to_all on rank .*{message}"):
        world.moe_all_to_all(**options(2) | changes)
    assert not any(call.collective == "moe_all_to_all" for call in world.recent_calls(1))


def test_a_bad_call_on_one_rank_is_refused_before_anything_is_sent(world):
    layer = Layer(2, given := options(2), 0, tokens=[9, 9])
    x, ids, weights = layer.inputs[world.rank]
    float8 = x.astype("float8_e4m3fn")
    bad = {
        "x has 18 tokens, and max_tokens is 9": (np.vstack([x, x]), ids, weights),
        r"give it the shape \(tokens, 24\)": (x[0], ids, weights),
        "pass bfloat16 without scales": (float8, ids, weights),
        "or float8 with them": (x, ids, weights, weights),
        "expert_ids is int16": (x, ids.astype("int16"), weights),
        r"weights is float32\[8,4\]": (x, ids, weights[1:]),
        "scales is .* 1 to 256 bytes": (float8, ids, weights, np.ones((9, 65), np.float32)),
    }
    for expert in (-2, 6, 2**32) if world.backend != "cuda" else ():
        bad[f"token 2 of rank 1 names expert {expert}; use 0 to 5"] = x, ids.copy(), weights
        list(bad.values())[-1][1][2:, 1] = expert if world.rank else 0
    with world.moe_all_to_all(**given) as moe, world.moe_all_to_all(**given) as other:
        inputs = [upload(world, array) for array in layer.inputs[world.rank]]
        stale, got, foreign = (each.dispatch(*inputs) for each in (moe, moe, other))
        if world.rank == 1:
            for message, arrays in bad.items():
                with pytest.raises(cc.ArgumentError, match=f"dispatch on rank 1: .*{message}"):
                    moe.dispatch(*(upload(world, array) for array in arrays))
            for message, arguments in [
                *(("not from the latest", (got.results, each)) for each in (stale, foreign, None)),
                (r"results is bfloat16\[9,24\]", (inputs[0], got)),
                (r"out is bfloat16\[8,24\]", (got.results, got, inputs[0][1:])),
                ("shares memory", (got.results, got, got.results[:9])),
            ]:
                with pytest.raises(cc.ArgumentError, match=f"combine on rank 1: .*{message}"):
                    moe.combine(*arguments)
        y = moe.combine(upload(world, layer.results_of(world.rank, 18)), got)
        assert download(y).tobytes() == layer.combined(world.rank).tobytes()
    with pytest.raises(cc.ArgumentError, match="is closed"):
        moe.dispatch(*inputs)


@pytest.mark.parametrize("where", ["options", "buffers"])
def test_ranks_that_differ_have_a_mismatch(world, where):
    inputs = [upload(world, array) for array in Layer(2, options(2), 0).inputs[world.rank]]

    def differ():
        given = options(2, top_k=4 + world.rank * (where == "options"))
        [group.moe_all_to_all(**given) for _ in range(2)][world.rank].dispatch(*inputs)
        group.synchronize()

    with world.split([[0, 1]]) as group:
        error = error_from(differ)
    assert isinstance(error, cc.MismatchError)
    assert ("top_k=5" if where == "options" else "moe_all_to_all of call 3") in str(error)


def test_another_thread_may_send_while_a_dispatch_waits(world):
    if world.backend != "host":
        pytest.skip("needs the host back end")
    layer, message = Layer(2, options(2), 0), np.zeros(1)

    def send():
        wait_until(lambda: world.recent_calls(1)[0].collective == "dispatch")
        world.send(message, 1)

    with world.moe_all_to_all(**layer.options) as moe:
        world.recv(message, 0) if world.rank else world.send(message, 1)  # which connects them
        sender = threading.Thread(target=send)
        world.recv(message, 0) if world.rank else sender.start()
        assert not layer.wrong_on(world, moe)
        if not world.rank:
            sender.join()


def test_it_ends_with_its_group(world):
    inputs = [upload(world, array) for array in Layer(2, options(2), 0).inputs[world.rank]]
    with world.split([[0, 1]]) as group:
        moe = group.moe_all_to_all(**options(2))
        got = moe.dispatch(*inputs)
    for call in (lambda: moe.dispatch(*inputs), lambda: moe.combine(got.results, got)):
        assert "closed" in str(error_from(call))
    moe.close()


def test_the_calls_are_recorded_with_their_lines(world):
    with world.moe_all_to_all(**options(2)) as moe:
        assert not Layer(2, options(2), 0).wrong_on(world, moe)
        calls = world.recent_calls(2)
    assert [call.collective for call in calls] == ["dispatch", "combine"]
    assert all("support/experts.py" in call.source for call in calls)
