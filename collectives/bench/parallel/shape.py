"""The size of a stack of MLP blocks, and the ways to spread it. None of this needs PyTorch."""

from dataclasses import dataclass

import numpy as np

PARALLELISMS = ("ddp", "fsdp2", "hsdp", "tensor", "pipeline", "experts")
#: A block's hidden width, over its outer one.
EXPANSION = 4
MICROBATCHES = 8
#: Of HSDP.
REPLICAS = 2


@dataclass(frozen=True)
class MlpShape:
    layers: int
    width: int
    tokens: int
    dtype: np.dtype

    @property
    def label(self) -> str:
        return f"{self.layers}x{self.width}"

    @property
    def weight_bytes(self) -> int:
        return self.layers * 2 * EXPANSION * self.width**2 * self.dtype.itemsize

    @property
    def activation_bytes(self) -> int:
        return self.layers * 2 * EXPANSION * self.width * self.tokens * self.dtype.itemsize

    def obstacle(self, parallelism: str, ranks: int) -> str | None:
        """Why it cannot be spread over so many ranks in this way."""
        if ranks == 1:
            return "it needs 2 ranks or more"
        if parallelism == "hsdp" and (ranks % REPLICAS or ranks == REPLICAS):
            return "it needs an even number of ranks, from 4"
        if parallelism == "pipeline" and (self.layers % ranks or ranks > MICROBATCHES):
            return f"it needs at most {MICROBATCHES} ranks, with as many layers for each"
        if parallelism == "pipeline" and self.tokens % MICROBATCHES:
            return f"it needs a multiple of {MICROBATCHES} tokens"
        return None
