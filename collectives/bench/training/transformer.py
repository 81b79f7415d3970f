"""A small language model, and its training step."""

from collections.abc import Sequence

import torch
from torch import nn

from collectives.bench.training.shapes import HEAD_WIDTH, VOCABULARY, TransformerShape

_LEARNING_RATE = 0.01


class Transformer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, shape.width)
        self.blocks = nn.ModuleList(_block(shape.width) for _ in range(shape.layers))
        self.head = nn.Linear(shape.width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each token from those before it."""
        hidden = self.embedding(tokens[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


def _block(width: int) -> nn.Module:
    # With ReLU, a rounding error near zero would change a gradient by a whole term.
    return nn.TransformerEncoderLayer(
        width, width // HEAD_WIDTH, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
    )


class Training:
    """A model that learns the sequences of `ranks`; under DDP, if given a process group."""

    def __init__(
        self,
        shape: TransformerShape,
        device: torch.device,
        ranks: Sequence[int],
        group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        torch.manual_seed(0)
        self.model: nn.Module = Transformer(shape).to(device)
        if group is not None:
            self.model = nn.parallel.DistributedDataParallel(self.model, process_group=group)
        self._optimizer = torch.optim.SGD(self.model.parameters(), _LEARNING_RATE)
        self._batches = [_tokens(shape, rank).to(device) for rank in ranks]
        self.steps = 0

    def step(self) -> None:
        self._optimizer.zero_grad()
        for batch in self._batches:
            (self.model(batch) / len(self._batches)).backward()
        self._optimizer.step()
        self.steps += 1


def _tokens(shape: TransformerShape, rank: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(VOCABULARY, (shape.batch, shape.tokens + 1), generator=generator)
