"""The names that `algorithm=` takes."""

import re
from dataclasses import dataclass
from typing import Any

from collectives_runtime.arguments import one_of
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import OpSpec
from collectives_runtime.ops.specs import AllReduce
from collectives_runtime.ops.transfers import PointToPoint, SendsAndRecvs

HOST_ALGORITHMS = ("mpi", "shared-memory")
#: They pick one of our GPU kernels in another way than "auto" does.
_RULES = ("fixed-8x512", "xla")
#: The names that ask for our GPU kernels, and those that NCCL may serve.
_KERNELS = ("one-shot", "two-shot-push", "two-shot", "pull", "ragged", "unchecked")
KERNEL_ALGORITHMS = ("auto", *_KERNELS, *_RULES)
NCCL_ALGORITHMS = ("auto", "nccl", "xla")
#: Sends and recvs between the GPUs of one host.
PEER_MEMORY = "peer-memory"
ALGORITHMS = frozenset((*KERNEL_ALGORITHMS, *NCCL_ALGORITHMS, *HOST_ALGORITHMS, PEER_MEMORY))

#: Bytes that a thread moves at once.
PACKET = 16
WARP = 32
MAX_THREADS = 1024


@dataclass(frozen=True)
class LaunchDimensions:
    """An algorithm and its grid. `blocks` and `threads` are None unless it is one of our GPU
    kernels."""

    algorithm: str
    blocks: int | None = None
    threads: int | None = None


def kernels_for(spec: OpSpec) -> tuple[str, ...]:
    """Our GPU kernels for a kind of call, from the smallest messages to the largest."""
    if spec.is_uneven:
        return ("ragged",)
    if spec.has_one_total:
        return ("one-shot", "two-shot-push", "two-shot")
    return ("one-shot", "pull")


def shakes_hands(algorithm: str) -> bool:
    """Whether the kernel uses barriers, and can work on peers' mapped arrays. The others push."""
    return algorithm in ("two-shot", "pull")


def parse_algorithm(text: Any, spec: OpSpec) -> LaunchDimensions:
    """Read a name, or a kernel with its grid pinned, such as "two-shot@16x256"."""
    if isinstance(spec, PointToPoint | SendsAndRecvs):
        names = ("auto", "nccl", *HOST_ALGORITHMS, PEER_MEMORY)
        return LaunchDimensions(one_of(text, names, "algorithm"))
    kernels = kernels_for(spec) + ("unchecked",) * (type(spec) is AllReduce)
    kernels += ("one-shot", "pull") * spec.is_uneven  # what the call takes without its counts
    pinned = re.fullmatch(r"(.*)@(\d{1,6})x(\d{1,6})", text) if isinstance(text, str) else None
    if not pinned:
        choices = ("auto", "nccl", *HOST_ALGORITHMS, *_RULES, *kernels)
        return LaunchDimensions(one_of(text, choices, "algorithm"))
    blocks, threads = int(pinned[2]), int(pinned[3])
    if blocks < 1 or threads % WARP or not WARP <= threads <= MAX_THREADS:
        raise ArgumentError(
            f"algorithm {text!r}: use at least one block, and a multiple of {WARP} threads "
            f"up to {MAX_THREADS}"
        )
    return LaunchDimensions(one_of(pinned[1], kernels, "kernel"), blocks, threads)
