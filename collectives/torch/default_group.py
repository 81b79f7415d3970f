"""One of our worlds as PyTorch's default process group."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator

import torch.distributed as dist

from collectives.api.group import Group, is_usable
from collectives.torch_plugin import NAME
from collectives_runtime.bootstrap.threads import RankThread
from collectives_runtime.bootstrap.turns import Turns
from collectives_runtime.errors import ArgumentError

from .rank_state import Generators, own_process_groups
from .releases import IS_BEFORE_2_14


@contextlib.contextmanager
def process_group(world: Group) -> Iterator[dist.ProcessGroup]:
    """Make `world` the default process group inside the block. Collective, at both ends.

    The end destroys all process groups, and leaves `world` open. Inside, simulated ranks run one
    at a time, each with its own state of PyTorch's, Python's and NumPy's global generators.
    """
    if not isinstance(world, Group):
        raise ArgumentError(f"process_group takes a cc.Group, not {world!r}")
    if dist.is_initialized():
        raise ArgumentError(
            "there is a default process group already; leave the outer block, or call "
            "dist.destroy_process_group() first"
        )
    turns = _turns_of(world)
    world.barrier()  # after which no simulated rank still seeds the generators that all share
    with _as_a_process(world, turns) if turns else contextlib.nullcontext(), _as_default(world):
        assert dist.group.WORLD
        yield dist.group.WORLD
        _meet_unless_failed(world)  # a rank that has skipped a call has its mismatch here


def _turns_of(world: Group) -> Turns | None:
    """None for a rank that has its process to itself."""
    thread = threading.current_thread()
    if isinstance(thread, RankThread):
        return thread.turns
    if world.backend == "simulated" and world.size > 1:
        raise ArgumentError("enter process_group in the simulated rank's own thread")
    return None


@contextlib.contextmanager
def _as_a_process(world: Group, turns: Turns) -> Iterator[None]:
    generators = Generators()
    with own_process_groups(), turns.taking(generators.swap):
        yield
        if world.rank == 0:
            generators.bequeath()
    _meet_unless_failed(world)  # so that no rank uses the generators while another swaps them


@contextlib.contextmanager
def _as_default(world: Group) -> Iterator[None]:
    hook = sys.excepthook
    # A `Backend` is taken to serve all devices that its name does, and objects would go by CPU.
    name = f"cuda:{NAME}" if world.backend == "cuda" and not IS_BEFORE_2_14 else NAME
    dist.init_process_group(
        name, store=dist.HashStore(), rank=world.rank, world_size=world.size, pg_options=world
    )
    sys.excepthook = hook  # which PyTorch wraps each time, and never unwraps
    try:
        yield
        _destroy_groups()
    except BaseException:
        _destroy_groups()  # while an exception is handled, they wait for no other rank
        raise


def _destroy_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    if "torch.distributed.tensor" in sys.modules:
        # DTensor would give results on a later, equal mesh the groups that are gone.
        importlib.import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()


def _meet_unless_failed(world: Group) -> None:
    if is_usable(world):
        world.barrier()
