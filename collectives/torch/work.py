"""Our handles as PyTorch's."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from collectives_runtime.errors import CollectiveTimeout
from collectives_runtime.execution.work import Work

from .completers import AT_ONCE, Completer
from .signals import deferring_handlers

_POLL_SECONDS = 0.001


class _Asking(threading.local):
    #: While it is set, `get_future` only tells whose it is.
    found: "list[TorchWork] | None" = None


asking = _Asking()
#: Several threads may wait for one call, and none may return while another copies its result.
_taking_last_steps = threading.RLock()


class TorchWork(dist.Work):
    _future: Future[Any] | None = None
    _has_ended = is_delivered = False

    def __init__(
        self,
        works: Sequence[Work | dist.Work],
        result: list[torch.Tensor],
        completer: Completer,
        last_steps: list[Callable[[], object]] | None = None,
    ) -> None:
        """`last_steps` bring the result to the caller's tensors. They are used up."""
        dist.Work.__init__(self)
        self._works, self._result, self.completer = works, result, completer
        self._last_steps = last_steps

    def is_completed(self) -> bool:
        if not all(work.is_completed() for work in self._works):
            return False
        if self._last_steps or self._future:
            self.wait()
        self._has_ended = True
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    @deferring_handlers
    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._poll_for(timeout.total_seconds())
        if self._future is None or self.completer.is_calling_back():
            self._finish()
            self._has_ended = True
            return True
        for work in self._works:  # so that an error keeps its type
            work.wait()
        self._future.wait()
        return True

    def get_future(self) -> Future[Any]:
        if asking.found is not None:
            asking.found.append(self)
            return Future()
        if self._future is None:
            completer = self.completer.for_finished() if self._has_ended else self.completer
            self._future = completer.future_of(self._finish)
        return self._future

    def end_with(self, span: torch.profiler.record_function) -> None:
        """Keep the profiler's `span` open until the call has ended, but not beyond `wait`."""
        self._future = span._call_end_callbacks_on_future(self.get_future())

    def result(self) -> list[torch.Tensor]:
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def _finish(self) -> list[torch.Tensor]:
        for work in self._works:
            work.wait()
        if self._last_steps:
            with _taking_last_steps:
                while self._last_steps:
                    self._last_steps[0]()
                    del self._last_steps[0]
        self.is_delivered = True
        return self._result

    def _poll_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not all(work.is_completed() for work in self._works):
            if time.monotonic() > deadline:
                raise CollectiveTimeout(f"the call is still pending after wait's {seconds:g} s")
            time.sleep(_POLL_SECONDS)


class _Done(TorchWork):
    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


#: What a blocking call returns.
DONE = _Done((), [], AT_ONCE)
