"""The "mpi" contender: plain mpi4py, as a user would call it without this library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from collectives.bench.contenders.setup import (
    NEW_RESULT,
    NON_BLOCKING,
    PYTHON_FLOAT,
    RankSetup,
    allocating,
    in_pairs,
    on_a_float,
)
from collectives.bench.driver import Prepared
from collectives.bench.harness.job import Job
from collectives.bench.workloads.array_kinds import ColumnOperands
from collectives.bench.workloads.counts import received
from collectives.bench.workloads.workload import Problem
from collectives_runtime.bootstrap.mpi.startup import load_mpi
from collectives_runtime.errors import ArgumentError
from collectives_runtime.memory.interface import as_bytes
from collectives_runtime.ops.replica_groups import Groups

_LARGEST_COUNT = 2**31 - 1
_ARITHMETIC = {"sum": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX"}
_BITWISE = {"and": "BAND", "or": "BOR", "xor": "BXOR"}
_LOGICAL = {"and": "LAND", "min": "LAND", "prod": "LAND", "xor": "LXOR"}
_LOGICAL |= {"or": "LOR", "max": "LOR", "sum": "LOR"}
# Writes into the array that it is given, and by default into the slot's output.
_Call = Callable[..., object]


def communicator(job: Job, groups: Groups) -> Any:
    """Return this rank's communicator among `groups`. Every rank makes the first call."""

    def split() -> Any:
        for colour, members in enumerate(groups):
            if job.world.rank in members:
                return job.comm.Split(colour, members.index(job.world.rank))
        return job.comm.Split(load_mpi().UNDEFINED)

    return job.once(("mpi", groups), split) if groups else job.comm


def prepare_mpi(setup: RankSetup, method: str) -> Prepared:
    problem, device = setup.problem, setup.job.device
    if setup.workload.schedule.timing == "graph":
        raise ArgumentError("a graph cannot capture MPI calls")
    if problem.collective == "all_gather_slice":
        raise ArgumentError("MPI has no such call")
    if not problem.is_along_first_axis:
        raise ArgumentError("MPI splits and joins along the first axis only")
    if problem.nbytes // (problem.dtype.itemsize if problem.op else 1) > _LARGEST_COUNT:
        raise ArgumentError("not every MPI takes counts of 2^31 and more")
    comm = communicator(setup.job, setup.workload.groups)
    setup = replace(setup, operands=setup.operands.as_native())
    operands, in_place = setup.operands, setup.workload.in_place
    make = partial(_non_blocking_call if method == NON_BLOCKING else _plain_call, comm)
    ran, result = "mpi4py", operands.slots[-1].output
    calls: Sequence[_Call]
    if method == PYTHON_FLOAT:
        reduce = comm.allreduce
        if problem.op != "sum":
            reduce = partial(reduce, op=_operator(problem))
        calls = [on_a_float(reduce, slot) for slot in operands.slots]
    elif device.xp is np and not isinstance(operands, ColumnOperands):
        calls = [make(p, slot.input, slot.output, in_place) for p, slot in setup.turns()]
    else:
        ran += " through a buffer" if device.xp is np else " through host memory"
        calls = _through_buffers(setup, make)
    if method == NEW_RESULT:
        like = _flat(problem, result)
        allocate = operands.library.allocator(like.shape, like.dtype)
        calls, result = [allocating(call, allocate) for call in calls], None
    return setup.prepared(calls, result, lambda: {"ran": ran})


def _through_buffers(setup: RankSetup, make: Callable[..., _Call]) -> list[_Call]:
    """Columns and a GPU's arrays are copied through dense arrays on the host."""
    problem, device = setup.problem, setup.job.device
    if device.xp is not np and isinstance(setup.operands, ColumnOperands):
        raise ArgumentError("MPI is compared on columns on CPUs only")
    x, y = np.empty(problem.shape, problem.dtype), np.empty(problem.result_shape, problem.dtype)
    has_input, has_result = problem.roles(setup.group.rank)
    arrived = _flat(problem, y)

    def packing(source: Any, on_host: _Call, out: Any) -> _Call:
        def call() -> None:
            if has_input:
                x[:] = source
            on_host()
            if has_result:
                out[:] = y

        return call

    def staging(source: Any, on_host: _Call, output: Any) -> _Call:
        target = _flat(problem, output)

        def call(out: Any = target) -> None:
            if has_input:
                source.get(out=x)
            on_host()
            if has_result:
                device.upload(out, arrived)

        return call

    wrap = packing if device.xp is np else staging
    return [wrap(s.input, make(p, x, y, in_place=False), s.output) for p, s in setup.turns()]


def _flat(problem: Problem, array: Any) -> Any:
    """What is only moved travels as bytes, since MPI lacks some types."""
    return array.reshape(-1) if problem.op else as_bytes(array)


def _operator(problem: Problem) -> Any:
    dtype, op = problem.dtype, problem.op
    names = _LOGICAL if dtype.kind == "b" else _ARITHMETIC | _BITWISE
    # 16-bit floats are optional in MPI, and missing from many builds.
    if op not in names or (dtype.kind not in "biu" and dtype.itemsize < 4):
        raise ArgumentError(f"MPI has no portable {op} of {dtype}")
    return getattr(load_mpi(), names[op])


