"""The kernels of expert dispatch and combine, on CPU threads, under simulated ranks."""

import ctypes
import sys
import threading
import time
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import collectives as cc
from collectives_runtime.algorithms.catalog import CATALOG, TWO_SHOT_PUSH, parse_algorithm
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.tokens import StepLaunch, adjoined
from collectives_runtime.backends.simulated import SimulatedBackend
from collectives_runtime.groups import planner
from collectives_runtime.memory.host import HostKernels
from tests.runtime.backends.cuda.kernels.test_emulated_kernels import wrong_all_reduces
from tests.support.emulator import EmulatedGroup, EmulatedLaunch, load
from tests.support.experts import ROUTINGS, Layer, options
from tests.support.gpu import RESERVED_WORDS

ALGORITHMS = ["token-push", "token-post", "token-direct"]
#: Or each rank would compile every kernel.
_compiling = threading.Lock()


def bound(step):
    with _compiling:
        function = load(step.variant, step.name)
    blocks, threads = step.grid
    is_sorting = step.name.endswith("by_expert")
    return EmulatedLaunch(function, blocks if is_sorting else 2, min(threads, 64), *step.arguments)


def load_row_step(kernels, step):
    def run(*arrays):
        addresses = [ctypes.c_uint64(array.ctypes.data) for array in arrays]
        bound(StepLaunch.of(step, addresses)).launch()

    return run


@pytest.fixture
def emulate(monkeypatch):
    """Gives an EmulatedGroup of 3, whose kernels simulated ranks then use."""

    def start(algorithm, **settings):
        def prepare_tokens(backend, call, routing, _):
            dimensions = parse_algorithm(algorithm + "@2x64" * ("@" not in algorithm), call.spec)
            health = backend._bootstrap.health
            with _compiling:
                return gpus.token_exchange(call, routing, dimensions, health.rank, health.recorder)

        gpus = EmulatedGroup(3, **settings)
        gpus.mapped = [True] * 3
        monkeypatch.setattr(SimulatedBackend, "prepare_tokens", prepare_tokens)
        return gpus

    monkeypatch.setattr(HostKernels, "load_row_step", load_row_step)
    monkeypatch.setattr(HostKernels, "adjoin", lambda _, *given: adjoined(*given, bound))
    monkeypatch.setattr(planner, "DeferredResults", lambda scheduler, *_: scheduler)
    return start


def on_ranks(given, work):
    def rank(world):
        with world.moe_all_to_all(**given) as moe:
            world.barrier()  # all have compiled
            return work(world, moe)

    return cc.simulate(rank, 3, timeout=200)


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        *product(ALGORITHMS, [{"hidden": 1096}, {"hidden": 7, "top_k": 35, "max_tokens": 40}]),
        ("token-push", {"hidden": 264, "layout": "expert", "align": 4, "max_tokens": 25}),
        ("token-push", {"hidden": 5, "layout": "expert"}),
        *product(ALGORITHMS, [{"max_tokens": 300}]),  # so that a block has several runs
        ("token-push@3x96", {}),  # a warp for each token
    ],
    ids=str,
)
def test_random_routings_match_plain_loops(emulate, algorithm, changes):
    gpus, given = emulate(algorithm), options(3, **changes)
    most = given["max_tokens"]
    layers = [Layer(3, given, seed, routing) for seed, routing in enumerate(ROUTINGS)]
    layers += [Layer(3, given, 3, tokens=[most, 0, 1]), Layer(3, given, 4, scales=(5,))]

    def work(world, moe):
        return [layer.wrong_on(world, moe, in_place=at % 2) for at, layer in enumerate(layers)]

    assert on_ranks(given, work) == [[set()] * len(layers)] * 3
    assert not any(status.fault for status in gpus.statuses)


def test_posted_tokens_share_their_slots_with_reductions(emulate, monkeypatch):
    """Dispatches follow each other and a two-shot that posts, and most tokens are skipped."""
    monkeypatch.setitem(CATALOG, "two-shot-push", replace(TWO_SHOT_PUSH, streams_from=0))
    gpus = emulate("token-post")
    layers = [Layer(3, options(3), seed, "sparse") for seed in range(3)]

    def work(world, moe):
        gots = ((layer, moe.dispatch(*layer.inputs[world.rank])) for layer in layers)
        return [layer.wrong_in(got, world.rank) for layer, got in gots]

    for rounds in 1, 2, 1:
        assert on_ranks(options(3), work) == [[set()] * 3] * 3
        assert wrong_all_reduces(gpus, "two-shot-push", counts=[2500], rounds=rounds) == 0
        gpus.mapped = [True] * 3


