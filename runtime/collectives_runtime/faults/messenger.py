"""What the ranks of a world tell each other about faults, so that one of them reports for all."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from collectives_runtime.errors import CollectiveError

from . import clock
from .callers import stack_of, whereabouts
from .diagnosis import Question, RankStatus
from .exit import say
from .health import ISSUED, Health, Key
from .history import History, compare, condense
from .neighbours import Neighbours, Process
from .out_of_band import DEAD, Departure, Departures, OutOfBand

#: How long ranks get to answer a question.
ANSWER_SECONDS = 2.0
#: A rank that leaves by an exception gets this long to show it, before others add their own.
LEAVING_SECONDS = 1.0
#: What a rank sent before it died gets this long to arrive.
DYING_SECONDS = 0.5

#: What an inquiry or a departure is about: a group, or None for the end of the job.
Topic = Key | None


class Messenger:
    """One rank's `FaultChannel`. Any thread may use it."""

    def __init__(self, out_of_band: OutOfBand) -> None:
        self.out_of_band, self.rank, self.size = out_of_band, out_of_band.rank, out_of_band.size
        self.groups: dict[Key, Health] = {}
        self.neighbours = Neighbours()
        #: Whether this rank has finished with the world, as all do when their processes end.
        self.has_said_goodbye = False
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
        #: By rank: when we heard that it left, and how.
        self._departures: dict[Topic, dict[int, tuple[float, Departure]]] = {}
        #: The groups that this rank has left, and some other has not.
        self._left: dict[Key, Health] = {}
        self._deaths = 0
        self._leaders: dict[Topic, int] = {}
        self._answers: dict[Topic, dict[int, Any]] = {}
        #: By group, and then by sender and topic.
        self._told: dict[Key, dict[tuple[int, Hashable], deque[Any]]] = {}
        self._routine: dict[Key, list[tuple[int, Any]]] = {}

    def register(self, health: Health) -> None:
        self.groups[health.key] = health

    def watch(self, processes: Sequence[Process | None]) -> None:
        self.neighbours = Neighbours(processes)

    def forget(self, health: Health) -> None:
        with self._lock:
            for by_group in (self._departures, self._leaders, self._answers, self._told):
                by_group.pop(health.key, None)
            self._routine.pop(health.key, None)
            del self.groups[health.key]

    def listen(self) -> None:
        with self._lock:
            for sender, message in self.out_of_band.poll():
                self._handle(sender, *message)
            for topic, departures in self.out_of_band.published():
                self._note(topic, departures)
            if (deaths := len(self._heard_dead())) > self._deaths:
                self._deaths = deaths
                for key in list(self._left):
                    self._note(key, {})

    def expect(self) -> None:
        self.out_of_band.expect()

    def why_silent(self, health: Health) -> str | None:
        return self.out_of_band.why_silent(waits_on_host=health.monitor is None)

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
        self._send([rank], "told", health.key, (topic, value))

    def heard(self, health: Health, rank: int, topic: Hashable) -> list[Any]:
        with self._lock:
            self.listen()
            told = self._told.get(health.key, {})
            if not (values := told.get((rank, topic))):
                return []
            if len(values) == 1:
                del told[rank, topic]
            return [values.popleft()]

    def tell_routine(self, health: Health, ranks: Sequence[int], value: Any) -> None:
        with self._lock:
            self.out_of_band.post(ranks, ("routine", health.key, value), is_routine=True)

    def take_routine(self, health: Health) -> Sequence[tuple[int, Any]]:
        with self._lock:
            return self._routine.pop(health.key, ())

    def ask_count(self, health: Health, rank: int) -> None:
        self._send([rank], "count", health.key, None)
        self.expect()

    def leave(self, health: Health, departure: Departure) -> None:
        with self._lock:
            self._left[health.key] = health
            self._publish(health.key, health.members, departure)

    def departures(self, health: Health) -> dict[int, int]:
        heard, dead = self._departures.get(health.key), self._heard_dead()
        if not (heard or dead):
            return {}
        heard, latest = dict(heard or ()), clock.now() - LEAVING_SECONDS
        gone = {rank: how.finished for rank, (when, how) in heard.items() if when < latest}
        for rank in dead.intersection(health.members):
            gone[rank] = heard[rank][1].finished if rank in heard else DEAD.finished
        gone.pop(self.rank, None)
        return gone

    def say_goodbye(self) -> None:
        if not self.has_said_goodbye:
            self.has_said_goodbye = True
            self.out_of_band.detach()
            self._publish(None, range(self.size), Departure())

    def finished(self) -> set[int]:
        """The ranks that have said goodbye, or never will."""
        return {*self._departures.get(None, {}).copy(), *self.neighbours.dead()}

    def gone(self) -> set[int]:
        """The ranks from which no message will come."""
        topics = self._departures.copy().values()
        told = {rank for heard in topics for rank, (_, how) in heard.copy().items() if how == DEAD}
        return told.union(self.neighbours.dead())

    def write_off(self, ranks: set[int]) -> None:
        """Have no rank wait at its exit for these."""
        with self._lock:
            self.out_of_band.publish(None, range(self.size), dict.fromkeys(ranks, DEAD))
            self._note(None, dict.fromkeys(ranks, DEAD))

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
        while self.out_of_band.is_open and not is_settled():
            answers: dict[int, Any] = {}
            with self._lock:
                self.listen()
                if self._leaders.setdefault(topic, self.rank) == self.rank:
                    self._answers[topic] = answers
                    self._send(ranks, "question", topic, question)
            end, awaited = clock.now() + ANSWER_SECONDS, set(ranks) - self.gone() - {self.rank}
            while self._leaders.get(topic) == self.rank and not is_settled():
                if awaited <= answers.keys() or clock.now() > end:
                    return answers.copy()
                self._pause()
            while not is_settled() and clock.now() < end + ANSWER_SECONDS:
                self._pause()
            self._leaders.pop(topic, None)  # if nothing is settled, the leader is stuck itself
        return {}

    def _healths(self) -> list[Health]:
        return list(self.groups.copy().values())

    def _pause(self) -> None:
        time.sleep(0.002)
        self.listen()

    def _send(self, ranks: Sequence[int], *message: Any) -> None:
        with self._lock:
            self.out_of_band.post(ranks, message)

    def _heard_dead(self) -> set[int]:
        latest = clock.now() - DYING_SECONDS
        return {rank for rank, when in self.neighbours.dead().items() if when < latest}

    def _publish(self, topic: Topic, ranks: Sequence[int], own: Departure) -> None:
        """With the deaths on this host, which the ranks of other hosts cannot see."""
        with self._lock:
            dead = self._heard_dead().intersection(ranks) - self._departures.get(topic, {}).keys()
            self.out_of_band.publish(topic, ranks, {self.rank: own} | dict.fromkeys(dead, DEAD))
            self._note(topic, {self.rank: own})

    def _note(self, topic: Any, departures: Departures) -> None:
        if topic is not None and topic not in self.groups and self.rank in departures:
            return  # an echo, after the group was forgotten
        heard, now = self._departures.setdefault(topic, {}), clock.now()
        for rank, how in departures.items():
            heard.setdefault(rank, (now, how))
        if health := self._left.get(topic):
            dead = self._heard_dead().intersection(health.members) - heard.keys()
            if len(heard) + len(dead) == len(health.members):
                del self._left[topic]
                health.note_all_left([*(how for _, how in heard.values()), *[DEAD] * len(dead)])

    def _status(self, health: Health, question: Question) -> RankStatus:
        location, stack = whereabouts(self._main_thread), stack_of(self._main_thread)
        status = health.status(question)
        return replace(status, location=location, stack=stack, history=self.history())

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
            case "answer" if topic in self._answers:
                self._answers[topic][sender] = content
            case "failure" if health:
                self.reported.add(str(content))
                health.adopt(content)
            case "told":
                told = self._told.setdefault(topic, {})
                told.setdefault((sender, content[0]), deque()).append(content[1])
            case "routine":
                self._routine.setdefault(topic, []).append((sender, content))
            case "count":
                self._send(
                    [sender], "told", topic, (ISSUED, health.recorder.count if health else 0)
                )
            case "ping":
                self._send([sender], "pong", None, None)
            case "pong":
                self.unresponsive.discard(sender)
            case "end":
                self.end_was_reported = True
