"""The calls of collectives.torch, against autograd on all ranks' tensors in one place."""

import contextlib
import gc
from functools import partial

import pytest

import collectives as cc
from tests.support.jobs import run_python

torch = pytest.importorskip("torch")
cct = pytest.importorskip("collectives.torch")
dist = torch.distributed

SHAPE = (6, 3)
COUNTS = [4, 0, 2]
SENT = [[1, 2, 3], [0, 6, 0], [4, 1, 1]]
OFFSETS = [4, -3, 99]


def due(rank):
    return [row[rank] for row in SENT]


def uneven_pieces(xs, rank):
    return torch.cat([x.split(sent)[rank] for x, sent in zip(xs, SENT, strict=True)])


def rms_norm_of_sum(xs, residual, weight, eps=1e-6):
    summed = sum(xs) + residual
    return torch.nn.functional.rms_norm(summed, weight.shape, weight, eps), summed


#: For 3 ranks: the call, and one rank's result from all ranks' inputs.
CASES = {
    "all_reduce": (cct.all_reduce, lambda xs, r: sum(xs)),
    "average": (lambda x, g: cct.all_reduce(x, g, op="avg"), lambda xs, r: sum(xs) / 3),
    "all_reduce_rms_norm": (
        lambda x, g: torch.cat(cct.all_reduce_rms_norm(x, g, x.cos(), x[1], eps=0.5)),
        lambda xs, r: torch.cat(rms_norm_of_sum(xs, xs[r].cos(), xs[r][1], eps=0.5)),
    ),
    "all_gather": (lambda x, g: cct.all_gather(x, g, axis=-1), lambda xs, r: torch.cat(xs, -1)),
    "uneven_all_gather": (
        lambda x, g: cct.all_gather(x[: COUNTS[g.rank]], g, counts=COUNTS),
        lambda xs, r: torch.cat([x[:count] for x, count in zip(xs, COUNTS, strict=True)]),
    ),
    "reduce_scatter": (
        lambda x, g: cct.reduce_scatter(x, g, op="avg", axis=1),
        lambda xs, r: sum(xs).chunk(3, 1)[r] / 3,
    ),
    "uneven_reduce_scatter": (
        lambda x, g: cct.reduce_scatter(x, g, counts=COUNTS),
        lambda xs, r: sum(xs).split(COUNTS)[r],
    ),
    "all_to_all": (
        lambda x, g: cct.all_to_all(x, g, concat_axis=1),
        lambda xs, r: torch.cat([x.chunk(3)[r] for x in xs], 1),
    ),
    "uneven_all_to_all": (
        lambda x, g: cct.all_to_all(x, g, send_counts=SENT[g.rank], recv_counts=due(g.rank)),
        uneven_pieces,
    ),
    "unannounced_all_to_all": (
        lambda x, g: cct.all_to_all(x, g, send_counts=SENT[g.rank]),
        uneven_pieces,
    ),
    "permute": (
        lambda x, g: cct.permute(x, g, [(0, 1), (1, 2)]),
        lambda xs, r: xs[r - 1] * (r > 0),
    ),
    "all_gather_slice": (
        lambda x, g: cct.all_gather_slice(x, g, OFFSETS, 5, axis=1),
        lambda xs, r: torch.cat(xs, 1).narrow(1, [4, 0, 4][r], 5),
    ),
}


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def device_of(world):
    return f"cuda:{world.xp.cuda.Device().id}" if world.backend == "cuda" else "cpu"


def inputs_of_all(world):
    generator = torch.Generator().manual_seed(1)
    values = torch.randn(world.size, *SHAPE, generator=generator, dtype=torch.float64)
    return [x.to(device_of(world), copy=True).requires_grad_() for x in values]


def loss_of(y, rank):
    return (y + rank).sin().sum()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CASES)
def test_result_and_two_derivatives(world, name):
    (call, reference), xs, me = CASES[name], inputs_of_all(world), world.rank
    ys = [reference(xs, rank) for rank in range(3)]
    firsts = torch.autograd.grad(sum(map(loss_of, ys, range(3))), xs, create_graph=True)
    seconds = torch.autograd.grad(sum(map(loss_of, firsts, range(3))), xs)

    y = call(xs[me], world)
    (first,) = torch.autograd.grad(loss_of(y, me), xs[me], create_graph=True)
    (second,) = torch.autograd.grad(loss_of(first, me), xs[me])
    torch.testing.assert_close((y, first, second), (ys[me], firsts[me], seconds[me]))


@pytest.mark.ranks(3)
def test_every_call_compiles_whole(world, fresh_compiler):
    def every_call(x, group):
        return [call(x, group) for call, _ in CASES.values()]

    def results_and_gradient(function):
        ys = function(x, world)
        return ys, torch.autograd.grad(sum(loss_of(y, world.rank) for y in ys), x)

    x = inputs_of_all(world)[world.rank]
    with cct.process_group(world):
        compiled = torch.compile(every_call, fullgraph=True, backend="aot_eager", dynamic=False)
        torch.testing.assert_close(results_and_gradient(compiled), results_and_gradient(every_call))


