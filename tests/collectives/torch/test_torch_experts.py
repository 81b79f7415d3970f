"""dispatch and combine of collectives.torch, against autograd on all experts in one place."""

import runpy
from functools import partial

import pytest

import collectives as cc
from tests.support.fault_tools import error_from, wait_for_failure
from tests.support.jobs import ROOT

torch = pytest.importorskip("torch")
cct = pytest.importorskip("collectives.torch")

SIZES = {"num_experts": 6, "top_k": 3, "max_tokens": 5, "hidden": 4, "dtype": "float32"}
TOKENS = [5, 0, 3]
EXAMPLE = ROOT / "examples/mixtral_experts.py"


def device_of(world):
    return f"cuda:{world.xp.cuda.Device().id}" if world.backend == "cuda" else "cpu"


def operands(world, seed):
    """A rank's tokens, ids and weights, and each expert's factor. Ids repeat, and some are none."""
    generator = torch.Generator().manual_seed(seed)
    x, weights = (torch.randn(sum(TOKENS), width, generator=generator) for width in (4, 3))
    ids = torch.randint(-1, 6, weights.shape, generator=generator)
    own = [t.split(TOKENS)[world.rank].to(device_of(world), copy=True) for t in (x, ids, weights)]
    return own[0].requires_grad_(), own[1], own[2].requires_grad_()


def in_one_place(x, ids, weights):
    """Expert e gives sin((e + 1) x), so the id -1 gives nothing."""
    return (weights[:, :, None] * (x[:, None] * (ids[:, :, None] + 1)).sin()).sum(1)


def across_ranks(x, ids, weights, moe, first_expert):
    got = cct.dispatch(x, moe, ids, weights)
    if got.offsets is None:
        return cct.combine(in_one_place(got.tokens, got.expert_ids, got.weights), moe, got)
    rows = torch.arange(len(got.tokens), device=x.device)
    experts = first_expert + (rows[:, None] >= got.offsets).sum(1) - 1
    return cct.combine((got.tokens * (experts[:, None] + 1)).sin(), moe, got)


