"""Our calls as a whole process group, which is all that Python can supply before PyTorch 2.14.

Scripts then call us directly, so this also does what PyTorch's bindings and dispatcher would.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from collectives.api.group import Group
from collectives.torch_plugin import NAME

from .calls import Calls
from .wrappers import native, wrapped


def _in_every_form(
    call: Callable[..., dist.Work], kind: Any, depths: Sequence[int], *short: str
) -> Callable[..., dist.Work]:
    """`call` takes operands, in lists of these `depths`, and then options of that `kind`. The
    result also takes operands in fewer lists, keywords, and the `short` options one by one."""
    count = len(depths)

    def method(self: Calls, *given: Any, **named: Any) -> dist.Work:
        options = named.pop("opts", None) or kind()
        settings = dict(zip(short, given[count:], strict=False))
        settings |= {name: named.pop(name) for name in short if name in named}
        operands = [*given[:count], *(named[name] for name in sorted(named, key=_place))]
        if len(given) == count + 1 and type(given[-1]) is kind:
            options, settings = given[-1], {}
        if len(operands) != count or len(given) > count + len(short):
            raise TypeError(f"{call.__name__}(): incompatible function arguments")
        for name, value in settings.items():
            if value is not None:
                setattr(options, _FIELDS[name], value)
        return call(self, *map(_nested, operands, depths), options)

    return wrapped(method, native.call_by_last_type, kind, call, method)


_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def _place(keyword: str) -> tuple[bool, bool]:
    """Tensors come before split sizes, and outputs before inputs."""
    return "split" in keyword, not keyword.startswith("output")


def _nested(operand: Any, depth: int) -> Any:
    inner = operand
    while depth and not isinstance(inner, torch.Tensor):
        if not inner:
            return operand
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        operand = [operand]
    return operand


class _Backend:
    """Answers what is asked of the `Backend` under a process group."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, process_group: Calls) -> None:
        self._process_group = weakref.proxy(process_group)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """PyTorch changes the timeouts of its own classes alone, and has no hook for others."""
        is_asked_for_timeout = sys._getframe(1).f_code.co_name == "_set_pg_timeout"
        return dist.ProcessGroupGloo if is_asked_for_timeout else _Backend

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._process_group.set_timeout(timeout)

    def name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


class CollectivesProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, groups: Sequence[Group], store: Any, *, is_borrowed: bool = False) -> None:
        dist.ProcessGroup.__init__(self, groups[0].rank, groups[0].size)  # type: ignore[call-overload]
        Calls.__init__(self, groups, is_borrowed=is_borrowed)
        self._store, self._backend = store, _Backend(self)
        self._name = self._description = ""

    allreduce = _in_every_form(Calls.allreduce, c10d.AllreduceOptions, [1], "op", "timeout")
    allreduce_coalesced = _in_every_form(Calls.allreduce, c10d.AllreduceCoalescedOptions, [1])
    reduce = _in_every_form(Calls.reduce, c10d.ReduceOptions, [1], "root", "op", "timeout")
    broadcast = _in_every_form(Calls.broadcast, c10d.BroadcastOptions, [1], "root", "timeout")
    allgather = _in_every_form(Calls.allgather, c10d.AllgatherOptions, [2, 1], "timeout")
    allgather_coalesced = _in_every_form(Calls.allgather_coalesced, c10d.AllgatherOptions, [2, 1])
    all_gather_single = _allgather_base = _in_every_form(
        Calls.all_gather_single, c10d.AllgatherOptions, [0, 0]
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _in_every_form(
        Calls.all_gather_single_coalesced, c10d.AllgatherOptions, [1, 1]
    )
    gather = _in_every_form(Calls.gather, c10d.GatherOptions, [2, 1], "root", "timeout")
    scatter = _in_every_form(Calls.scatter, c10d.ScatterOptions, [1, 2], "root", "timeout")
    reduce_scatter = _in_every_form(
        Calls.reduce_scatter, c10d.ReduceScatterOptions, [1, 2], "op", "timeout"
    )
    reduce_scatter_single = _reduce_scatter_base = _in_every_form(
        Calls.reduce_scatter_single, c10d.ReduceScatterOptions, [0, 0]
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _in_every_form(
        Calls.reduce_scatter_single_coalesced, c10d.ReduceScatterOptions, [1, 1]
    )
    all_to_all_single = alltoall_base = _in_every_form(
        Calls.all_to_all_single, c10d.AllToAllOptions, [0, 0, 0, 0], "timeout"
    )
    alltoall = _in_every_form(Calls.alltoall, c10d.AllToAllOptions, [1, 1])
    barrier = _in_every_form(Calls.barrier, c10d.BarrierOptions, [], "timeout")

    def monitored_barrier(  # type: ignore[override]
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        options = c10d.BarrierOptions()
        if timeout is not None:
            options.timeout = timeout
        Calls.monitored_barrier(self, options, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self.end_coalescing()

    def name(self) -> str:
        return NAME

    def _get_backend_name(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        return self._backend

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cuda" if g.backend == "cuda" else "cpu") for g in self.groups]

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)
