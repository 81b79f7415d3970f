"""The "dist-" contenders: the calls of torch.distributed, on our back end, on Gloo and on NCCL."""

from collections.abc import Callable
from functools import partial
from typing import Any

from collectives.bench.contenders.setup import NEW_RESULT, RankSetup
from collectives.bench.driver import Prepared
from collectives.bench.harness.arrays import TorchTensors, torch_tensors
from collectives.bench.harness.devices import Action
from collectives.bench.harness.process_groups import process_group
from collectives.bench.workloads.operands import Slot
from collectives.bench.workloads.workload import Problem
from collectives_runtime.errors import ArgumentError

_IN_PLACE = ("all_reduce", "broadcast")
#: Each function's name, and then the name that it has in PyTorch 2.11.
_FUNCTIONS = {
    "all_reduce": ("all_reduce",),
    "broadcast": ("broadcast",),
    "all_gather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce_scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "all_to_all": ("all_to_all_single",),
}
# What all three back ends have.
_OPERATORS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64")


def prepare_distributed(setup: RankSetup, method: str, backend: str) -> Prepared:
    _check_supported(setup, method)
    problem, operands = setup.problem, setup.operands
    group = process_group(setup.job, backend)
    distributed = torch_tensors(setup.job).torch.distributed
    name = next(name for name in _FUNCTIONS[problem.collective] if hasattr(distributed, name))
    op = getattr(distributed.ReduceOp, _OPERATORS[problem.op]) if problem.op else None
    calls = [_call(getattr(distributed, name), problem, s, op, group) for s in operands.slots]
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
        case _:
            return lambda: function(y, x, group=group)


def _check_supported(setup: RankSetup, method: str) -> None:
    problem, workload = setup.problem, setup.workload
    if workload.groups:
        raise ArgumentError("torch.distributed is compared on the whole job")
    if problem.collective not in _FUNCTIONS or problem.spec.is_uneven:
        raise ArgumentError(
            f"torch.distributed is compared on {', '.join(_FUNCTIONS)}, with even counts"
        )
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