def _plain_call(comm: Any, problem: Problem, x: Any, y: Any, in_place: bool) -> _Call:
    x, y = _flat(problem, x), _flat(problem, y)
    source = load_mpi().IN_PLACE if in_place else x
    op, root = _operator(problem) if problem.op else None, problem.root
    if problem.spec.is_uneven:
        return _uneven_call(comm, problem, x, y)
    match problem.collective:
        case "all_reduce":
            return lambda out=y: comm.Allreduce(source, out, op)
        case "reduce" if comm.rank == root:
            return lambda out=y: comm.Reduce(source, out, op, root)
        case "reduce":
            return lambda out=y: comm.Reduce(x, None, op, root)
        case "scan":
            return lambda out=y: comm.Scan(source, out, op)
        case "gather" if comm.rank == root:
            return lambda out=y: comm.Gather(source, out, root)
        case "gather":
            return lambda out=y: comm.Gather(x, None, root)
        case "scatter" if in_place and comm.rank == root:
            return lambda out=y: comm.Scatter(x, source, root)
        case "scatter":
            return lambda out=y: comm.Scatter(x, out, root)
        case "barrier":
            return lambda out=y: comm.Barrier()
        case "send" | "round_trip":
            return in_pairs(problem.collective, comm.Send, comm.Recv, x, y, comm.rank)
        case "sendrecv":
            ring = [(position, (position + 1) % comm.size) for position in range(comm.size)]
            return _permute(comm, ring, x, y, in_place)
        case "reduce_scatter":
            if in_place:
                raise ArgumentError("MPI's in-place form leaves the result elsewhere than NCCL's")
            return lambda out=y: comm.Reduce_scatter_block(x, out, op)
        case "all_gather":
            return lambda out=y: comm.Allgather(source, out)
        case "all_to_all":
            return lambda out=y: comm.Alltoall(source, out)
        case "broadcast" if in_place or comm.rank != root:
            return lambda out=y: comm.Bcast(out, root)
        case "broadcast":
            return _broadcast_from_here(comm, x, y)
        case _:
            return _permute(comm, problem.options["pairs"], x, y, in_place)


def _non_blocking_call(comm: Any, problem: Problem, x: Any, y: Any, in_place: bool) -> _Call:
    if problem.collective != "sendrecv" or in_place:
        raise ArgumentError("MPI's non-blocking calls are compared on sendrecv, out of place")
    x, y, wait_all = _flat(problem, x), _flat(problem, y), load_mpi().Request.Waitall
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    return lambda out=y: wait_all([comm.Irecv(out, left), comm.Isend(x, right)])


def _uneven_call(comm: Any, problem: Problem, x: np.ndarray, y: np.ndarray) -> _Call:
    row = math.prod(problem.shape[1:]) * problem.dtype.itemsize // x.itemsize

    def lengths(rows: Sequence[int]) -> list[int]:
        return [row * count for count in rows]

    if routes := problem.routes:
        sent, due = lengths(routes[comm.rank]), lengths(received(routes, comm.rank))
        if "send_counts" in problem.options and "recv_counts" not in problem.options:
            return _exchanging_counts(comm, x, np.array(sent), y)
        return lambda out=y: comm.Alltoallv([x, sent], [out, due])
    counts, root = lengths(problem.options["counts"]), problem.root
    match problem.collective:
        case "all_gather":
            return lambda out=y: comm.Allgatherv(x, [out, counts])
        case "gather":
            return lambda out=y: comm.Gatherv(x, [out, counts], root)
        case "scatter":
            return lambda out=y: comm.Scatterv([x, counts], out, root)
        case _:
            op = _operator(problem)
            return lambda out=y: comm.Reduce_scatter(x, out, counts, op)


def _exchanging_counts(comm: Any, x: np.ndarray, sent: np.ndarray, y: np.ndarray) -> _Call:
    due = np.empty_like(sent)

    def call(out: np.ndarray = y) -> None:
        comm.Alltoall(sent, due)
        comm.Alltoallv([x, sent], [out[: due.sum()], due])

    return call


def _broadcast_from_here(comm: Any, x: np.ndarray, y: np.ndarray) -> _Call:
    root = comm.rank

    def send_and_copy(out: np.ndarray = y) -> None:
        comm.Bcast(x, root)
        np.copyto(out, x)

    return send_and_copy


def _permute(comm: Any, pairs: Any, x: np.ndarray, y: np.ndarray, in_place: bool) -> _Call:
    nobody = load_mpi().PROC_NULL
    target = dict(pairs).get(comm.rank, nobody)
    source = {to: origin for origin, to in pairs}.get(comm.rank, nobody)

    def exchange(out: np.ndarray = y) -> None:
        if in_place:
            comm.Sendrecv_replace(out, target, source=source)
        else:
            comm.Sendrecv(x, target, recvbuf=out, source=source)
        if source == nobody:
            out.fill(0)

    return exchange
