"""All that torch.distributed asks of a back end, apart from the arguments of its calls."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collectives.api.for_torch import GroupForTorch
from collectives.api.group import Counts, Group, abort, collectives_issued, gpu_of
from collectives.torch_plugin import NAME
from collectives_runtime.errors import CollectiveTimeout
from collectives_runtime.groups.plan_cache import CallKey

from .batches import Batches
from .comm_hooks import hook_callbacks
from .completers import Completer, StreamCompleter, ThreadCompleter
from .graph_breaks import keep_dynamo_out_of
from .operands import LastSteps, Tensors
from .signals import deferring_handlers
from .tags import TaggedGroups
from .work import DONE, TorchWork

_is_profiling = torch._C._autograd._profiler_enabled
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter


class Base:
    def __init__(self, groups: Sequence[Group], *, is_borrowed: bool) -> None:
        """One group for each kind of device, with that of the GPUs first."""
        keep_dynamo_out_of(type(self), TorchWork)
        self.groups, self._is_borrowed = groups, is_borrowed
        self._rank, self._size = groups[0].rank, groups[0].size
        sides = [(GroupForTorch(g), _completer_for(g)) for g in groups]
        #: By `is_cuda`. A group that gets a tensor of the other kind says what is wrong.
        self._sides = sides[-1], sides[0]
        #: That of the latest collective, and all that have had one.
        self._latest, self._used = sides[0], dict[bool, tuple[GroupForTorch, Completer]]()
        self._coalesced: list[TorchWork] | None = None
        self._batches, self._tagged = Batches(), TaggedGroups(self._sides[False][0])

    def issue(
        self,
        key: CallKey,
        x: Any,
        out: Any,
        result: Tensors,
        options: Any,
        steps: LastSteps | None = None,
        counts: Counts = None,
        recv_counts: Counts = None,
        is_in_span: bool = False,
    ) -> TorchWork:
        """Makes our call on the elements of `x` and `out`, which are tensors, lists or None.

        Sends and recvs have no `options`. `steps` are for when the call has finished."""
        if hook_callbacks.awaited:
            hook_callbacks.wait()
        is_plain = type(x) in _PLAIN_TENSORS
        like = x if is_plain or not result else result[0]
        if _is_profiling() and not is_in_span:
            shown = f"{like.dtype}{[*like.shape]}"
            with torch.profiler.record_function(f"{NAME}:{key[0]}", shown) as span:
                work = self.issue(key, x, out, result, options, steps, counts, recv_counts, True)
                if work.completer.has_threads:  # a GPU's kernels have spans of their own
                    work.end_with(span)
            return work
        group, completer = side = self._sides[is_cuda := like.is_cuda]
        if options is not None:
            async_op, self._latest, self._used[is_cuda] = options.asyncOp, side, side
        else:
            async_op, completer = True, completer.for_transfer()
            if not is_cuda and key[3]:
                group, key = self._tagged.route(key)
        pending = NotImplemented
        if is_plain:
            pending = group.attempt(key, x, out, async_op, counts, recv_counts)
        if pending is NotImplemented:
            steps = LastSteps() if steps is None else steps
            pending = group.call(key, *steps.flattened(x, out), async_op, counts, recv_counts)
        if not async_op:
            for step in steps or ():
                step()
            return DONE
        work = TorchWork([pending], result, completer, steps)
        if steps and options is not None:
            completer.deliver(work)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    @deferring_handlers
    def barrier(self, opts: Any) -> dist.Work:
        """First where the last call went, so that ranks which are still there have a mismatch."""
        hook_callbacks.wait()
        sides = dict([self._latest, *self._used.values()])
        timeout = opts.timeout.total_seconds()  # which is negative unless it was given
        with torch.profiler.record_function(f"{NAME}:barrier"):
            works: list[Any] = []
            for group, completer in sides.items():
                works += completer.undelivered()
                if opts.asyncOp or (timeout > 0 and group.backend == "cuda"):
                    works.append(group.barrier(async_op=True))
                else:
                    _barrier_within(timeout, group)
            work = TorchWork(works, [], self._latest[1])
            if not opts.asyncOp:
                work.wait(opts.timeout if timeout > 0 else None)
        return work

    @deferring_handlers
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier of ours names all the ranks that are late."""
        hook_callbacks.wait()
        group, completer = self._sides[False]
        try:
            _barrier_within(opts.timeout.total_seconds(), group)
        except CollectiveTimeout as error:
            raise dist.DistBackendError(str(error)) from None  # a RuntimeError, as callers expect
        for work in completer.undelivered():
            work.wait()

    def meet_on_cpus(self) -> None:
        """Until a collective has used a GPU. A barrier in Gloo's place does not wait for one."""
        self._latest = self._sides[False]

    def set_timeout(self, timeout: timedelta) -> None:
        for group in (*self.groups, *self._tagged.groups.values()):
            group.timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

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


def _barrier_within(seconds: float, group: Group) -> None:
    """With the group's own timeout, unless `seconds` is positive."""
    before = group.timeout
    try:
        group.timeout = seconds if seconds > 0 else before
        group.barrier()
    finally:
        group.timeout = before


def _completer_for(group: Group) -> Completer:
    if group.backend == "cuda":
        return StreamCompleter(gpu_of(group))
    return ThreadCompleter() if group.backend == "host" else Completer()
