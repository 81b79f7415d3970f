"""Turns each step of a schedule into an action that only launches."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.programs import fusion
from collectives.programs.execution.arrays import Arrays
from collectives.programs.execution.collective_plans import CollectivePlans
from collectives.programs.execution.messages import Messages
from collectives.programs.ir import Instruction
from collectives.programs.local_ops import evaluate_computation, run_into
from collectives.programs.lowering.schedule import (
    Branch,
    BufferCopy,
    Collective,
    DynamicSlice,
    Home,
    HostCompute,
    Launch,
    Loop,
    Operand,
    Place,
    SendOrRecv,
    Step,
    Wait,
)
from collectives.programs.planning import Planned
from collectives.programs.program import ids_of
from collectives_runtime.execution.address_computation import on_any_arrays
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.work import Work
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.memory.foreign import Array

Action = Callable[[], Any]
# Called as `operation(*inputs, out=array)`.
Operation = Callable[..., Any]
# How many iterations' offsets a loop remembers from one call to the next.
REMEMBERED_ITERATIONS = 4096


def _is_launch(step: Step) -> bool:
    if isinstance(step, BufferCopy):
        return isinstance(step.target, DynamicSlice) or not step.target.known_to_host
    return isinstance(step, Launch | Collective)


class Loader:
    """Loads a planned program on this rank. Collective, because it splits groups."""

    def __init__(self, communicator: Communicator, planned: Planned) -> None:
        self._memory = communicator.memory
        self._ids = ids_of(communicator.position, *planned.ranks)
        self._arrays = Arrays(self._memory, planned.schedule.slot_sizes)
        self._collectives, self._messages = CollectivePlans(communicator), Messages(communicator)
        self.plans, self.parts_of = self._collectives.plans, self._collectives.parts_of
        #: Without threads, a started collective on the host runs at once.
        self._overlaps = self._memory.is_device or not communicator.bootstrap.why_no_threads
        self._works: dict[Instruction, Work] = {}
        self._local_actions: list[Action] = []
        # Actions share this cell, not the loader: a cycle would delay freeing the buffers.
        self._launches = [0]
        self._run = self._load(planned.schedule.steps)

    def launch(self, arguments: Sequence[Array], results: Sequence[Array]) -> int:
        """Launch every step, and return how many launches that took."""
        self._launches[0] = 0
        self._arrays.bind(arguments, results)
        try:
            self._run()
            self._messages.finish()
        finally:
            self._arrays.unbind()
        return self._launches[0]

    def try_local_steps(self, arguments: Sequence[Array], results: Sequence[Array]) -> None:
        """Launch, once each, the steps that neither communicate nor steer."""
        self._arrays.bind(arguments, results)
        for action in self._local_actions:
            action()
        self._arrays.unbind()

    def _load(self, steps: Sequence[Step]) -> Action:
        actions = []
        for step in steps:
            match step:
                case Launch():
                    actions.append(self._launch(step))
                case Collective():
                    actions.append(self._collective(step))
                case Wait():
                    actions.append(self._wait(step))
                case SendOrRecv():
                    actions.append(self._transfer(step))
                case BufferCopy():
                    actions.append(self._copy(step))
                case HostCompute():
                    actions.append(self._host_compute(step))
                case Loop():
                    actions.append(self._loop(step))
                case Branch():
                    actions.append(self._branch(step))
            if isinstance(step, Launch | BufferCopy):
                self._local_actions.append(actions[-1])
        launches, count = self._launches, sum(map(_is_launch, steps))

        def run() -> None:
            launches[0] += count
            for action in actions:
                action()

        return run

    def _on_windows(
        self, inner: Operation, x: Instruction, operands: Sequence[Operand]
    ) -> Operation:
        windows = [side for side in operands if isinstance(side, DynamicSlice)]
        if not windows or (
            isinstance(inner, Plan) and all(w.sizes == w.type.shape for w in windows)
        ):
            return inner
        shapes, result_shape = [operand.shape for operand in x.operands], x.shape

        def reshaped(*inputs: Array, out: Array) -> None:
            dense = [array.reshape(shape) for array, shape in zip(inputs, shapes, strict=True)]
            inner(*dense, out=out.reshape(result_shape))

        return on_any_arrays(reshaped, self._memory, overwrites_out=True)

    def _calling(
        self, inner: Operation, x: Instruction, inputs: Sequence[Operand], output: Operand
    ) -> Action:
        thunk, table = self._on_windows(inner, x, (*inputs, output)), self._arrays.table
        read, written = list(map(self._arrays.index, inputs)), self._arrays.index(output)
        return lambda: thunk(*[table[index] for index in read], out=table[written])

    def _launch(self, step: Launch) -> Action:
        x, xp = step.instruction, self._memory.xp
        inner = fusion.load(x, xp) if x.opcode == "fusion" else functools.partial(run_into, xp, x)
        return self._calling(inner, *step)

    def _collective(self, step: Collective) -> Action:
        plan = self._collectives.plan(step.together)
        if plan is None:  # a broadcast gives zeros to those that it leaves out
            return self._zeros(step.outputs)
        table = self._arrays.table
        inputs, outputs = (
            list(map(self._arrays.index, side)) for side in (step.inputs, step.outputs)
        )

        is_plural = plan.call.is_plural

        def arrays(indices: list[int]) -> Any:
            return [table[at] for at in indices] if is_plural or indices[1:] else table[indices[0]]

        if step.is_async and self._overlaps:
            works, key = self._works, step.instruction

            def start() -> None:
                works[key] = plan.start(arrays(inputs), arrays(outputs), user_frame())

            return start
        if len(inputs) == 1 and not is_plural:
            return self._calling(plan, step.instruction, step.inputs, step.outputs[0])
        return lambda: plan(arrays(inputs), out=arrays(outputs))

    def _zeros(self, outputs: Sequence[Operand]) -> Action:
        zero, table = self._memory.kernels.zero, self._arrays.table
        clear = on_any_arrays(lambda *, out: zero(out), self._memory, overwrites_out=True)
        written = list(map(self._arrays.index, outputs))
        return lambda: [clear(out=table[index]) for index in written]

    def _wait(self, step: Wait) -> Action:
        works, key = self._works, step.started.instruction
        return lambda: key in works and works.pop(key).wait()

    def _transfer(self, step: SendOrRecv) -> Action:
        x, messages, table = step.instruction, self._messages, self._arrays.table
        if x.opcode == "send":
            send = messages.sender(x.attributes["pairs"], x.operands[0].type)
            read = self._arrays.index(step.inputs[0])
            return lambda: send(table[read])
        if x.opcode == "recv":
            recv, cell = messages.receiver(**x.attributes), self._arrays.on_host(step.outputs[0])
            return lambda: cell.fill(recv())
        ticket, written = self._reader(step.inputs[0]), self._arrays.index(step.outputs[0])
        return lambda: messages.deliver(x.name, ticket(), table[written])

    def _copy(self, step: BufferCopy) -> Action:
        source, target = step
        arrays, table, copy = self._arrays, self._arrays.table, self._memory.kernels.copy
        if isinstance(source, Place) and isinstance(target, Place):
            if target.buffer.home is Home.HOST:
                return functools.partial(np.copyto, arrays.on_host(target), arrays.on_host(source))
            if source.buffer.home is Home.HOST:  # by kernel argument, which a graph can capture
                cell, written = arrays.on_host(source), arrays.index(target)
                copyto = self._memory.xp.copyto
                return lambda: copyto(table[written], cell.flat[0])
        read, written = arrays.index(source), arrays.index(target)
        return lambda: copy(table[written], table[read])

    def _host_compute(self, step: HostCompute) -> Action:
        body, ids = step.instruction.attributes["body"], self._ids
        inputs, outputs = (list(map(self._arrays.on_host, side)) for side in step[1:])

        @functools.lru_cache(REMEMBERED_ITERATIONS)
        def values_at(*counters: int) -> list[np.ndarray]:
            return evaluate_computation(body, [cell.copy() for cell in inputs], ids)

        def compute() -> None:
            for cell, value in zip(outputs, values_at(*[c.item() for c in inputs]), strict=True):
                cell[...] = value

        return compute

    def _reader(self, place: Place) -> Callable[[], int]:
        if place.known_to_host:
            return self._arrays.on_host(place).item
        table, index = self._arrays.table, self._arrays.index(place)
        return lambda: table[index].item()

    def _loop(self, step: Loop) -> Action:
        condition, body = self._load(step.condition), self._load(step.body)
        goes_on = self._reader(step.predicate)

        def loop() -> None:
            condition()
            while goes_on():
                body()
                condition()

        return loop

    def _branch(self, step: Branch) -> Action:
        branches, chosen = list(map(self._load, step.branches)), self._reader(step.predicate)

        def branch() -> None:
            index = chosen()
            branches[index if 0 <= index < len(branches) else -1]()

        return branch
