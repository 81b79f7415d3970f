"""An exception that nothing catches ends the whole job, with one report however many ranks raise.

Left alone, the failed rank would wait at its exit for ranks that are waiting for it.
"""

import functools
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple, NoReturn

from collectives_runtime.errors import CollectiveError

from . import watchdog
from .callers import is_ours
from .exit import abort_job, peers, say
from .history import History, compare
from .messenger import ANSWER_SECONDS, Messenger
from .record import own_record
from .wording import headline, merge_alike

#: Ranks that fail together get this long to reach their hooks, and so to share a report.
_GATHER_SECONDS = 0.25
_PATIENCE_SECONDS = 2 * ANSWER_SECONDS

_ending = threading.Lock()


class _LastWords(NamedTuple):
    text: str
    #: Whether the exception is a group's failure, on which there has been a report already.
    is_echo: bool


@functools.cache
def end_job_on_uncaught_exceptions() -> None:
    """The hooks act only while there are `peers` to end."""
    main_hook, thread_hook = sys.excepthook, threading.excepthook
    program = _outermost(sys._current_frames().get(threading.main_thread().ident or 0))

    def in_main(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        rank = _rank_in_job() if _has_ended(program) else None
        is_shown = main_hook is not sys.__excepthook__ or rank is None
        try:
            if is_shown:
                main_hook(kind, error, at)
        finally:
            if rank is not None:
                _end_job(rank, error, is_shown=is_shown)

    def in_thread(crash: threading.ExceptHookArgs) -> None:
        error, rank = crash.exc_value, _rank_in_job()
        if error is None or isinstance(error, SystemExit) or rank is None or _is_spare(crash):
            thread_hook(crash)
            return
        try:
            if thread_hook is not threading.__excepthook__:
                thread_hook(crash)
        finally:
            _end_job(rank, error, is_shown=False)

    sys.excepthook, threading.excepthook = in_main, in_thread


def _has_ended(program: CodeType | None) -> bool:
    """Destructors, callbacks and consoles call the hook too, but only to print."""
    main = threading.main_thread()
    is_main = threading.current_thread() is main and main.is_alive()
    return is_main and _outermost(sys._getframe()) is not program


def _outermost(frame: FrameType | None) -> CodeType | None:
    while frame and frame.f_back:
        frame = frame.f_back
    return frame.f_code if frame else None


def _is_spare(crash: threading.ExceptHookArgs) -> bool:
    """Python does not wait for a daemon, such as a logger's, so the rank can do without it."""
    thread = crash.thread
    is_the_script_s = thread and thread.daemon and not thread.name.startswith("collectives-")
    return bool(is_the_script_s) and not isinstance(crash.exc_value, CollectiveError)


def _rank_in_job() -> int | None:
    widest = max(peers.copy(), key=lambda others: others.size, default=None)
    return widest.rank if widest and widest.size > 1 else None


def _end_job(rank: int, error: BaseException, *, is_shown: bool) -> NoReturn:
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    words = _last_words(error, is_shown=is_shown)

    def end(report: str | None) -> NoReturn:
        with _ending:  # never released, so only one thread speaks
            if report:
                say(report)
            abort_job(status)

    report: str | None = _report({rank: words}, {})
    # Nothing that goes wrong between the ranks may cost this one its traceback.
    fallback = threading.Timer(_PATIENCE_SECONDS, end, [report])
    try:
        fallback.start()
        if record := own_record():
            record.note_uncaught(error)
        worlds = [world for world in watchdog.running[::-1] if not world.has_said_goodbye]
        world = max(worlds, key=lambda open_: open_.size, default=None)
        if world and (words.is_echo or not world.was_asked_early):
            report = _joint_report(world, rank, words)
        if report is None:
            fallback.cancel()
            time.sleep(_PATIENCE_SECONDS)  # the reporter's abort ends this rank too
    finally:
        end(report)


def _joint_report(world: Messenger, rank: int, words: _LastWords) -> str | None:
    """None if another rank reports."""
    world.last_words = rank, words
    time.sleep(_GATHER_SECONDS)
    answers = world.inquire(None, range(world.size), None, lambda: world.end_was_reported)
    if world.end_was_reported:
        return None
    world.announce_end()
    answers[world.rank] = world.history(), world.last_words
    return _report(
        dict(said for _, said in answers.values() if said),
        {teller: calls for teller, (calls, _) in answers.items()},
    )


def _report(last_words: Mapping[int, _LastWords], histories: Mapping[int, History]) -> str:
    causes = {rank: words.text for rank, words in last_words.items() if not words.is_echo}
    is_news = len(causes) == len(last_words)
    parts = [compare(histories)] if histories and is_news else []
    for ranks, text in merge_alike(causes or {r: words.text for r, words in last_words.items()}):
        parts.append(f"collectives: uncaught exception on {ranks}\n{text.rstrip()}")
    return "\n".join([*parts, "collectives: ending the job."])


def _last_words(error: BaseException, *, is_shown: bool) -> _LastWords:
    is_reported = isinstance(error, CollectiveError) and any(
        str(error) in world.reported for world in watchdog.running.copy()
    )
    is_echo = is_reported and error.__context__ is None
    if is_shown:
        return _LastWords(headline(error), is_echo)
    if not is_echo and (error.__context__ or not isinstance(error, KeyboardInterrupt)):
        return _LastWords("".join(traceback.format_exception(error)), is_echo)
    # Where in our wait each rank happened to be would only set apart ranks that are alike.
    frames = (step for step in traceback.walk_tb(error.__traceback__) if not is_ours(step[0]))
    stack = "".join(traceback.StackSummary.extract(frames).format())
    return _LastWords(f"Traceback (most recent call last):\n{stack}{headline(error)}", is_echo)
