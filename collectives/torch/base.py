"""All that torch.distributed asks of a back end, apart from the arguments of its calls."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives.api.group import Group, abort, called_through_torch, collectives_issued, gpu_of
from collectives.torch_plugin import NAME

from .batches import Batches
from .operands import LastSteps
from .work import DONE, Completer, StreamCompleter, ThreadCompleter, TorchWork

is_profiling = torch._C._autograd._profiler_enabled
_NO_TIME = timedelta()


class Base:
    def __init__(self, groups: Sequence[Group], *, is_borrowed: bool) -> None:
        """One group for each kind of device, with that of the GPUs first."""
        self.groups, self._is_borrowed = groups, is_borrowed
        self._rank, self._size = groups[0].rank, groups[0].size
        sides = [(called_through_torch(g), _completer_for(g)) for g in groups]
        #: By `is_cuda`. A group that gets a tensor of the other kind says what is wrong.
        self._sides = sides[-1], sides[0]
        #: That of the latest collective, and all that have had one.
        self._latest, self._used = sides[0], dict[bool, tuple[Group, Completer]]()
        self._coalesced: list[TorchWork] | None = None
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
        async_op = options is None or options.asyncOp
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

    def barrier(self, opts: Any) -> dist.Work:
        """First where the last call went, so that ranks which are still there have a mismatch."""
        async_op, (latest, completer) = opts.asyncOp, self._latest
        groups = [latest, *{group for group, _ in self._used.values()} - {latest}]
        timeout = opts.timeout  # which is negative unless it was given
        with torch.profiler.record_function(f"{NAME}:barrier"):
            works = [group.barrier(async_op=async_op or timeout > _NO_TIME) for group in groups]
            work = TorchWork([work for work in works if work], [], completer)
            if timeout > _NO_TIME and not async_op:
                work.wait(timeout)
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier of ours names all the ranks that are late."""
        opts.asyncOp = False
        Base.barrier(self, opts)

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

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> dist.Work:
        """PyTorch waits for this alone."""
        works, self._coalesced = self._coalesced or [], None
        return TorchWork(works, [], works[-1].completer) if works else DONE

    def _get_sequence_number_for_group(self) -> int:
        return sum(map(collectives_issued, self.groups))

    def getBackendName(self) -> str:
        return NAME


def _completer_for(group: Group) -> Completer:
    if group.backend == "cuda":
        return StreamCompleter(gpu_of(group))
    return ThreadCompleter() if group.backend == "host" else Completer()