@pytest.mark.ranks(2)
def test_inductor_keeps_unused_and_repeated_calls_in_their_order(world, fresh_compiler):
    def step(x, group):
        results = cct.all_gather(x, group), cct.all_reduce(x, group), cct.all_reduce(x, group)
        last = cct.permute(x, group, [(0, 1), (1, 0)])
        return (last, *results[::-1]) if group.rank else (last,)

    x = torch.full((2,), world.rank + 1.0, device=device_of(world))
    with cct.process_group(world):
        last, *_ = torch.compile(step, fullgraph=True)(x, world)
        records = world.recent_calls(4)
    assert [r.collective for r in records] == ["all_gather", "all_reduce", "all_reduce", "permute"]
    assert all(record.source.startswith(__file__) for record in records)
    assert last.tolist() == [2 - world.rank] * 2


@pytest.mark.parametrize(("in_block", "ranks"), [(True, 10), (False, 4)])
def test_simulated_ranks_share_compiled_code_and_keep_their_groups(fresh_compiler, in_block, ranks):
    graphs = []

    def counting(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    step = torch.compile(lambda x, g: cct.all_gather(x, g), fullgraph=True, backend=counting)

    def on_rank(world):
        pair = world.split(color=world.rank // 2)
        x = torch.tensor([float(world.rank)], requires_grad=True)
        with cct.process_group(world) if in_block else contextlib.nullcontext():
            y = step(x, pair)
            (y * world.rank).sum().backward()
        return y.tolist(), x.grad.item()

    pairs = [[rank // 2 * 2, rank // 2 * 2 + 1] for rank in range(ranks)]
    assert cc.simulate(on_rank, ranks) == [(pair, sum(pair)) for pair in pairs]
    assert len(graphs) <= (1 if in_block else ranks)  # those that start together each compile


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiles", [False, True])
def test_process_groups_stand_for_their_groups(world, fresh_compiler, compiles):
    def step(x, alone):
        return cct.all_gather(x), cct.all_gather(x, alone)

    x = torch.tensor([world.rank + 1.0], device=device_of(world), requires_grad=True)
    step = torch.compile(step, fullgraph=True, backend="aot_eager") if compiles else step
    with cct.process_group(world):
        everyone, own = step(x, dist.new_subgroups(1)[0])
        (everyone.sum() + own.sum()).backward()
    assert (everyone.tolist(), own.tolist(), x.grad.item()) == ([1, 2], x.tolist(), 3)


def test_compiled_code_follows_the_process_group_that_it_is_given(fresh_compiler):
    step = torch.compile(cct.all_gather, fullgraph=True, backend="aot_eager")

    def on_rank(world):
        x = torch.tensor([world.rank])
        with cct.process_group(world):
            groups = None, dist.new_subgroups(world.size // 2)[0]
            return [step(x, group).tolist() for group in groups]

    for size in (2, 10):  # more ranks than Dynamo would compile for
        everyone = list(range(size))
        halves = everyone[: size // 2], everyone[size // 2 :]
        assert cc.simulate(on_rank, size) == [[everyone, half] for half in halves for _ in half]


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_the_compiler_stays_out_of_a_group_s_own_calls(fresh_compiler):
    def rank(world):
        moe = world.moe_all_to_all(num_experts=1, top_k=1, max_tokens=1, hidden=1, dtype="float32")
        x, ids = torch.ones(1, 1), torch.zeros(1, 1, dtype=int)
        got = torch.compile(moe.dispatch, backend="eager")(x, ids, x)
        norm = partial(world.all_reduce_rms_norm, moe.combine(got.tokens, got), x, x[0])
        norm()  # or Dynamo would spend seconds on checking the arguments
        return torch.compile(norm, backend="eager")()[1].item()

    assert cc.simulate(rank, 1) == [2]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused_and_does_not_give_zeros():
    def rank(world):
        with pytest.raises(cc.ArgumentError, match="x has a tangent"):
            torch.func.jvp(lambda x: cct.all_reduce(x, world), (torch.ones(2),), (torch.ones(2),))

    cc.simulate(rank, 1)


def test_a_group_that_is_made_for_inference_serves_a_backward():
    def on_rank(world):
        with torch.inference_mode(), torch.device("meta"):
            group = world.split(color=0)
        x = torch.ones(1, requires_grad=True)
        cct.all_reduce(x, group).backward()
        return x.grad.item()

    assert cc.simulate(on_rank, 2) == [2, 2]


def test_a_group_may_be_older_than_the_import_of_pytorch():
    program = """
        import collectives as cc

        with cc.init(backend="simulated") as world:
            import torch, collectives.torch as cct
            print(cct.all_reduce(torch.ones(1), world).item())
    """
    assert run_python(program).check().stdout == "1.0\n"


def test_a_backward_keeps_its_group():
    def on_rank(world):
        x = torch.ones(1, requires_grad=True)
        y = cct.all_reduce(x, world.split(color=0))
        gc.collect(1)
        y.backward()
        return x.grad.item()

    assert cc.simulate(on_rank, 2) == [2, 2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_fused_norm_takes_parameters_for_inference(world, fresh_compiler, mode, compiles):
    x, residual = (x.detach().bfloat16() for x in inputs_of_all(world))
    x = (x * (world.rank + 1)).T
    residual, weight = residual.T, torch.nn.Parameter(residual[:, 0].float())
    expected = world.all_reduce_rms_norm(x, residual, weight.detach())

    call = cct.all_reduce_rms_norm
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiles else call
    with cct.process_group(world), mode():
        results = call(x, None, residual, weight)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert not any(result.requires_grad for result in results)


@pytest.mark.ranks(2)
def test_the_fused_norm_gives_gradients_in_the_operands_types(world):
    def gradients(call, x, weight):
        operands = [each.detach().requires_grad_() for each in (x, x.flip(0), weight)]
        normed, _ = call(*operands)
        return torch.autograd.grad((normed * x).sum(), operands)

    def fused(x, residual, weight):
        return cct.all_reduce_rms_norm(x, world, residual, weight)

    def unfused(x, residual, weight):
        return rms_norm_of_sum([cct.all_reduce(x, world)], residual, weight)

    x = inputs_of_all(world)[world.rank].detach().half().view(2, 3, 3)
    found = gradients(fused, x, x[0, 0].float())
    assert [each.dtype for each in found] == [torch.float16, torch.float16, torch.float32]
    expected = gradients(unfused, x.double(), x[0, 0].double())
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01, check_dtype=False)


@pytest.mark.ranks(2)
def test_other_operators_serve_where_no_gradient_is_needed(world):
    x = torch.tensor([float(world.rank)] * 2, device=device_of(world), requires_grad=True)
    for call in (cct.all_reduce, cct.reduce_scatter):
        with pytest.raises(cc.ArgumentError, match="op='max' has no gradient"):
            call(x, world, op="max")
        assert call(x.detach(), world, op="max")[0] == 1
        with torch.no_grad():
            assert call(x, world, op="min")[0] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, g: cct.all_reduce([x], g), "x is a list; pass one tensor"),
        (lambda x, g: cct.all_reduce(x), "there is no process group"),
        (lambda x, g: cct.all_reduce(x, "world"), "is not one of this rank's process groups"),
        (lambda x, g: cct.all_reduce(x, g, op=dist.ReduceOp.SUM), "op must be a string"),
        (lambda x, g: cct.all_reduce(x, g, algorithm="best"), "best"),
        (lambda x, g: cct.all_reduce_rms_norm(x, g), "residual is a NoneType"),
        (lambda x, g: cct.all_reduce_rms_norm(x, x, x, g), "in the order .*x, group, residual"),
        (lambda x, g: cct.all_reduce_rms_norm(x, g, x, x[:1]), "weight"),
        (lambda x, g: cct.all_reduce_rms_norm(x, g, x, x, eps="0"), "eps must be a number"),
        (lambda x, g: cct.all_gather(x, g, axis=1), "axis"),
        (lambda x, g: cct.all_gather(x, g, axis=0.5), "axis"),
        (lambda x, g: cct.reduce_scatter(x, g, counts=[2]), "counts has 1 entries"),
        (lambda x, g: cct.all_to_all(x, g, recv_counts=[1, 1]), "need send_counts"),
        (lambda x, g: cct.permute(x, g), "pairs"),
        (lambda x, g: cct.permute(x, g, [(0, 1, 1)]), "write each pair"),
        (lambda x, g: cct.all_gather_slice(x, g, [0, 0]), "size"),
        (lambda x, g: cct.all_reduce_rms_norm(x, g, x, x.to("meta")), "weight is on meta"),
        (lambda x, g: cct.all_reduce_rms_norm(x, g, x.to_sparse(), x), "residual is torch.sparse"),
        (lambda x, g: cct.all_reduce(x.to_sparse(), g), "x is torch.sparse"),
        (lambda x, g: cct.all_reduce_rms_norm(x, g, x, x, eps=10**400), "a float can hold"),
    ],
)
def test_bad_arguments_leave_the_group_usable(world, call, message):
    x = torch.ones(2, device=device_of(world))
    with pytest.raises(cc.ArgumentError, match=message):
        call(x, world)
    assert cct.all_reduce(x, world).tolist() == [2, 2]


@pytest.mark.ranks(2)
def test_calls_are_recorded_with_the_users_lines(world):
    x = torch.ones(2, device=device_of(world), requires_grad=True)
    y = cct.all_gather(x, world)
    y.sum().backward()
    forward, backward = (record.source for record in world.recent_calls(2))
    assert forward.endswith("y = cct.all_gather(x, world)")
    assert backward.endswith("y.sum().backward()")
