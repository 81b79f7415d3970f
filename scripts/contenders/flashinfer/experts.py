"""Its one-sided all-to-all for experts, run by its own launchers on a workspace of ours."""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from collectives.bench.experts.operands import Exchange, ExpertSetup
from collectives_runtime.algorithms.launch_dimensions import CACHE_LINE
from collectives_runtime.errors import ArgumentError

from .build import build_experts_shim
from .sharing import load_together, shared_bytes

_MOST_RANKS = 8
_BY_RANK = "inbox", "results", "ids", "weights", "received", "flags"
_OWN = "round", "finished", "sent", "target_ranks", "target_rows"
#: So many blocks of its combine are sure to fit on a multiprocessor.
_RESIDENT_BLOCKS = 4


class _Exchange(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p * _MOST_RANKS) for name in _BY_RANK),
        *((name, ctypes.c_void_p) for name in (*_OWN, "x", "own_ids", "own_weights", "out")),
        ("stream", ctypes.c_void_p),
        ("numbers", ctypes.c_int * 7),
    )


def bind_experts(setup: ExpertSetup) -> Exchange:
    """Collective."""
    job, problem, world = setup.job, setup.problem, setup.job.world
    if world.size > _MOST_RANKS or len(set(world.hosts)) > 1 or problem.dtype.name != "bfloat16":
        raise ArgumentError(f"its shim takes bfloat16, on up to {_MOST_RANKS} ranks of one host")
    library = job.once("flashinfer experts", partial(load_together, job, load_experts_library))
    rows, choices = world.size * problem.nbytes, 4 * world.size * problem.tokens * problem.top_k
    sizes = rows, rows, choices, choices, *[CACHE_LINE] * 5, choices, choices
    starts = list(accumulate((size + -size % CACHE_LINE for size in sizes), initial=0))
    memory, bases = setup.cleanup.enter_context(shared_bytes(job, starts.pop()))
    crowd, topology = world.topology.ranks_per_gpu, world.topology
    meets_first = crowd > 1 and crowd * problem.tokens > _RESIDENT_BLOCKS * topology.multiprocessors
    shape = problem.tokens, problem.width, problem.top_k, problem.experts
    arguments = _Exchange(
        *(tuple(base + start for base in bases) for start in starts[: len(_BY_RANK)]),
        *(bases[world.rank] + start for start in starts[len(_BY_RANK) :]),
        *(array.data.ptr for array in setup.operands),
        job.device.xp.cuda.get_current_stream().ptr,
        (world.rank, world.size, *shape, meets_first),
    )

    def call(entry: Callable[[Any], bytes | None]) -> None:
        if complaint := entry(arguments):
            raise ArgumentError(f"FlashInfer refuses the call: {complaint.decode()}")

    inbox, results = (memory[start : start + rows].view(np.uint16) for start in starts[:2])
    ran = "flashinfer" + ", meeting first" * meets_first
    dispatch, combine = (partial(call, entry) for entry in (library.dispatch, library.combine))
    return Exchange(dispatch, inbox, results, combine, lambda: {"ran": ran})


def load_experts_library(architecture: int) -> Any:
    library = ctypes.CDLL(str(build_experts_shim(architecture)))
    for entry in library.dispatch, library.combine:
        entry.argtypes, entry.restype = [ctypes.POINTER(_Exchange)], ctypes.c_char_p
    return library
