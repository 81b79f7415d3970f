"""The "flashinfer" contender: its kernels, compiled from the installed package."""

from .experts import bind_experts, load_experts_library
from .norms import bind_norm, load_norm_entry

__all__ = ["bind_experts", "bind_norm", "load_experts_library", "load_norm_entry"]
