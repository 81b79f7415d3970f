"""dispatch and combine of collectives.torch, against autograd on all experts in one place."""

import runpy

import pytest

import collectives as cc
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


def test_the_mixtral_example():
    pytest.importorskip("transformers")
    cc.simulate(runpy.run_path(str(EXAMPLE))["main"], 3)
