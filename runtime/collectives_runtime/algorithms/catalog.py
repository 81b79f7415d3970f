"""The names that `algorithm=` takes, and a record for each of our GPU kernels."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from collectives_runtime.arguments import one_of
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import OpSpec
from collectives_runtime.ops.specs import AllReduce
from collectives_runtime.ops.transfers import PointToPoint, SendsAndRecvs

#: Bytes that a thread moves at once.
PACKET = 16
WARP = 32
MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """All that planning and launching know of one of our GPU algorithms."""

    name: str
    serves: Callable[[OpSpec], bool]
    #: Its files in `kernels/sources`, for a call that reduces and for one that only moves data.
    reducing_source: str = ""
    moving_source: str = ""
    #: Whether it uses barriers, and can work on peers' mapped arrays. The others push.
    shakes_hands: bool = False
    #: Whether each rank reduces one slice of a total, and hands it to the others.
    slices: bool = False
    #: Whether it reads its pieces from a table, so that one plan serves all counts.
    is_ragged: bool = False
    #: Whether it takes a bucket's arrays where they lie, if the call also `has_one_total`.
    takes_members: bool = False
    #: Whether a reduction compares the ranks' calls.
    is_checked: bool = True
    fewest_threads: int = 256
    #: From so many bytes of input on one GPU, a reduction gains if its results pass through the L2
    #: cache, and then if its input does too. Pushes keep their slots there.
    streams_from: float = math.inf
    streams_input_from: float = math.inf


ONE_SHOT = Kernel(
    name="one-shot",
    serves=lambda spec: not spec.is_uneven,
    reducing_source="one_shot",
    moving_source="move_push",
    takes_members=True,
    streams_from=2 << 20,
)
TWO_SHOT_PUSH = Kernel(
    name="two-shot-push",
    serves=lambda spec: spec.has_one_total,
    reducing_source="two_shot_push",
    slices=True,
    fewest_threads=128,
    streams_from=6 << 20,
    streams_input_from=12 << 20,
)
TWO_SHOT = Kernel(
    name="two-shot",
    serves=lambda spec: spec.has_one_total,
    reducing_source="two_shot",
    shakes_hands=True,
    slices=True,
    streams_from=20 << 20,
    streams_input_from=32 << 20,
)
PULL = replace(
    TWO_SHOT,
    name="pull",
    serves=lambda spec: not (spec.has_one_total or spec.is_uneven),
    moving_source="move_pull",
    slices=False,
)
RAGGED = Kernel(
    name="ragged",
    serves=lambda spec: spec.is_uneven and not spec.routes_tokens,
    moving_source="ragged",
    is_ragged=True,
)
TOKEN_PUSH = Kernel(
    name="token-push", serves=lambda spec: spec.routes_tokens, moving_source="tokens_push"
)
#: Its combine is that of the push.
TOKEN_POST = replace(TOKEN_PUSH, name="token-post")
TOKEN_DIRECT = replace(
    TOKEN_PUSH, name="token-direct", moving_source="tokens_direct", shakes_hands=True
)
UNCHECKED = replace(
    ONE_SHOT,
    name="unchecked",
    serves=lambda spec: type(spec) is AllReduce,
    takes_members=False,
    is_checked=False,
)
TOKEN_KERNELS = TOKEN_PUSH, TOKEN_POST, TOKEN_DIRECT
_KERNELS = ONE_SHOT, TWO_SHOT_PUSH, TWO_SHOT, PULL, RAGGED, *TOKEN_KERNELS, UNCHECKED
#: By name, from the smallest messages to the largest.
CATALOG = {kernel.name: kernel for kernel in _KERNELS}

HOST_ALGORITHMS = ("mpi", "shared-memory")
#: They pick one of our GPU kernels in another way than "auto" does.
_RULES = ("fixed-8x512", "xla")
#: The names that ask for our GPU kernels, and those that NCCL may serve.
KERNEL_ALGORITHMS = ("auto", *CATALOG, *_RULES)
NCCL_ALGORITHMS = ("auto", "nccl", "xla")
#: Sends and recvs between the GPUs of one host.
PEER_MEMORY = "peer-memory"
ALGORITHMS = frozenset((*KERNEL_ALGORITHMS, *NCCL_ALGORITHMS, *HOST_ALGORITHMS, PEER_MEMORY))


@dataclass(frozen=True)
class LaunchDimensions:
    """An algorithm and its grid. `blocks` and `threads` are None unless it is one of our GPU
    kernels."""

    algorithm: str
    blocks: int | None = None
    threads: int | None = None

    @property
    def kernel(self) -> Kernel | None:
        """None for a transport."""
        return CATALOG.get(self.algorithm)


def kernels_for(spec: OpSpec) -> list[Kernel]:
    """Those that may be chosen for a kind of call, from the smallest messages to the largest."""
    return [kernel for kernel in CATALOG.values() if kernel.is_checked and kernel.serves(spec)]


def parse_algorithm(text: Any, spec: OpSpec) -> LaunchDimensions:
    """Read a name, or a kernel with its grid pinned, such as "two-shot@16x256"."""
    if isinstance(spec, PointToPoint | SendsAndRecvs):
        names = ("auto", "nccl", *HOST_ALGORITHMS, PEER_MEMORY)
        return LaunchDimensions(one_of(text, names, "algorithm"))
    kernels = [kernel.name for kernel in CATALOG.values() if kernel.serves(spec)]
    if RAGGED.serves(spec):  # also what the call takes without its counts
        kernels += ONE_SHOT.name, PULL.name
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
