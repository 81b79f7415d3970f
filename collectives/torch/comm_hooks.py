"""The calls of DDP's communication hooks, in the order that they have on NCCL.

On CPUs a future's callbacks run in a thread of ours. Calls that they make, as PowerSGD's do, would
race with the next bucket's, and ranks would add different buckets. Only a hook's futures hold up
the next call: elsewhere a peer may not come until we have gone on.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .graph_breaks import keep_dynamo_out_of


class _HookRun:
    """The futures of sends and recvs cannot be awaited one by one: a recv may need the send that
    follows it. If there are any, the future that the hook returns stands for them."""

    has_transfers = False
    future: Any = None

    def __init__(self, awaited: "deque[threading.Event | _HookRun]") -> None:
        self.awaited = awaited

    def wait(self) -> None:
        if self.has_transfers:
            with contextlib.suppress(Exception):  # DDP raises it
                self.future.wait()


class _Callbacks(threading.local):
    def __init__(self) -> None:
        #: What must end before this thread's next call.
        self.awaited = deque[threading.Event | _HookRun]()
        #: In a hook or its callbacks.
        self._run: _HookRun | None = None

    def wait(self) -> None:
        while self.awaited:
            self.awaited.popleft().wait()

    def run_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        self.wait()  # they may share its state
        run = self._run = _HookRun(self.awaited)
        try:
            run.future = hook(*arguments)
        finally:
            self._run = None
        if self.awaited or run.has_transfers:  # else it would only keep the bucket alive
            self.awaited.append(run)
        return run.future

    def note_transfer(self) -> None:
        if self._run:
            self._run.has_transfers = True

    def tracking(self, complete: Callable[[], None]) -> Callable[[], None]:
        """`complete` is for another thread to run, and calls a future's callbacks."""
        if (run := self._run) is None:
            return complete
        run.awaited.appendleft(has_ended := threading.Event())  # they may yet start a transfer

        def tracked() -> None:
            self._run = run
            try:
                complete()
            finally:
                self._run = None
                has_ended.set()

        return tracked


hook_callbacks = _Callbacks()


@functools.cache
def order_comm_hooks() -> None:
    """Nothing public tells a back end that it is called by a hook."""
    keep_dynamo_out_of(_Callbacks, _HookRun)
    register = dist._register_comm_hook

    def register_in_order(reducer: dist.Reducer, state: object, comm_hook: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as usual

        # Their callbacks make no calls, so their buckets may overlap.
        quiet = usual.allreduce_hook, usual.fp16_compress_hook, usual.bf16_compress_hook
        if comm_hook not in quiet:
            comm_hook = functools.partial(hook_callbacks.run_hook, comm_hook)
        register(reducer, state, comm_hook)

    dist._register_comm_hook = register_in_order
