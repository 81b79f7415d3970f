"""Its fused all-reduce and norm, run by its own launcher on a workspace of ours."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collectives.bench.harness.devices import Action, tile
from collectives.bench.harness.job import Job
from collectives.bench.norms.operands import EPS, NormOperands
from collectives_runtime.errors import ArgumentError

from .build import build_norms_shim
from .sharing import load_together, shared_bytes


class _Variant(NamedTuple):
    one_shot: bool
    triggers_at_end: bool


_VARIANTS = {
    "one-shot": _Variant(True, True),
    "one-shot early": _Variant(True, False),
    "two-shot": _Variant(False, True),
}
_RANK_COUNTS = (2, 4, 8, 16)
_BARRIER_FLAGS = 256
_MAILBOXES = 3
# Its kernels hold a mailbox's size in an int.
_MOST_MAILBOX_BYTES = 2**31 - 2**21
_PARAMETERS: list[Any] = [*[ctypes.c_void_p] * 7, *[ctypes.c_int] * 6, ctypes.c_float]


def bind_norm(job: Job, operands: NormOperands, variant: str, capacity: int) -> Action:
    """Collective. `capacity` is the bytes of the largest input that the workspace will serve."""
    world, (rows, width), dtype = job.world, operands.x.shape, operands.x.dtype
    _check_supported(job, capacity)
    load = partial(load_norm_entry, dtype.name, world.size)
    entry = job.once(("flashinfer", dtype), partial(load_together, job, load))
    if not _VARIANTS[variant].one_shot and rows <= world.size:
        raise ArgumentError("its two-shot kernel needs more rows than ranks")
    workspace = job.once(
        ("flashinfer workspace", dtype, capacity),
        lambda: job.cleanup.enter_context(_workspace(job, dtype, capacity)),
    )
    arguments = (
        *(array.data.ptr for array in (*operands, workspace)),
        job.device.xp.cuda.get_current_stream().ptr,
        *(world.rank, world.topology.ranks_per_gpu, rows, width, *_VARIANTS[variant], EPS),
    )

    def call() -> None:
        if complaint := entry(*arguments):
            raise ArgumentError(f"FlashInfer refuses the call: {complaint.decode()}")

    return call


def load_norm_entry(dtype: str, ranks: int, architecture: int) -> Any:
    entry = ctypes.CDLL(str(build_norms_shim(dtype, ranks, architecture))).all_reduce_rms_norm
    entry.argtypes, entry.restype = _PARAMETERS, ctypes.c_char_p
    return entry


def _check_supported(job: Job, capacity: int) -> None:
    world = job.world
    if world.size not in _RANK_COUNTS or len(set(world.hosts)) > 1:
        raise ArgumentError("FlashInfer's kernels take 2, 4, 8 or 16 ranks on one host")
    if world.size * capacity > _MOST_MAILBOX_BYTES:
        raise ArgumentError("FlashInfer's workspace holds less than 2 GiB from all ranks")


@contextmanager
def _workspace(job: Job, dtype: np.dtype, capacity: int) -> Iterator[Any]:
    """Yield the table of addresses that its kernels take.

    It lists every rank's two-shot buffer, then their barrier flags, then their one-shot mailboxes,
    and last this rank's counters.
    """
    ranks = job.world.size
    mailbox_bytes = flags_start = ranks * capacity
    mailboxes_start = flags_start + ranks * _BARRIER_FLAGS * 4
    with shared_bytes(job, mailboxes_start + _MAILBOXES * mailbox_bytes) as (memory, bases):
        tile(job.device, memory[mailboxes_start:], np.array([-0.0], dtype))  # "not yet written"
        # Blocks arrived, the barrier's phase, the mailbox in use, its size, and how much to clear.
        counters = job.device.xp.asarray(np.array([0, 0, 0, mailbox_bytes, 0], np.int32))
        addresses = [base + at for at in (0, flags_start, mailboxes_start) for base in bases]
        table = job.device.xp.asarray(np.array([*addresses, counters.data.ptr], np.uint64))
        job.device.synchronize()
        job.barrier()
        yield table
