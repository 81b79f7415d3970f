"""Our handles as PyTorch's, with futures that complete while the caller goes on."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from collectives_runtime.errors import CollectiveTimeout
from collectives_runtime.execution.work import Work

from .comm_hooks import hook_callbacks
from .signals import deferring_handlers

_POLL_SECONDS = 0.001


class _Asking(threading.local):
    #: While it is set, `get_future` only tells whose it is.
    found: "list[TorchWork] | None" = None


class _Completing(threading.local):
    #: Whose thread this is.
    completer: "ThreadCompleter | None" = None


asking, _completing = _Asking(), _Completing()
#: Several threads may wait for one call, and none may return while another copies its result.
_taking_last_steps = threading.RLock()


class Completer:
    """Waits at once. Simulated ranks have no other thread that may."""

    has_threads = False

    def __init__(self) -> None:
        self._owed: list[TorchWork] = []

    def deliver(self, work: "TorchWork") -> None:
        """See that a collective's last steps are taken, even if nobody waits for it."""
        self._owed = [*(owed for owed in self._owed if not owed.is_delivered), work]

    def undelivered(self) -> "list[TorchWork]":
        """What a barrier must wait for, beside the calls themselves."""
        return [work for work in self._owed if not work.is_delivered]

    def future_of(self, finish: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(finish())
        return future

    def for_transfer(self) -> "Completer":
        """For a send or recv, which may end long after the calls that follow it."""
        return self

    def for_finished(self) -> "Completer":
        """For a call that is known to have ended, whose future must be complete from the start."""
        return self

    def is_calling_back(self) -> bool:
        """Whether the caller is a callback, which keeps later futures from completing."""
        return False

    def close(self) -> None:
        pass


class StreamCompleter(Completer):
    """A CUDA future is complete when it has an event, which we record on a stream of our own."""

    def __init__(self, device: int, *, is_in_order: bool = True) -> None:
        self._device, self._devices = device, [torch.device("cuda", device)]
        self._stream: Any = None
        self._for_transfers = StreamCompleter(device, is_in_order=False) if is_in_order else None

    def deliver(self, work: "TorchWork") -> None:
        work.get_future()

    def undelivered(self) -> "list[TorchWork]":
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        return []

    def future_of(self, finish: Callable[[], Any]) -> Future[Any]:
        stream = self._stream or torch.cuda.Stream(self._device)
        self._stream = stream if self._for_transfers else None
        cuda: Any = torch._C
        future = cuda.Future(self._devices)
        # As `torch.cuda.stream`, which looks the device up and builds two Streams each time.
        device, before = cuda._cuda_getDevice(), cuda._cuda_getCurrentStream(self._device)
        cuda._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)
        try:
            future.set_result(finish())
        finally:
            cuda._cuda_setStream(*before)
            if device != self._device:
                cuda._cuda_setDevice(device)
        return future

    def for_transfer(self) -> Completer:
        return self._for_transfers or self


class ThreadCompleter(Completer):
    """One thread completes the futures in order, so callbacks make their calls in that order."""

    has_threads = True

    def __init__(self) -> None:
        self._due: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._has_thread_ended = threading.Event()
        self._is_closed = False
        self._transfers = _ThreadForEach()
        #: A future keeps its handle until it is complete.
        self._delivering: list[weakref.ref[TorchWork]] = []

    def deliver(self, work: "TorchWork") -> None:
        work.get_future()
        self._delivering = [*map(weakref.ref, [*self.undelivered(), work])]

    def undelivered(self) -> "list[TorchWork]":
        return [work for ref in self._delivering if (work := ref()) and not work.is_delivered]

    def future_of(self, finish: Callable[[], Any]) -> Future[Any]:
        if self._is_closed or self.is_calling_back():  # a callback may wait for it
            return super().future_of(finish)
        if not self._thread:
            _give_way_in_waits()
            self._start([])
        trigger, future = _triggered(finish)
        self._due.put(hook_callbacks.tracking(partial(trigger.set_result, None)))
        return future

    def for_transfer(self) -> Completer:
        return self._transfers

    def for_finished(self) -> Completer:
        return _AT_ONCE

    def is_calling_back(self) -> bool:
        return _completing.completer is self

    def give_way(self) -> None:
        """The calling callback is about to wait, perhaps for a later future. A new thread
        completes those, and the calls of their callbacks wait for this one."""
        if threading.current_thread() is self._thread:
            self._start([self._has_thread_ended])

    def close(self) -> None:
        self._is_closed = True
        self._due.put(None)
        while self._thread and self._thread.is_alive() and not self.is_calling_back():
            self._thread.join()
        self._transfers.close()

    def _start(self, earlier: list[threading.Event]) -> None:
        self._has_thread_ended = has_ended = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=[earlier, has_ended], name="collectives-futures", daemon=True
        )
        self._thread.start()

    def _run(self, earlier: list[threading.Event], has_ended: threading.Event) -> None:
        _completing.completer = self
        hook_callbacks.awaited += earlier
        while threading.current_thread() is self._thread and (complete := self._due.get()):
            complete()
            del complete
        hook_callbacks.wait()
        has_ended.set()


@cache
def _give_way_in_waits() -> None:
    """Nothing public tells a back end that somebody waits for a future."""
    kind: Any = torch._C.Future
    theirs = kind.wait

    def wait(future: Future[Any]) -> Any:
        if _completing.completer and not future.done():
            _completing.completer.give_way()
        return theirs(future)

    kind.wait = wait


class _ThreadForEach(Completer):
    has_threads = True

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def future_of(self, finish: Callable[[], Any]) -> Future[Any]:
        hook_callbacks.note_transfer()
        trigger, future = _triggered(finish)
        thread = threading.Thread(
            target=trigger.set_result, args=[None], name="collectives-future", daemon=True
        )
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def for_finished(self) -> Completer:
        return _AT_ONCE

    def close(self) -> None:
        for thread in {*self._threads} - {threading.current_thread()}:
            thread.join()


_AT_ONCE = Completer()


def _triggered(finish: Callable[[], Any]) -> tuple[Future[Any], Future[Any]]:
    """C++ sees only an exception that a callback has raised, and not one from set_exception."""
    trigger: Future[Any] = Future()
    return trigger, trigger.then(lambda _: finish())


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

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._wait(timeout)

    @deferring_handlers
    def _wait(self, timeout: timedelta | None) -> bool:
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
DONE = _Done((), [], _AT_ONCE)
