"""When a script's signal handlers run."""

import signal
import threading

import pytest

pytest.importorskip("torch")
from collectives.torch.signals import deferring_handlers


@pytest.fixture
def events():
    """To which a handler of SIGUSR1 adds "handler"."""
    events, before = [], {number: signal.getsignal(number) for number in signal.valid_signals()}
    signal.signal(signal.SIGUSR1, lambda *_: events.append("handler"))
    yield events
    for number, handler in before.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


@deferring_handlers
def interrupted(events, *, then=lambda: None):
    signal.raise_signal(signal.SIGUSR1)
    then()
    events.append("call")
    return len(events)


def test_a_handler_runs_once_after_the_outermost_call(events):
    assert interrupted(events, then=lambda: interrupted(events)) == 2
    signal.raise_signal(signal.SIGUSR1)
    assert events == ["call", "call", "handler", "handler"]


def test_a_call_that_raises_keeps_its_error_and_runs_the_handler(events):
    with pytest.raises(ZeroDivisionError):
        interrupted(events, then=lambda: 1 / 0)
    assert events == ["handler"]


def test_a_handler_s_error_follows_that_of_the_call(events):
    signal.signal(signal.SIGUSR1, lambda *_: events.pop())
    with pytest.raises(IndexError) as caught:
        interrupted(events, then=lambda: 1 / 0)
    assert isinstance(caught.value.__context__, ZeroDivisionError)


def test_another_thread_s_call_holds_up_no_handler(events):
    interrupted(events)
    meeting = threading.Barrier(2, timeout=60)
    call = deferring_handlers(lambda: (meeting.wait(), meeting.wait()))
    (thread := threading.Thread(target=call)).start()
    meeting.wait()
    signal.raise_signal(signal.SIGUSR1)
    seen = list(events)
    meeting.wait()
    thread.join()
    assert seen == ["call", "handler", "handler"]
