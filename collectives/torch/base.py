"""All that torch.distributed asks of a process group, apart from its calls."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from collectives.api.group import Group, abort, called_through_torch, gpu_of
from collectives.torch_plugin import NAME

from .batches import Batches
from .operands import LastSteps
from .work import DONE, Completer, StreamCompleter, ThreadCompleter, TorchWork

is_profiling = torch._C._autograd._profiler_enabled
#: PyTorch's Backend cannot be subclassed in Python, and these are the questions put to one.
_ABILITIES = SimpleNamespace(
    name=lambda: NAME,
    supports_splitting=False,
    supports_coalescing=False,
    supports_time_estimate=False,
    supports_tensor_alloc=lambda device: False,
)
_NO_TIME = timedelta()


class ProcessGroupBase(dist.ProcessGroup):
    def __init__(self, groups: Sequence[Group], store: Any, *, is_borrowed: bool = False) -> None:
        """One group for each kind of device, with that of the GPUs first."""
        super().__init__(groups[0].rank, groups[0].size)  # type: ignore[call-overload]
        self.groups, self._store, self._is_borrowed = groups, store, is_borrowed
        self._name = self._description = ""
        self._devices = [_device_of(group) for group in groups]
        sides = [(called_through_torch(g), _completer_for(g, _device_of(g))) for g in groups]
        #: By `is_cuda`. A group that gets a tensor of the other kind says what is wrong.
        self._sides = sides[-1], sides[0]
        #: That of the latest collective, and all that have had one.
        self._latest, self._used = sides[0], dict[bool, tuple[Group, Completer]]()
        self._coalesced: list[dist.Work] | None = None
        self._batches = Batches()

    def issue(
        self,
        name: str,
        result: list[torch.Tensor],
        like: torch.Tensor,
        options: Any,
        steps: LastSteps,
        call: Callable[[Group, bool], Any],
        *,
        is_collective: bool = True,
    ) -> dist.Work:
        """`call(group, async_op)` makes our call, on the group for tensors `like` this one."""
        group, completer = side = self._sides[like.is_cuda]
        async_op = getattr(options, "asyncOp", True)
        if is_collective:
            self._latest = self._used[like.is_cuda] = side
        if is_profiling():
            with torch.profiler.record_function(f"{NAME}:{name}", f"{like.dtype}{[*like.shape]}"):
                pending = call(group, async_op)
        else:
            pending = call(group, async_op)
        if not async_op:
            for step in steps:
                step()
            return DONE
        completer = completer if is_collective else completer.for_transfer()
        work = TorchWork([pending], result, completer, steps)
        if steps and is_collective and completer.runs_beside_caller:
            work.get_future()  # so that they are taken even if nobody waits
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def barrier(self, opts: Any = None) -> dist.Work:  # type: ignore[override]
        """First where the last call went, so that ranks which are still there have a mismatch."""
        async_op, (latest, completer) = getattr(opts, "asyncOp", True), self._latest
        groups = [latest, *{group for group, _ in self._used.values()} - {latest}]
        timeout = getattr(opts, "timeout", _NO_TIME)  # which is negative unless it was given
        with torch.profiler.record_function(f"{NAME}:barrier"):
            works = [group.barrier(async_op=async_op or timeout > _NO_TIME) for group in groups]
            work = TorchWork([work for work in works if work], [], completer)
            if timeout > _NO_TIME and not async_op:
                work.wait(timeout)
        return work

    def shutdown(self) -> None:
        if sys.exception():  # waiting for calls that may never end would hide the error
            self.abort()
            return
        for group in () if self._is_borrowed else self.groups:
            group.close()
        self._stop_completers()

    def abort(self) -> None:
        for group in () if self._is_borrowed else self.groups:
            abort(group)
        if not self._is_borrowed:
            self._stop_completers()

    def _stop_completers(self) -> None:
        for _, completer in self._sides:
            completer.close()

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        """PyTorch waits for this alone."""
        works, self._coalesced = self._coalesced or [], None
        return TorchWork(works, [], self._sides[torch.device(device).type == "cuda"][1])

    def getBackendName(self) -> str:
        return NAME

    def name(self) -> str:
        return NAME

    def _get_backend_name(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        return _ABILITIES

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device.type) for device in self._devices]

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)


def _device_of(group: Group) -> torch.device:
    if group.backend != "cuda":
        return torch.device("cpu")
    return torch.device("cuda", gpu_of(group))


def _completer_for(group: Group, device: torch.device) -> Completer:
    if group.backend == "cuda":
        return StreamCompleter(device.index)
    return ThreadCompleter() if group.backend == "host" else Completer()
