"""The "dist-" contenders: the calls of torch.distributed, on our back end, on Gloo and on NCCL."""

from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.bench.contenders.setup import NEW_RESULT, RankSetup, in_pairs
from collectives.bench.driver import Prepared
from collectives.bench.harness.arrays import TorchTensors, torch_tensors
from collectives.bench.harness.devices import Action
from collectives.bench.harness.process_groups import process_group
from collectives.bench.workloads.operands import Slot
from collectives.bench.workloads.workload import MESSAGES, Problem
from collectives_runtime.errors import ArgumentError

_IN_PLACE = ("all_reduce", "broadcast")
#: Each function's name, and then the name that it has in PyTorch 2.11.
_FUNCTIONS = {
    "all_reduce": ("all_reduce",),
    "broadcast": ("broadcast",),
    "all_gather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce_scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "all_to_all": ("all_to_all_single",),
    "send": ("send",),
    "round_trip": ("send",),
    "sendrecv": ("batch_isend_irecv",),
}
# What all three back ends have.
_OPERATORS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")


def prepare_distributed(setup: RankSetup, method: str, backend: str) -> Prepared:
    _check_supported(setup, method, backend)
    problem, operands = setup.problem, setup.operands
    group = process_group(setup.job, backend)
    distributed = torch_tensors(setup.job).torch.distributed
    name = next(name for name in _FUNCTIONS[problem.collective] if hasattr(distributed, name))
    op = getattr(distributed.ReduceOp, _OPERATORS[problem.op]) if problem.op else None
    if problem.collective in MESSAGES:
        calls = [_message(distributed, setup, slot, group) for slot in operands.slots]
    else:
        calls = [_call(getattr(distributed, name), p, slot, op, group) for p, slot in setup.turns()]
    ran = {"ran": f"dist.{name} on {distributed.get_backend(group)}"}
    return setup.prepared(calls, operands.slots[-1].output, lambda: ran)


def _call(
    function: Callable[..., Any], problem: Problem, slot: Slot, op: Any, group: Any
) -> Action:
    x, y = slot.input, slot.output
    match problem.collective:
        case "all_reduce":
            return partial(function, x, op, group)
        case "broadcast":
            return partial(function, x, problem.root, group)
        case "reduce_scatter":
            return partial(function, y, x, op, group)
        case "all_to_all" if problem.routes:
            due, sent = (list(problem.options[key]) for key in ("recv_counts", "send_counts"))
            return partial(function, y, x, due, sent, group)
        case _:
            return lambda: function(y, x, group=group)


def _message(distributed: Any, setup: RankSetup, slot: Slot, group: Any) -> Action:
    x, y, rank, ranks = slot.input, slot.output, setup.group.rank, setup.group.size
    if (collective := setup.problem.collective) != "sendrecv":
        send, recv = partial(distributed.send, group=group), partial(distributed.recv, group=group)
        return in_pairs(collective, send, recv, x, y, rank)
    right, left = (rank + 1) % ranks, (rank - 1) % ranks

    def shift() -> None:
        onwards = distributed.P2POp(distributed.isend, x, right, group)
        arriving = distributed.P2POp(distributed.irecv, y, left, group)
        for work in distributed.batch_isend_irecv([onwards, arriving]):
            work.wait()

    return shift


def _check_supported(setup: RankSetup, method: str, backend: str) -> None:
    problem, workload = setup.problem, setup.workload
    if workload.groups:
        raise ArgumentError("torch.distributed is compared on the whole job")
    if problem.collective not in _FUNCTIONS:
        raise ArgumentError(f"torch.distributed is compared on {', '.join(_FUNCTIONS)}")
    if problem.spec.is_uneven and "recv_counts" not in problem.options:
        raise ArgumentError("torch.distributed takes counts in all_to_all alone, and needs both")
    if problem.collective in MESSAGES and problem.ranks == 1:
        raise ArgumentError("torch.distributed is compared on messages to another rank")
    by_pairs = problem.collective in MESSAGES or problem.spec.is_uneven
    if by_pairs and backend == "gloo" and setup.job.world.backend == "cuda":
        raise ArgumentError("Gloo is compared on messages and uneven pieces on CPUs only")
    if problem.dtype.name not in _DTYPES:
        raise ArgumentError(f"torch.distributed is compared on {', '.join(_DTYPES)}")
    if problem.op and problem.op not in _OPERATORS:
        raise ArgumentError(f"torch.distributed is compared with {', '.join(_OPERATORS)}")
    if workload.schedule.timing == "graph":
        raise ArgumentError("torch.distributed is timed outside graphs")
    if method == NEW_RESULT:
        raise ArgumentError("torch.distributed returns no new result")
    if not isinstance(setup.operands.library, TorchTensors):
        raise ArgumentError("torch.distributed takes tensors; set `arrays: tensor`")
    if workload.in_place != (in_place := problem.collective in _IN_PLACE):
        raise ArgumentError(
            f"torch.distributed's {problem.collective} needs `in_place: {str(in_place).lower()}`"
        )
