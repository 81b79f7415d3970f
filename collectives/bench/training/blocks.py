"""A transformer's MLP block: whole, cut up as in Megatron, and as one expert on each rank."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd

from collectives.bench.training.shapes import EXPANSION


class MlpBlock(nn.Module):
    def __init__(self, width: int, shards: int = 1) -> None:
        super().__init__()
        hidden = max(1, EXPANSION * width // shards)
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x))


class TensorParallelBlock(MlpBlock):
    def __init__(self, width: int, group: dist.ProcessGroup) -> None:
        super().__init__(width, group.size())
        self._group = group

    def forward(self, x: Tensor) -> Tensor:
        partial = self.mlp(_SumInBackward.apply(self.norm(x), self._group))
        return x + _SumInForward.apply(partial, self._group)


class _SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        total = x.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.contiguous()
        dist.all_reduce(gradient, group=context.group)
        return gradient, None


class ExpertBlock(MlpBlock):
    """It routes the tokens at random. Without a group they are sorted, and stay."""

    def __init__(
        self, width: int, ranks: int, group: dist.ProcessGroup | None, random: torch.Generator
    ) -> None:
        super().__init__(width)
        self._ranks, self._group, self._random = ranks, group, random

    def forward(self, x: Tensor) -> Tensor:
        experts = torch.randint(self._ranks, (len(x),), generator=self._random, device=x.device)
        order, counts = experts.argsort(stable=True), experts.bincount(minlength=self._ranks)
        if self._group is None:
            return super().forward(x[order])[order.argsort()]
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self._group)
        sent, received = counts.tolist(), arriving.tolist()
        results = super().forward(all_to_all_single_autograd(x[order], received, sent, self._group))
        return all_to_all_single_autograd(results, sent, received, self._group)[order.argsort()]
