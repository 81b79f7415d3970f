"""PyTorch on collectives: the back end of torch.distributed, and calls that have gradients."""

from collectives.torch_plugin import register

from .creation import group_of
from .default_group import process_group
from .experts import combine, dispatch
from .functional import (
    all_gather,
    all_gather_slice,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    permute,
    reduce_scatter,
)

__all__ = [
    "all_gather",
    "all_gather_slice",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "combine",
    "dispatch",
    "group_of",
    "permute",
    "process_group",
    "reduce_scatter",
]

register()  # for a checkout that is on the path, but not installed
