"""The expert block of a small Mixtral, with its experts and its tokens spread over the ranks.

Its output and gradients match those of the whole block in one process. Needs transformers.
"""

import copy

import torch
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

import collectives as cc
import collectives.torch as cct

HIDDEN, TOP_K, EXPERTS_PER_RANK, MAX_TOKENS = 64, 2, 2, 24


class ShardedExperts(nn.Module):
    """Takes the place of a block's `experts`, and keeps only this rank's."""

    def __init__(self, experts, group):
        super().__init__()
        self.act_fn = experts.act_fn
        self.gate_up_proj = nn.Parameter(experts.gate_up_proj.chunk(group.size)[group.rank].clone())
        self.down_proj = nn.Parameter(experts.down_proj.chunk(group.size)[group.rank].clone())
        self.moe = group.moe_all_to_all(
            num_experts=experts.num_experts,
            top_k=TOP_K,
            max_tokens=MAX_TOKENS,
            hidden=HIDDEN,
            dtype="float32",
            layout="expert",
        )

    def forward(self, x, expert_ids, weights):
        got = cct.dispatch(x, self.moe, expert_ids, weights)
        results = torch.zeros_like(got.tokens)
        # A grouped matrix product would take these on the device, and the host would not wait.
        extents = zip(got.offsets.tolist(), got.counts.tolist(), strict=True)
        for expert, (start, count) in enumerate(extents):
            rows = slice(start, start + count)
            gate, up = (got.tokens[rows] @ self.gate_up_proj[expert].T).chunk(2, dim=-1)
            results[rows] = (self.act_fn(gate) * up) @ self.down_proj[expert].T
        return cct.combine(results, self.moe, got)


def random_block(num_experts, generator):
    config = MixtralConfig(
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_local_experts=num_experts,
        num_experts_per_tok=TOP_K,
        experts_implementation="eager",
    )
    block = MixtralSparseMoeBlock(config)
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=HIDDEN**-0.5, generator=generator)
    return block


def forward_and_backward(block, x):
    x = x.clone().requires_grad_()
    y = block(x[None])[0]
    y.square().sum().backward()
    return y, x.grad


def main(world):
    device = f"cuda:{world.xp.cuda.Device().id}" if world.backend == "cuda" else "cpu"
    generator, me = torch.Generator().manual_seed(0), world.rank
    whole = random_block(EXPERTS_PER_RANK * world.size, generator).to(device)
    counts = torch.randint(1, MAX_TOKENS, (world.size,), generator=generator).tolist()
    x = torch.randn(sum(counts), HIDDEN, generator=generator).to(device)

    block = copy.deepcopy(whole)
    block.experts = ShardedExperts(whole.experts, world)
    with block.experts.moe:
        found = forward_and_backward(block, x.split(counts)[me])
    due = [array.split(counts)[me] for array in forward_and_backward(whole, x)]

    def check(found, due):
        torch.testing.assert_close(found, due, rtol=1e-4, atol=1e-4)

    check(found, due)
    check(world.all_reduce(block.gate.weight.grad), whole.gate.weight.grad)  # all have the router
    for name, shard in block.experts.named_parameters():
        check(shard.grad, whole.experts.get_parameter(name).grad.chunk(world.size)[me])
    if me == 0:
        print(f"{world.size} {world.backend} ranks with {counts} tokens match one process")


if __name__ == "__main__":
    with cc.init() as world:
        if world.size > 1:
            main(world)
        else:
            cc.simulate(main, ranks=4)
