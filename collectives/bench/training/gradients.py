"""The check of a training step."""

from torch import Tensor, bfloat16, float32, nn
from torch.distributed.tensor import DTensor

# Of a parameter's largest gradient. Back ends add in different orders, and round differently.
_TOLERANCES = {float32: 1e-3, bfloat16: 1 / 16}


def count_wrong(model: nn.Module, reference: nn.Module) -> int:
    """Count the elements of this rank's latest gradients that differ from the reference's."""
    return sum(
        int((~((ours - right).abs() <= _TOLERANCES[right.dtype] * right.abs().max())).sum())
        for ours, right in zip(_gradients(model), _gradients(reference), strict=True)
        if right.numel()
    )


def _gradients(model: nn.Module) -> list[Tensor]:
    gradients = (each.grad for each in model.parameters() if each.grad is not None)
    return [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
