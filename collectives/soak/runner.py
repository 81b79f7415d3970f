"""Runs a soak's script on one rank."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from collectives.api.experts import MoeAllToAll
from collectives.api.group import Group
from collectives.soak.buffers import VERSIONS, CheckedBuffer
from collectives.soak.host import HostSoaker
from collectives.soak.kinds import KINDS
from collectives.soak.operands import SoakOperands
from collectives.soak.script import PASS_BYTES, Stretch, groups_of, stretches
from collectives_runtime.errors import ArgumentError

if TYPE_CHECKING:
    from collectives.soak.gpu import GpuSoaker

#: For inputs, outputs and the gaps between them.
_BUFFER_BYTES = PASS_BYTES * 5 // 2


class WrongResult(NamedTuple):
    #: Counted from 1, over the whole soak.
    call: int
    description: str
    #: A soak of this many calls ends with the same pass.
    calls_to_repeat: int


class SoakOutcome(NamedTuple):
    calls: int = 0
    in_graphs: int = 0
    wrong: WrongResult | None = None


def run_soak(
    world: Group,
    *,
    calls: int,
    seed: int,
    seconds: float = math.inf,
    on_progress: Callable[[int], None] = lambda calls: None,
) -> SoakOutcome:
    """Collective. Ends at the first wrong result, and gives all ranks the same outcome."""
    if world.size < 2:
        raise ArgumentError("soak: one rank has nobody to call; start at least two, with -n")
    deadline = time.monotonic() + seconds
    with ExitStack() as cleanup:
        if world.backend == "cuda":
            cleanup.enter_context(world.xp.cuda.Stream(non_blocking=True))
        rank = _Rank(world, cleanup)
        for outcome in (outcomes := rank.run(seed, calls)):
            on_progress(outcome.calls)
            verdicts = world.all_gather_object((outcome.wrong, time.monotonic() >= deadline))
            wrong = min((wrong for wrong, _ in verdicts if wrong), default=None)
            if wrong or any(is_late for _, is_late in verdicts):
                break
        del outcomes  # and with it the graph, which must go before its arrays and groups
        rank.free()
    return outcome._replace(wrong=wrong)


class _Rank:
    def __init__(self, world: Group, cleanup: ExitStack) -> None:
        self._world, self._soaker = world, _soaker_for(world)
        everyone, *others = groups_of(world.size)
        self._groups = {everyone: world}
        for members in others:
            if group := world.split([members]):
                self._groups[members] = cleanup.enter_context(group)
        self._ordinary = world.xp.empty(_BUFFER_BYTES, "uint8")
        self._mapped = {key: g.empty(_BUFFER_BYTES, "uint8") for key, g in self._groups.items()}
        self._moes: dict[object, MoeAllToAll] = {}

    def run(self, seed: int, calls: int) -> Iterator[SoakOutcome]:
        """Yields this rank's outcome so far, at the same points on all ranks."""
        world, outcome = self._world, SoakOutcome()
        luck, on_gpu = random.Random(f"{seed} rank {world.rank}"), world.backend == "cuda"
        has_kernels = on_gpu and all(world.all_gather_object(self._has_kernels()))
        for stretch in stretches(seed, calls, world.size, on_gpu=on_gpu, has_kernels=has_kernels):
            start = outcome
            for outcome in self._run_stretch(stretch, start, luck):
                yield outcome

    def free(self) -> None:
        for moe in self._moes.values():
            moe.close()
        for members, memory in self._mapped.items():
            self._groups[members].free(memory)

    def _has_kernels(self) -> bool:
        """Whether this machine takes our kernels by itself. Others are not asked to."""
        probe = self._ordinary[:4]
        for group in self._groups.values():
            group.broadcast(probe, out=probe)
        return all(g.recent_calls(1)[0].algorithm == "one-shot" for g in self._groups.values())

    def _run_stretch(
        self, stretch: Stretch, start: SoakOutcome, luck: random.Random
    ) -> Iterator[SoakOutcome]:
        soaker, length = self._soaker, len(stretch.steps)
        buffers = [CheckedBuffer(m, soaker.view) for m in (self._ordinary, *self._mapped.values())]
        issue = self._bind(stretch, buffers, luck)
        soaker.load(buffers)
        for number in range(stretch.passes):
            if number == 1 and stretch.is_graph:  # the first pass was its warm-up
                self._world.synchronize()
                issue = soaker.repeatable(issue)
            soaker.fill(number)
            soaker.pause(luck.random() * soaker.longest_pause)
            issue()
            soaker.check(number)
            if (number + 1) % soaker.batch and number + 1 < stretch.passes:
                continue
            byte, wrong = soaker.first_wrong(), None
            for group in self._groups.values():  # a call that failed is not a wrong result
                group.synchronize()
            if byte:
                version, earlier = byte.pass_number % VERSIONS, byte.pass_number * length
                index, fault = buffers[byte.buffer].describe(byte.offset, version, byte.found)
                description = (
                    f"{stretch.steps[index]}{', in a graph' * bool(stretch.is_graph and earlier)}. "
                    f"On rank {self._world.rank}, in {'mapped' if byte.buffer else 'ordinary'} "
                    f"memory, {fault}"
                )
                first = start.calls + earlier
                wrong = WrongResult(first + index + 1, description, first + length)
            in_graphs = start.in_graphs + stretch.is_graph * number * length
            yield SoakOutcome(start.calls + (number + 1) * length, in_graphs, wrong)

    def _bind(
        self, stretch: Stretch, buffers: list[CheckedBuffer], luck: random.Random
    ) -> Callable[[], None]:
        """Places this rank's arrays, and returns what issues one pass."""
        ordinary, mapped = buffers[0], dict(zip(self._mapped, buffers[1:], strict=True))
        actions: list[Callable[[], Any]] = []
        waits: dict[int, list[_NonBlocking]] = defaultdict(list)
        for index, step in enumerate(stretch.steps):
            if luck.random() < 0.01:
                actions.append(
                    partial(self._soaker.pause, luck.random() * self._soaker.longest_pause)
                )
            if group := self._groups.get(step.members):
                buffer = (
                    mapped[step.members] if step.is_mapped and luck.random() < 0.9 else ordinary
                )
                operands = SoakOperands(step, index, group, buffer, luck, self._moes)
                call = KINDS[step.kind].bind(operands)
                if call and step.lag is None:
                    actions.append(partial(call, algorithm=step.algorithm))
                elif call and step.lag is not None:
                    later = _NonBlocking(partial(call, algorithm=step.algorithm, async_op=True))
                    actions.append(later.start)
                    waits[min(index + step.lag, len(stretch.steps) - 1)].append(later)
            actions += [later.wait for later in waits.pop(index, ())]

        def issue() -> None:
            for action in actions:
                action()

        return issue


class _NonBlocking:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def start(self) -> None:
        self._work = self._call()

    def wait(self) -> None:
        self._work.wait()
        del self._work


def _soaker_for(world: Group) -> "HostSoaker | GpuSoaker":
    if world.backend != "cuda":
        return HostSoaker()
    from collectives.soak.gpu import GpuSoaker

    world.synchronize()
    return GpuSoaker()