def check_two_layers(world, layout, layer):
    align = 2 if layout == "expert" else 1
    (x, *first), (_, *second) = operands(world, 0), operands(world, 1)

    def two_layers(layer, *more):
        return layer(layer(x, *first, *more), *second, *more)

    def with_gradients(y):
        return y, torch.autograd.grad(y.square().sum(), (x, first[1], second[1]))

    with cct.process_group(world), world.moe_all_to_all(**SIZES, layout=layout, align=align) as moe:
        found = with_gradients(two_layers(layer, moe, 2 * world.rank))
    torch.testing.assert_close(
        found, with_gradients(two_layers(in_one_place)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_two_layers_share_their_buffers_and_have_gradients(world, layout):
    check_two_layers(world, layout, across_ranks)


@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_a_layer_compiles_whole(layout):
    layer = torch.compile(across_ranks, fullgraph=True, backend="aot_eager", dynamic=False)
    cc.simulate(lambda world: check_two_layers(world, layout, layer), 3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_checkpointed_layers_are_computed_again(world, layout):
    checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
    check_two_layers(world, layout, partial(checkpoint, across_ranks, use_reentrant=False))


def test_a_compiled_combine_has_a_backward_where_the_experts_are_idle():
    combine = torch.compile(cct.combine, fullgraph=True, backend="aot_eager")

    def rank(world):
        (x, ids, weights), moe = operands(world, 0), world.moe_all_to_all(**SIZES)
        got = cct.dispatch(x, moe, ids, weights)
        combine(torch.zeros_like(got.tokens), moe, got).sum().backward()
        return world.recent_calls(1)[0].collective

    assert cc.simulate(rank, 1) == ["reduce_scatter"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("layout", "times"), [("rank", 1), ("expert", 3)])
def test_the_caller_may_reuse_its_ids_and_change_its_got(world, layout, times):
    x, ids, weights = (tensor.detach() for tensor in operands(world, 0))
    with world.moe_all_to_all(**SIZES, layout=layout) as moe:
        got = cct.dispatch(x, moe, ids.zero_(), torch.ones_like(weights))
        ids.fill_(-1)
        results = torch.ones_like(got.tokens, requires_grad=True)
        cct.combine(results, moe, got).sum().backward()
        assert results.grad[:, 0].sum() == (world.rank == 0) * sum(TOKENS) * times
        got = cct.dispatch(x.requires_grad_(), moe, ids.zero_(), torch.ones_like(weights))
        cct.combine(got.tokens.mul_(2), moe, got).sum().backward()
        assert (x.grad == 2 * times).all()


@pytest.mark.ranks(3)
def test_autocast_gives_the_operands_the_types_that_the_calls_need(world):
    x, ids, weights = operands(world, 0)
    unit = torch.eye(4, device=x.device)
    with world.moe_all_to_all(**SIZES, layout="expert") as moe:
        with torch.autocast(x.device.type, torch.bfloat16):
            got = cct.dispatch(x @ unit, moe, ids, weights @ unit[:3, :3])
            y = cct.combine(got.tokens @ unit, moe, got)
        y.sum().backward()
    total = (weights.bfloat16().float() * (ids >= 0)).sum(1, keepdim=True)
    torch.testing.assert_close(y, x.bfloat16().float() * total)
    torch.testing.assert_close(x.grad, total.expand_as(x), rtol=0.02, atol=0.05)


@pytest.mark.ranks(3)
def test_a_combine_of_a_copy_ends_the_got_whose_results_it_overwrites(world):
    x, ids, weights = (tensor.detach() for tensor in operands(world, 0))
    with world.moe_all_to_all(**SIZES) as moe:
        copy, got = cct.dispatch(x, moe, ids, weights), moe.dispatch(x, ids, weights)
        cct.combine(copy.tokens, moe, copy)
        with pytest.raises(cc.ArgumentError, match="not from the latest dispatch"):
            moe.combine(got.results, got)


@pytest.mark.parametrize("layout", ["rank", "expert"])
def test_the_buffers_keep_no_history_and_no_gradient_from_step_to_step(layout):
    def rank(world):
        x, ids, weights = (tensor.detach() for tensor in operands(world, 0))
        moe = world.moe_all_to_all(**SIZES, layout=layout)
        for _ in range(2):
            got = moe.dispatch(x, ids, weights)
            assert not got.results.requires_grad
            got.results.copy_(got.tokens.requires_grad_()).sum().backward()
            assert (got.tokens.grad == 1).all()
        with pytest.warns(UserWarning, match="combine cuts the gradient"):
            moe.combine(got.results, got)

    cc.simulate(rank, 1)


@pytest.mark.ranks(3)
def test_a_rank_whose_experts_are_idle_still_takes_part_in_the_backward(world):
    x, ids, weights = operands(world, 0)
    with world.moe_all_to_all(**SIZES) as moe:
        got = cct.dispatch(x, moe, torch.zeros_like(ids), weights)
        assert world.rank == 0 or not got.tokens.any()
        results = torch.zeros_like(got.tokens) if world.rank else 2 * got.tokens
        cct.combine(results, moe, got).sum().backward()
    assert (x.grad == 2).all() and not weights.grad.any()


@pytest.mark.ranks(3)
def test_float8_keeps_its_scales_and_the_weights_their_gradient(world):
    x, ids, weights = operands(world, 0)
    x, scales = x.detach().to(torch.float8_e4m3fn), weights.detach()[:, 0]
    with world.moe_all_to_all(**SIZES, layout="expert") as moe:
        got = cct.dispatch(x, moe, ids, weights, scales)
        cct.combine(got.tokens.float() * got.scales[:, None], moe, got).sum().backward()
    torch.testing.assert_close(weights.grad, (x.float().sum(1) * scales)[:, None] * (ids >= 0))


@pytest.mark.ranks(3)
def test_the_group_s_own_calls_take_tensors_and_autograd_notices_a_stale_one(world):
    x, ids, weights = (tensor.detach() for tensor in operands(world, 0))
    factor = torch.ones((), device=x.device, requires_grad=True)
    with world.moe_all_to_all(**SIZES, layout="expert") as moe:
        with torch.inference_mode():
            moe.dispatch(x, ids, weights)
        got = moe.dispatch(x, ids, weights)
        y = moe.combine(torch.neg(got.tokens, out=got.results), got)
        torch.testing.assert_close(y, -x * (weights * (ids >= 0)).sum(1, keepdim=True))
        loss = (got.tokens * factor).sum()
        with pytest.raises(cc.ArgumentError, match=r"not from collectives\.torch\.dispatch"):
            cct.combine(got.results, moe, got)
        moe.dispatch(x, ids, weights)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("where", ["combine", "its backward", "the weights' backward"])
@pytest.mark.parametrize("algorithm", ["auto", "token-direct", "nccl"])
def test_ranks_that_take_their_gots_in_different_orders_have_a_mismatch(world, where, algorithm):
    """These backwards start with a dispatch. The routings are equal, so no count gives it away."""
    if algorithm != "auto" and world.backend != "cuda":
        pytest.skip("needs the cuda back end")
    x, ids, weights = (tensor.detach() for tensor in operands(world, 0))

    weights.requires_grad_(where == "the weights' backward")

    def mix_up():
        gots = [cct.dispatch(x, moe, ids, weights) for _ in range(2)]
        if where == "combine":
            cct.combine(gots[0].tokens, moe, gots[world.rank % 2])
        elif weights.requires_grad:
            gots[world.rank % 2].weights.sum().backward()
        else:
            ys = [cct.combine(got.tokens.requires_grad_(), moe, got) for got in gots]
            ys[world.rank % 2].sum().backward()
        wait_for_failure(group)
        group.synchronize()

    with world.split([[0, 1, 2]]) as group:
        moe = group.moe_all_to_all(**SIZES, algorithm=algorithm)
        error = error_from(mix_up)
    assert isinstance(error, cc.MismatchError)
    call = "combine" if where == "combine" else "dispatch"
    assert f"disagree on {call}" in str(error) and "the got of one dispatch" in str(error)


def test_the_mixtral_example():
    pytest.importorskip("transformers")
    cc.simulate(runpy.run_path(str(EXAMPLE))["main"], 3)
