"""The ways to take tokens to their experts and back, by the name that `algorithm` gives them.

In the layout "rank" a copy that doubles every row stands for the experts. In the layout "expert"
nothing does, since the contenders' arrays differ in their rows. It is timed on tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.bench.contenders.library import describe_last_call, in_turn
from collectives.bench.contenders.shims import load_shim
from collectives.bench.driver import Contender, Prepared
from collectives.bench.experts.operands import Exchange, ExpertOperands, ExpertSetup
from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.process_groups import TORCH_BACKENDS, process_group
from collectives.bench.norms.local_kernels import local_kernels
from collectives_runtime.errors import ArgumentError
from collectives_runtime.memory.tensors import lend_to_torch


def _ours(setup: ExpertSetup, algorithm: str) -> Prepared:
    world, problem = setup.job.world, setup.problem
    moe = world.moe_all_to_all(
        num_experts=problem.experts,
        top_k=problem.top_k,
        max_tokens=problem.tokens,
        hidden=problem.width,
        dtype=problem.dtype,
        layout=problem.layout,
        algorithm=algorithm,
    )
    setup.cleanup.enter_context(moe)
    *inputs, out = _as_tensors(setup) if problem.layout == "expert" else setup.operands
    got, describe = moe.dispatch(*inputs), partial(describe_last_call, world)

    def dispatch() -> None:
        nonlocal got
        got = moe.dispatch(*inputs)

    if problem.layout == "expert":
        layer = in_turn(dispatch, lambda: moe.combine(got.tokens, got, out))
        return setup.prepared(layer, setup.total_weights, describe)
    exchange = Exchange(
        dispatch, got.tokens, got.results, lambda: moe.combine(got.results, got, out), describe
    )
    return _around_a_copy(setup, exchange, setup.destinations)


def _all_gather(setup: ExpertSetup) -> Prepared:
    """Every token goes to every rank. Its ids and weights would come on top."""
    world, (x, *_, out) = setup.job.world, setup.operands
    inbox, results = (world.empty((world.size * len(x), x.shape[1]), x.dtype) for _ in range(2))
    for array in inbox, results:
        setup.cleanup.callback(world.free, array)
    gather = partial(world.all_gather, x, out=inbox)
    scatter = partial(world.reduce_scatter, results, out=out)
    exchange = Exchange(gather, inbox, results, scatter, partial(describe_last_call, world))
    return _around_a_copy(setup, exchange, world.size)


def _flashinfer(setup: ExpertSetup) -> Prepared:
    if setup.job.world.backend != "cuda":
        raise ArgumentError("FlashInfer needs GPUs")
    return _around_a_copy(setup, load_shim("flashinfer").bind_experts(setup), setup.destinations)


def _around_a_copy(setup: ExpertSetup, exchange: Exchange, copies: Any) -> Prepared:
    if setup.problem.layout != "rank":
        raise ArgumentError("it has only the layout 'rank'")
    kernels = local_kernels(setup.job, setup.problem.dtype)
    experts = kernels.write_doubled(exchange.inbox, exchange.results)
    layer = in_turn(exchange.dispatch, in_turn(experts, exchange.combine))
    return setup.prepared(layer, 2 * copies, exchange.describe)


def _sorting(backend: str, setup: ExpertSetup) -> Prepared:
    """As a PyTorch layer does it: a row for each choice, sorted on both sides of the wire."""
    if setup.problem.layout != "expert":
        raise ArgumentError("it has only the layout 'expert'")
    job, problem, size = setup.job, setup.problem, setup.job.world.size
    group, torch = process_group(job, backend), torch_tensors(job).torch
    x, ids, weights, out = _as_tensors(setup)
    local_experts = torch.arange(problem.experts, device=x.device) % (problem.experts // size)

    def swapped(rows: Any, sent: list[int], due: list[int]) -> Any:
        received = rows.new_empty((sum(due), *rows.shape[1:]))
        torch.distributed.all_to_all_single(received, rows, due, sent, group)
        return received

    def layer() -> None:
        order, even = ids.flatten().argsort(stable=True), [problem.experts // size] * size
        counts = ids.flatten().bincount(minlength=problem.experts)
        theirs = swapped(counts, even, even)
        sent, due = torch.stack([counts, theirs]).view(2, size, -1).sum(2).tolist()
        by_expert = local_experts.repeat_interleave(theirs, output_size=sum(due)).argsort(
            stable=True
        )
        tokens = swapped(x[order // problem.top_k], sent, due)[by_expert]
        returned = swapped(torch.empty_like(tokens).index_copy_(0, by_expert, tokens), due, sent)
        rows = torch.empty_like(returned).index_copy_(0, order, returned).view(*ids.shape, -1)
        torch.bmm(weights.to(x.dtype)[:, None], rows, out=out[:, None])

    return setup.prepared(layer, setup.total_weights, lambda: {"ran": f"sorting, on {backend}"})


def _as_tensors(setup: ExpertSetup) -> ExpertOperands:
    torch = torch_tensors(setup.job).torch
    return ExpertOperands(*(lend_to_torch(a, getattr(torch, a.dtype.name)) for a in setup.operands))


#: Any other name is an `algorithm` of `moe_all_to_all`.
NAMED: dict[str, Callable[[ExpertSetup], Prepared]] = {
    "all-gather": _all_gather,
    "flashinfer": _flashinfer,
    **{name: partial(_sorting, backend) for name, backend in TORCH_BACKENDS.items()},
}


def contender_named(setup: ExpertSetup, algorithm: str) -> Contender:
    prepare = NAMED.get(algorithm, partial(_ours, algorithm=algorithm))
    return Contender(algorithm, partial(prepare, setup))