def test_rows_may_hold_the_words_that_the_mailbox_reserves(emulate):
    emulate("token-push")
    layers = [Layer(3, options(3), seed, "sparse", [9] * 3) for seed in range(3)]
    for seed, (x, *_) in enumerate(inputs for layer in layers for inputs in layer.inputs):
        words = x.view(np.uint32)
        words[...] = np.random.default_rng(seed).choice(RESERVED_WORDS, words.shape)
    wrong = on_ranks(options(3), lambda world, moe: [each.wrong_on(world, moe) for each in layers])
    assert wrong == [[set()] * 3] * 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_one_launch_serves_every_number_of_tokens(emulate, algorithm):
    """Also where `x` and `out` have gaps, so that other arrays stand in for them."""
    gpus, given = emulate(algorithm), options(3)
    layers = [Layer(3, given, count, tokens=[count, 9 - count, 1]) for count in (3, 9, 0, 7, 3)]
    for inputs in layers[3].inputs:
        inputs[0] = inputs[0].repeat(2, axis=1)[:, ::2]

    def work(world, moe):
        wrong, launches = layers[0].wrong_on(world, moe), gpus.launches[world.rank]
        for layer in layers[1:]:
            got = moe.dispatch(*layer.inputs[world.rank])
            x = layer.inputs[world.rank][0]
            out = x.copy() if x.flags.c_contiguous else x.repeat(2, axis=1)[:, ::2]
            wrong |= layer.wrong_in(got, world.rank)
            moe.combine(layer.results_of(world.rank, 27), got, out)
            assert out.tobytes() == layer.combined(world.rank).tobytes()
        return wrong, gpus.launches[world.rank] is launches, launches[0].from_python

    # Python launches only the combines that have no tokens, or gaps.
    assert on_ranks(given, work) == [(set(), True, slow) for slow in (2, 2, 1)]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rows_of_whole_packets_may_start_anywhere(emulate, algorithm):
    emulate(algorithm)
    layers = Layer(3, options(3), 0, tokens=[9] * 3), Layer(3, options(3), 1, scales=(4,))
    layers[0].inputs[1][0] = misaligned(layers[0].inputs[1][0])
    layers[1].inputs[2][3] = misaligned(layers[1].inputs[2][3])

    def work(world, moe):
        wrong = [layer.wrong_on(world, moe) for layer in layers]
        got = moe.dispatch(*layers[0].inputs[world.rank])
        out = misaligned(layers[0].inputs[world.rank][0])
        moe.combine(layers[0].results_of(world.rank, 27), got, out)
        return wrong, out.tobytes() == layers[0].combined(world.rank).tobytes()

    assert on_ranks(options(3), work) == [([set(), set()], True)] * 3


def misaligned(array):
    return np.concatenate([array.ravel()[:1], array.ravel()])[1:].reshape(array.shape)


@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_a_rank_s_own_kernels_serve_the_way_through_nccl(emulate, layout):
    given = options(3, layout=layout)
    layers = Layer(3, given, 0, tokens=[9, 0, 1]), Layer(3, given, 1, scales=())
    wrong = on_ranks(given, lambda world, moe: [layer.wrong_on(world, moe) for layer in layers])
    assert wrong == [[set(), set()]] * 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_slow_rank_s_got_outlasts_the_others_next_dispatch(emulate, algorithm):
    emulate(algorithm)
    first, second = (Layer(3, options(3), seed, tokens=[9] * 3) for seed in range(2))

    def work(world, moe):
        got = moe.dispatch(*first.inputs[world.rank])
        time.sleep(0.1 * (world.rank == 1))
        return first.wrong_in(got, world.rank) | second.wrong_on(world, moe)

    assert on_ranks(options(3), work) == [set()] * 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("expert", [-2, 9, 2**32 + 4])
def test_an_id_out_of_range_names_its_token(emulate, algorithm, expert):
    gpus, layer = emulate(algorithm, timeout=0.02), Layer(3, options(3), 0, tokens=[9] * 3)
    layer.inputs[1][1][5, 2] = expert
    gpus.statuses[1].timeout_ns *= 1000

    def arrived_as(world, moe):
        return moe.dispatch(*layer.inputs[world.rank]).expert_ids[9 + 5, 2]

    assert on_ranks(options(3), arrived_as)[1] == -1
    status = gpus.statuses[1]
    assert (status.fault, *status.refused) == (abi.NO_SUCH_EXPERT, 1, 5, expert, 9)


def test_buffers_that_are_not_mapped_fail_the_call(emulate):
    gpus, layer = emulate("token-direct"), Layer(3, options(3), 0)
    gpus.mapped[2] = False
    on_ranks(options(3), lambda world, moe: moe.dispatch(*layer.inputs[world.rank]))
    assert {(status.fault, status.refused[0]) for status in gpus.statuses} == {(abi.NOT_MAPPED, 2)}


def test_results_that_are_not_due_fail_the_call_and_do_not_stay_in_the_mailbox(emulate):
    gpus, layer = emulate("token-push"), Layer(3, options(3), 0, "all to the last expert", [9] * 3)

    def work(world, moe):
        got = moe.dispatch(*layer.inputs[world.rank])
        got._arrays["went"][4] = np.where(world.rank == 0, -1, got._arrays["went"][4])
        moe.combine(got.results, got)

    on_ranks(options(3), work)
    assert [status.fault for status in gpus.statuses] == [abi.MISMATCH, 0, 0]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("call", ["combine", "backward"])
@pytest.mark.parametrize("stale", [(), (1,), (0, 1, 2)])
def test_ranks_must_follow_the_same_dispatch(emulate, algorithm, call, stale):
    gpus, layer = emulate(algorithm), Layer(3, options(3), 0, tokens=[9] * 3)

    def work(world, moe):
        inputs = layer.inputs[world.rank]
        earlier = moe.dispatch(*inputs)._arrays["went"].copy()
        got = moe.dispatch(*inputs)
        went = earlier if world.rank in stale else got._arrays["went"].copy()
        if call == "combine":
            moe._combine_copy(got.tokens, {"went": went}, 9, sys._getframe())
        else:
            moe._dispatch([*inputs, went], sys._getframe(), is_backward=True)

    on_ranks(options(3), work)
    assert {status.fault for status in gpus.statuses} == {abi.MISMATCH if len(stale) == 1 else 0}
