"""The sizes of the models that are trained. Reading a file needs these, and no PyTorch."""

from dataclasses import dataclass

import numpy as np

PARALLELISMS = ("ddp", "fsdp2", "hsdp", "tensor", "pipeline", "experts")
#: A block's hidden width, over its outer one.
EXPANSION = 4
MICROBATCHES = 8
#: Of HSDP.
REPLICAS = 2
#: Of the language model.
VOCABULARY, HEAD_WIDTH = 1024, 32


@dataclass(frozen=True)
class MlpShape:
    """A stack of MLP blocks, and the way in which it is spread over the ranks."""

    parallelism: str
    layers: int
    width: int
    tokens: int
    dtype: np.dtype

    @property
    def label(self) -> str:
        return self.parallelism

    @property
    def blocks(self) -> str:
        return f"{self.layers}x{self.width}"

    @property
    def weight_bytes(self) -> int:
        return self.layers * 2 * EXPANSION * self.width**2 * self.dtype.itemsize

    @property
    def activation_bytes(self) -> int:
        return self.layers * 2 * EXPANSION * self.width * self.tokens * self.dtype.itemsize

    def obstacle(self, ranks: int) -> str | None:
        """Why it cannot be spread over so many ranks."""
        if ranks == 1:
            return "it needs 2 ranks or more"
        if self.parallelism == "hsdp" and (ranks % REPLICAS or ranks == REPLICAS):
            return "it needs an even number of ranks, from 4"
        if self.parallelism == "pipeline" and (self.layers % ranks or ranks > MICROBATCHES):
            return f"it needs at most {MICROBATCHES} ranks, with as many layers for each"
        if self.parallelism == "pipeline" and self.tokens % MICROBATCHES:
            return f"it needs a multiple of {MICROBATCHES} tokens"
        return None


@dataclass(frozen=True)
class TransformerShape:
    layers: int
    width: int
    #: Each rank has `batch` sequences of `tokens`.
    batch: int
    tokens: int
    dtype = np.dtype("float32")

    @property
    def label(self) -> str:
        return f"{self.layers}x{self.width}, {self.batch}x{self.tokens} tokens"

    @property
    def least_bytes(self) -> int:
        """A lower bound for training in float32: the blocks' matrices, gradients and inputs."""
        matrices, inputs = 12 * self.width**2, 8 * self.width * self.batch * self.tokens
        return 4 * self.layers * (2 * matrices + inputs)
