"""The "bare-nccl" and "nccl-window" contenders: NCCL, as a user would call it from CuPy."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from collectives.bench.contenders import nccl_extras
from collectives.bench.contenders.setup import (
    NEW_RESULT,
    RankSetup,
    allocating,
    in_pairs,
)
from collectives.bench.driver import Prepared
from collectives.bench.harness.arrays import NativeArrays
from collectives.bench.harness.job import Job
from collectives.bench.workloads.operands import Operands, Slot
from collectives.bench.workloads.workload import MESSAGES, Problem
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.replica_groups import Groups

_FUNCTIONS = {
    "all_reduce": "allReduce",
    "reduce": "reduce",
    "reduce_scatter": "reduceScatter",
    "all_gather": "allGather",
    "broadcast": "broadcast",
}
# Enough for the usual sizes, so that one window serves a whole run.
_LEAST_WINDOW = 256 << 20


def communicator(job: Job, groups: Groups) -> Any:
    """Return this rank's NCCL communicator among `groups`. Every rank makes the first call."""
    if job.world.backend != "cuda":
        return None
    return job.once(("nccl", groups), lambda: job.cleanup.enter_context(_connected(job, groups)))


@contextmanager
def _connected(job: Job, groups: Groups) -> Iterator[Any]:
    from cupy.cuda import nccl

    rank = job.world.rank
    members = next((group for group in groups or [range(job.world.size)] if rank in group), None)
    ids = job.gather(nccl.get_unique_id() if members and rank == members[0] else None)
    if members is None:
        yield None
        return
    comm = nccl.NcclCommunicator(len(members), ids[members[0]], members.index(rank))
    try:
        yield comm
    except BaseException:
        # Peers may be gone, so nothing here may wait, and even an abort can.
        threading.Thread(target=comm.abort, daemon=True).start()
        raise
    job.device.synchronize()
    comm.destroy()


def prepare_nccl(setup: RankSetup, method: str) -> Prepared:
    _check_supported(setup)
    return _on_operands(setup, method, nccl_extras.release())


def prepare_nccl_window(setup: RankSetup, method: str) -> Prepared:
    """The same calls on memory of NCCL's own, on which it runs its symmetric kernels."""
    _check_supported(setup)
    job, layout = setup.job, replace(setup.operands.layout, margins=False)
    if setup.workload.groups:
        raise ArgumentError("NCCL's windows are compared on the whole job")
    if job.nccl_uses_loopback:
        raise ArgumentError("NCCL has no windows over loopback")
    nbytes = window_bytes(layout.nbytes)
    register = partial(nccl_extras.symmetric_window, job, communicator(job, ()), nbytes)
    window = job.once(("nccl window", nbytes), lambda: job.cleanup.enter_context(register()))
    operands = Operands(job.device, layout, window, setup.group, NativeArrays(job.device.xp))
    ran = f"{nccl_extras.release()} in a symmetric window"
    return _on_operands(replace(setup, operands=operands), method, ran)


def window_bytes(needed: int) -> int:
    """A power of two, so that rising sizes make few windows."""
    return max(_LEAST_WINDOW, 1 << (needed - 1).bit_length())


def _check_supported(setup: RankSetup) -> None:
    problem = setup.problem
    if setup.job.world.backend != "cuda":
        raise ArgumentError("NCCL needs GPUs")
    if problem.collective not in (*_FUNCTIONS, "all_to_all", *MESSAGES):
        raise ArgumentError(f"cupy.cuda.nccl has no {problem.collective}")
    if problem.spec.is_uneven:
        raise ArgumentError("cupy.cuda.nccl has no counts")
    if problem.collective not in _FUNCTIONS and setup.workload.in_place:
        raise ArgumentError("NCCL does not send and receive in place")
    if not problem.is_along_first_axis:
        raise ArgumentError("NCCL splits and joins along the first axis only")


def _on_operands(setup: RankSetup, method: str, ran: str) -> Prepared:
    job, problem, operands = setup.job, setup.problem, setup.operands
    arguments = _arguments(problem)
    comm, stream = communicator(job, setup.workload.groups), job.device.xp.cuda.get_current_stream
    if problem.collective in MESSAGES:
        calls = [_bare_transfer(comm, setup, slot, arguments, stream) for slot in operands.slots]
    else:
        name = _FUNCTIONS.get(problem.collective)
        function = getattr(comm, name) if name else nccl_extras.all_to_all(comm)
        calls = [_bare_call(function, slot, arguments, stream) for slot in operands.slots]
    result = operands.slots[-1].output
    if method == NEW_RESULT:
        allocate = operands.library.allocator(problem.result_shape, problem.dtype)
        calls, result = [allocating(call, allocate) for call in calls], None
    return setup.prepared(calls, result, lambda: {"ran": ran})


def _arguments(problem: Problem) -> tuple[int, ...]:
    """What NCCL takes between the buffers and the stream: count, type, operator and root."""
    from cupy.cuda import nccl

    arguments = [problem.count]
    for name in filter(None, (problem.dtype.name, problem.op)):
        if (code := getattr(nccl, f"NCCL_{name.upper()}", None)) is None:
            raise ArgumentError(f"cupy.cuda.nccl has no {name!r}")
        arguments.append(code)
    return tuple(arguments) if problem.root is None else (*arguments, problem.root)


def _bare_call(
    function: Callable[..., None], slot: Slot, arguments: tuple[int, ...], stream: Callable[[], Any]
) -> Callable[..., object]:
    """Read the addresses and the stream in each call, as any function that takes arrays must."""
    x, y = slot.input, slot.output
    if hasattr(x, "data_ptr"):
        return lambda out=y: function(x.data_ptr(), out.data_ptr(), *arguments, stream().ptr)
    return lambda out=y: function(x.data.ptr, out.data.ptr, *arguments, stream().ptr)


def _bare_transfer(
    comm: Any, setup: RankSetup, slot: Slot, arguments: tuple[int, ...], stream: Callable[[], Any]
) -> Callable[..., object]:
    from cupy.cuda import nccl

    x, y, position, ranks = slot.input, slot.output, setup.group.rank, setup.problem.ranks

    def on_arrays(function: Callable[..., None]) -> Callable[[Any, int], None]:
        if hasattr(x, "data_ptr"):
            return lambda array, peer: function(array.data_ptr(), *arguments, peer, stream().ptr)
        return lambda array, peer: function(array.data.ptr, *arguments, peer, stream().ptr)

    send, recv = on_arrays(comm.send), on_arrays(comm.recv)

    def shift(out: Any = y) -> None:
        nccl.groupStart()
        send(x, (position + 1) % ranks)
        recv(out, (position - 1) % ranks)
        nccl.groupEnd()

    collective = setup.problem.collective
    return shift if collective == "sendrecv" else in_pairs(collective, send, recv, x, y, position)
