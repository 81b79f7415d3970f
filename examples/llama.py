"""One rank's share of a Llama, which decodes a token at a time. decode_llama.py runs it.

A rank holds some of each layer's heads and some of its MLP, so both blocks end in a product that
is one term of a sum over the ranks. That sum joins the residual stream, and is normalised for the
next block. An `Ending` does all this, and is the only place where ranks communicate.

Every tensor keeps its shape and address, and the position stays on the device. So a step can be
captured as a CUDA graph, and replayed for each token.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import collectives as cc

#: From (activations, the block's last matrix, residual, the next norm's weight)
#: to (the next block's input, the new residual).
Ending = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    """A whole model. Its weights have the names that Hugging Face gives them."""

    weights: Mapping[str, Tensor]
    layers: int
    kv_heads: int
    eps: float
    rotary_frequencies: Tensor

    @property
    def head_width(self) -> int:
        return 2 * len(self.rotary_frequencies)


class Layer:
    def __init__(
        self, whole: Checkpoint, index: int, group: cc.Group, tokens: Tensor, capacity: int
    ) -> None:
        def weight(name: str) -> Tensor:
            return whole.weights[f"model.layers.{index}.{name}.weight"]

        def share(*names: str, axis: int) -> Tensor:
            """This rank's part of each matrix. Joined, so that they take one product."""
            parts = [weight(name).tensor_split(group.size, axis)[group.rank] for name in names]
            return torch.cat(parts).to(tokens.device)

        self.attention_norm = weight("input_layernorm").to(tokens.device)
        self.qkv = share("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", axis=0)
        self.attention_out = share("self_attn.o_proj", axis=1)
        self.mlp_norm = weight("post_attention_layernorm").to(tokens.device)
        self.gate_and_up = share("mlp.gate_proj", "mlp.up_proj", axis=0)
        self.down = share("mlp.down_proj", axis=1)

        cache = len(tokens), whole.kv_heads // group.size, capacity, whole.head_width
        self.keys, self.values = self.qkv.new_zeros(cache), self.qkv.new_zeros(cache)

    def attend(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        batch, kv_heads, _, width = self.keys.shape
        heads = (x @ self.qkv.T).view(batch, -1, 1, width)
        qk, v = heads[:, :-kv_heads], heads[:, -kv_heads:]
        qk = torch.addcmul(qk * cos, qk.roll(width // 2, -1), sin)
        q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)

        q = q.reshape(batch * kv_heads, -1, width)  # the heads that share keys go in one product
        scores = torch.baddbmm(mask, q, self.keys.flatten(0, 1).mT, alpha=width**-0.5)
        return (scores.softmax(-1) @ self.values.flatten(0, 1)).view(batch, -1)

    def expand(self, x: Tensor) -> Tensor:
        gate, up = (x @ self.gate_and_up.T).chunk(2, -1)
        return functional.silu(gate) * up


class Llama:
    """Decodes `batch` sequences side by side, each of at most `capacity` steps."""

    def __init__(
        self, whole: Checkpoint, group: cc.Group, device: torch.device, batch: int, capacity: int
    ) -> None:
        if whole.kv_heads % group.size:
            counts = [n for n in range(1, whole.kv_heads + 1) if whole.kv_heads % n == 0]
            raise ValueError(
                f"the model's {whole.kv_heads} key-value heads do not divide among {group.size} "
                f"ranks; use a number of ranks in {counts}"
            )
        self.eps = whole.eps
        self.tokens = torch.zeros(batch, dtype=torch.int64, device=device)
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.embedding = whole.weights["model.embed_tokens.weight"].to(device)
        self.layers = [Layer(whole, i, group, self.tokens, capacity) for i in range(whole.layers)]
        self.last_norm = whole.weights["model.norm.weight"].to(device)
        self.head = whole.weights["lm_head.weight"].to(device)
        self.logits = self.head.new_empty(batch, len(self.head))

        # Tables with a row for each position.
        angles = torch.outer(torch.arange(capacity), whole.rotary_frequencies)
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(self.head)
        self.sin = torch.cat([-angles.sin(), angles.sin()], -1).to(self.head)
        self.mask = torch.full((capacity, capacity), -torch.inf).triu(1).to(self.head)

    def step(self, end: Ending) -> None:
        """Replace `tokens` by the likeliest next ones, and move `position` on."""
        rows = [table.index_select(0, self.position) for table in (self.cos, self.sin, self.mask)]
        norms = [layer.attention_norm for layer in self.layers] + [self.last_norm]

        residual = self.embedding.index_select(0, self.tokens)
        x = functional.rms_norm(residual, norms[0].shape, norms[0], self.eps)
        for layer, next_norm in zip(self.layers, norms[1:], strict=True):
            attended = layer.attend(x, self.position, *rows)
            x, residual = end(attended, layer.attention_out, residual, layer.mlp_norm)
            x, residual = end(layer.expand(x), layer.down, residual, next_norm)

        torch.mm(x, self.head.T, out=self.logits)
        torch.argmax(self.logits, -1, out=self.tokens)
        self.position += 1
