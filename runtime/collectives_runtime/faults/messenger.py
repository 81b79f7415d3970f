"""What the ranks of a world tell each other about faults, so that one of them reports for all."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from collectives_runtime.errors import CollectiveError

from . import clock
from .callers import whereabouts
from .diagnosis import Question, RankStatus
from .exit import say
from .health import Health, Key
from .history import History, compare, condense
from .mailbox import Mailbox

#: How long ranks get to answer a question.
ANSWER_SECONDS = 2.0
#: A rank that leaves by an exception gets this long to show it, before others add their own.
LEAVING_SECONDS = 1.0

#: What an inquiry is about: a group, or None for the end of the job.
Topic = Key | None


class Messenger:
    """One rank's `FaultChannel`. Any thread may use it."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self.rank, self.size = mailbox, mailbox.rank, mailbox.size
        self.groups: dict[Key, Health] = {}
        #: Ranks that have finished with this world, as all do when their processes end.
        self.finished: set[int] = set()
        #: Ranks that have not answered the latest `ping`.
        self.unresponsive: set[int] = set()
        #: The messages of the errors on which some rank has printed a report.
        self.reported: set[str] = set()
        #: What this rank says if it is asked why the job is ending.
        self.last_words: Any = None
        #: Whether it was asked that before it had anything to say.
        self.was_asked_early = False
        self.end_was_reported = False
        self._main_thread = threading.get_ident()
        self._lock = threading.RLock()
        #: By group and rank: when we heard that it left, and the last collective it finished.
        self._departures: dict[Key, dict[int, tuple[float, int]]] = {}
        self._leaders: dict[Topic, int] = {}
        self._answers: dict[Topic, dict[int, Any]] = {}
        #: What threads that may not use the mailbox have to tell: a rank, and the message.
        self._untold: deque[tuple[int, tuple[Any, ...]]] = deque()
        #: By group, sender and topic.
        self._told: dict[tuple[Key, int, Hashable], deque[Any]] = {}

    def register(self, health: Health) -> None:
        self.groups[health.key] = health

    def unregister(self, health: Health) -> None:
        del self.groups[health.key]

    def listen(self) -> None:
        with self._lock:
            while self._untold and self.mailbox.is_open:
                rank, message = self._untold.popleft()
                self.mailbox.post([rank], message)
            for sender, message in self.mailbox.poll():
                self._handle(sender, *message)

    def why_silent(self, health: Health) -> str | None:
        return self.mailbox.why_silent(waits_on_host=health.monitor is None)

    def ask(self, health: Health, question: Question) -> dict[int, RankStatus]:
        answers = self.inquire(health.key, health.members, question, lambda: not health.can_fail)
        return answers | {self.rank: self._status(health, question)}

    def announce(
        self, health: Health, error: CollectiveError, statuses: Mapping[int, RankStatus]
    ) -> None:
        histories = compare({rank: said.history for rank, said in statuses.items()})
        say(f"{histories}\ncollectives: {type(error).__name__}: {error}")
        self.reported.add(str(error))
        self._send(health.members, "failure", health.key, error)

    def tell(self, health: Health, rank: int, topic: Hashable, value: Any) -> None:
        self._untold.append((rank, ("told", health.key, (topic, value))))
        self.listen()

    def heard(self, health: Health, rank: int, topic: Hashable) -> list[Any]:
        self.mailbox.expect()
        with self._lock:
            self.listen()
            values = self._told.get((health.key, rank, topic))
            return [values.popleft()] if values else []

    def leave(self, health: Health, finished: int) -> None:
        self._send(health.members, "departure", health.key, finished)

    def departures(self, health: Health) -> dict[int, int]:
        heard = self._departures.get(health.key, {}).copy()
        latest = clock.now() - LEAVING_SECONDS
        return {rank: finished for rank, (when, finished) in heard.items() if when < latest}

    def say_goodbye(self) -> None:
        if self.rank not in self.finished:
            self.finished.add(self.rank)
            self._send(range(self.size), "goodbye", None, None)

    def ping(self, ranks: set[int]) -> None:
        self.unresponsive = ranks.copy()
        self._send(sorted(ranks), "ping", None, None)

    def announce_end(self) -> None:
        self._send(range(self.size), "end", None, None)

    def history(self) -> History:
        return condense([health.recorder for health in self._healths()])

    def inquire(
        self, topic: Topic, ranks: Sequence[int], question: Any, is_settled: Callable[[], bool]
    ) -> dict[int, Any]:
        """The other ranks' answers, unless another rank asks too and settles the matter.

        A rank that has been asked yields to the asker. Ranks that ask at the same moment each get
        the other's question before its answer, and the higher one yields.
        """
        while self.mailbox.is_open and not is_settled():
            answers: dict[int, Any] = {}
            with self._lock:
                self.listen()
                if self._leaders.setdefault(topic, self.rank) == self.rank:
                    self._answers[topic] = answers
                    self._send(ranks, "question", topic, question)
            end = clock.now() + ANSWER_SECONDS
            while self._leaders[topic] == self.rank and not is_settled():
                if len(answers) == len(ranks) - 1 or clock.now() > end:
                    return answers.copy()
                self._pause()
            while not is_settled() and clock.now() < end + ANSWER_SECONDS:
                self._pause()
            del self._leaders[topic]  # if nothing is settled, the leader is stuck itself
        return {}

    def _healths(self) -> list[Health]:
        return list(self.groups.copy().values())

    def _pause(self) -> None:
        time.sleep(0.002)
        self.listen()

    def _send(self, ranks: Sequence[int], *message: Any) -> None:
        with self._lock:
            self.mailbox.post(ranks, message)

    def _status(self, health: Health, question: Question) -> RankStatus:
        location = whereabouts(self._main_thread)
        return replace(health.status(question), location=location, history=self.history())

    def _handle(self, sender: int, kind: str, topic: Any, content: Any) -> None:
        health = self.groups.get(topic)
        match kind:
            case "question" if health or topic is None:
                if self._leaders.setdefault(topic, sender) == self.rank > sender:
                    self._leaders[topic] = sender
                if health:
                    self._send([sender], "answer", topic, self._status(health, content))
                else:
                    self.was_asked_early = self.last_words is None
                    self._send([sender], "answer", topic, (self.history(), self.last_words))
            case "answer":
                self._answers[topic][sender] = content
            case "failure" if health:
                self.reported.add(str(content))
                health.adopt(content)
            case "departure":
                self._departures.setdefault(topic, {})[sender] = clock.now(), content
            case "told":
                self._told.setdefault((topic, sender, content[0]), deque()).append(content[1])
            case "ping":
                self._send([sender], "pong", None, None)
            case "pong":
                self.unresponsive.discard(sender)
            case "end":
                self.end_was_reported = True
            case "goodbye":
                self.finished.add(sender)
