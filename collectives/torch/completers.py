"""What completes PyTorch's futures while the caller goes on: a stream, or a thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import torch
from torch.futures import Future

from .comm_hooks import hook_callbacks

if TYPE_CHECKING:
    from .work import TorchWork


class _Completing(threading.local):
    #: Whose thread this is.
    completer: ThreadCompleter | None = None


_completing = _Completing()


class Completer:
    """Waits at once. Simulated ranks have no other thread that may."""

    has_threads = False

    def __init__(self) -> None:
        self._owed: list[TorchWork] = []

    def deliver(self, work: TorchWork) -> None:
        """See that a collective's last steps are taken, even if nobody waits for it."""
        self._owed = [*(owed for owed in self._owed if not owed.is_delivered), work]

    def undelivered(self) -> list[TorchWork]:
        """What a barrier must wait for, beside the calls themselves."""
        return [work for work in self._owed if not work.is_delivered]

    def future_of(self, finish: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(finish())
        return future

    def for_transfer(self) -> Completer:
        """For a send or recv, which may end long after the calls that follow it."""
        return self

    def for_finished(self) -> Completer:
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

    def deliver(self, work: TorchWork) -> None:
        work.get_future()

    def undelivered(self) -> list[TorchWork]:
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

    def deliver(self, work: TorchWork) -> None:
        work.get_future()
        self._delivering = [*map(weakref.ref, [*self.undelivered(), work])]

    def undelivered(self) -> list[TorchWork]:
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
        return AT_ONCE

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
        return AT_ONCE

    def close(self) -> None:
        for thread in {*self._threads} - {threading.current_thread()}:
            thread.join()


AT_ONCE = Completer()


def _triggered(finish: Callable[[], Any]) -> tuple[Future[Any], Future[Any]]:
    """C++ sees only an exception that a callback has raised, and not one from set_exception."""
    trigger: Future[Any] = Future()
    return trigger, trigger.then(lambda _: finish())
