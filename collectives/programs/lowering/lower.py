"""Turns instructions into steps, and decides which values may overwrite which."""

from collections import Counter
from collections.abc import Iterable, Sequence

from collectives.programs.array_type import ArrayType
from collectives.programs.communication import calls_in
from collectives.programs.ir import (
    COLLECTIVES,
    ORDERED,
    TRANSFERS,
    Computation,
    Instruction,
    regions,
)
from collectives.programs.local_ops import LOCAL
from collectives.programs.lowering.schedule import (
    Branch,
    Buffer,
    BufferCopy,
    Collective,
    DynamicSlice,
    Home,
    HostCompute,
    Launch,
    Loop,
    Operand,
    Place,
    Schedule,
    SendOrRecv,
    Step,
    Wait,
    buffers_of,
)
from collectives.programs.lowering.slots import assign_slots
from collectives_runtime.ops.pointwise import POINTWISE

_ADDRESSING = {"reshape", "dynamic-slice", "dynamic-update-slice"}
_LAUNCHED = (LOCAL - _ADDRESSING) | (COLLECTIVES - {"ragged-all-to-all"}) | {"fusion"}


def lower(entry: Computation, *, fold_updates: bool) -> Schedule:
    arguments = [
        Place(Buffer(Home.ARGUMENT, x.type.nbytes, number), x.type)
        for number, x in enumerate(entry.parameters)
    ]
    scope = _ComputationScope(entry, arguments, Counter(), fold_updates)
    for number, place in enumerate(scope.lower()):
        if place.buffer.home is Home.SCRATCH:  # compute it straight into the caller's result
            place.buffer.home, place.buffer.number = Home.RESULT, number
        else:
            result = Buffer(Home.RESULT, place.type.nbytes, number)
            scope.steps.append(BufferCopy(place, Place(result, place.type)))
    return Schedule(scope.steps, assign_slots(scope.steps))


def _fresh(array_type: ArrayType, home: Home = Home.SCRATCH) -> Place:
    return Place(Buffer(home, array_type.nbytes), array_type)


def _read_by(together: Sequence[Instruction]) -> list[Instruction]:
    """The inputs of a call."""
    operands = [operand for x in together for operand in x.operands]
    return [operands[0], *operands[2:]] if together[0].opcode == "ragged-all-to-all" else operands


def _step(x: Instruction, inputs: tuple[Operand, ...], output: Operand) -> Step:
    if x.opcode in COLLECTIVES:
        return Collective((x,), inputs, (output,))
    return Launch(x, inputs, output)


def _may_overwrite(x: Instruction, position: int, output: int) -> bool:
    """Whether this output of x may be the very array that is its operand at `position`."""
    if x.opcode == "all-reduce-fusion":
        return position == output and x.attributes["epilogue"].may_overwrite(position)
    if x.opcode != "fusion":
        return x.opcode in POINTWISE or x.opcode == "all-reduce"
    body = x.attributes["body"]
    reached = {body.parameters[position]}
    for inner in body.instructions:
        if inner.opcode in ("dot", "reduce", "concatenate"):
            return False
        if not reached.isdisjoint(inner.operands):
            if inner.opcode not in POINTWISE:
                return False
            reached.add(inner)
    return True


class _ComputationScope:
    """Lowers one computation.

    `reads_left` counts, for each buffer, the reads of its contents that are still to be lowered.
    At zero the buffer may be overwritten. An enclosing loop or branch keeps its own read open,
    which protects what it lends to this scope.
    """

    def __init__(
        self,
        computation: Computation,
        arguments: Sequence[Place],
        reads_left: Counter[Buffer],
        fold_updates: bool,
    ) -> None:
        self.computation, self.reads_left, self.fold_updates = computation, reads_left, fold_updates
        self.steps: list[Step] = []
        self.values: dict[Instruction, Operand] = {}
        self.uploaded: dict[Buffer, Buffer] = {}
        self.destinations: dict[Instruction, Buffer] = {}
        self.times_returned = Counter(computation.results)
        self.calls = calls_in(computation)
        #: The collectives that are under way. They keep their reads open.
        self.pending: dict[Instruction, Collective] = {}
        for x, place in zip(computation.parameters, arguments, strict=True):
            self._bind(x, place)

    def lower(self) -> list[Place]:
        folded, last_ordered = {}, None
        for x in self.computation.instructions:
            if x.opcode == "dynamic-update-slice":
                folded[x] = self._folded_into(x, last_ordered)
            elif x.opcode in ORDERED:
                last_ordered = x
        postponed = {x for chain in folded.values() for x in chain}
        for x in self.computation.instructions:
            self._wait_for(x.operands)
            if x in folded:
                self._update(x, folded[x])
            elif x not in postponed and x.opcode not in ("parameter", "get-tuple-element"):
                self._lower(x)
        self._wait_for(list(self.pending))
        return [self._place(x) for x in self.computation.results]

    def lower_into(self, targets: Sequence[Place]) -> list[Step]:
        """Lower so that the results end in `targets`, which the parameters may occupy."""
        for x, target in zip(self.computation.results, targets, strict=True):
            if target.buffer.home is Home.SCRATCH:
                self.destinations[x.operands[0] if x.opcode == "reshape" else x] = target.buffer
        moves = [pair for pair in zip(self.lower(), targets, strict=True) if pair[0] != pair[1]]
        overwritten = {target.buffer for _, target in moves}
        sources = [self._copy(x, x.buffer.home) if x.buffer in overwritten else x for x, _ in moves]
        self.steps += [BufferCopy(x, target) for x, (_, target) in zip(sources, moves, strict=True)]
        self._release(self.computation.results)
        return self.steps

    def _bind(self, x: Instruction, value: Operand) -> None:
        self.values[x] = value
        for buffer in buffers_of(value):
            self.reads_left[buffer] += len(self.computation.users[x]) + self.times_returned[x]

    def _bind_several(self, x: Instruction, places: Sequence[Place]) -> None:
        for pick in self.computation.users[x]:
            self._bind(pick, places[pick.attributes["index"]])

    def _release(self, read: Iterable[Instruction]) -> None:
        for x in read:
            for buffer in buffers_of(self.values[x]):
                self.reads_left[buffer] -= 1

    def _place(self, x: Instruction) -> Place:
        value = self.values[x]
        return value if isinstance(value, Place) else self._copy(value)

    def _copy(self, source: Operand, home: Home = Home.SCRATCH) -> Place:
        target = _fresh(source.type, home)
        self.steps.append(BufferCopy(source, target))
        return target

    def _on_device(self, x: Instruction) -> Operand:
        value = self.values[x]
        if isinstance(value, DynamicSlice) or value.buffer.home is not Home.HOST:
            return value
        if value.buffer not in self.uploaded:
            self.uploaded[value.buffer] = self._copy(value).buffer
        return Place(self.uploaded[value.buffer], value.type)

    def _writable(self, x: Instruction) -> Place:
        """x's own buffer if no read of it is left, or else a copy."""
        place = self._place(x)
        dead = place.buffer.home is Home.SCRATCH and not self.reads_left[place.buffer]
        return place if dead else self._copy(place)

    def _dynamic_slice(
        self, parent: Operand, starts: Sequence[Instruction], part: ArrayType
    ) -> DynamicSlice:
        parent = parent if isinstance(parent, Place) else self._copy(parent)
        return DynamicSlice(parent, tuple(map(self._place, starts)), part.shape, part)

    def _lower(self, x: Instruction) -> None:
        match x.opcode:
            case "constant":
                buffer = Buffer(Home.CONSTANT, x.type.nbytes, value=x.attributes["value"])
                self._bind(x, Place(buffer, x.type))
            case "partition-id" | "replica-id":
                place = _fresh(x.type, Home.HOST)
                asked = Instruction("host-computation", (), x.name, body=Computation((), [x]))
                self.steps.append(HostCompute(asked, (), (place,)))
                self._bind(x, place)
            case "host-computation":
                outputs = tuple(_fresh(result, Home.HOST) for result in x.types)
                self.steps.append(HostCompute(x, tuple(map(self._place, x.operands)), outputs))
                self._bind_several(x, outputs)
            case "reshape" | "async-done":
                self._bind(x, self.values[x.operands[0]]._replace(type=x.type))
            case "window" | "dynamic-slice":
                window = self._dynamic_slice(self._on_device(x.operands[0]), x.operands[1:], x.type)
                self._bind(x, window if x.opcode == "window" else self._copy(window))
            case "while":
                return self._loop(x)
            case "conditional":
                self._branch(x)
            case _ if x.opcode in TRANSFERS:
                self._transfer(x)
            case "all-reduce-fusion":
                return self._reduce_with_epilogue(x)
            case _ if x in self.calls and not self._is_plain(x):
                return self._communicate(self.calls[x]) if x is self.calls[x][0] else None
            case _:
                return self._launch(x)
        return self._release(x.operands)

    def _launch(self, x: Instruction) -> None:
        inputs = tuple(map(self._on_device, x.operands))
        self._release(x.operands)
        output = self._output(x, 0, inputs, self.destinations.get(x))
        self.steps.append(_step(x, inputs, output))
        self._bind(x, output)

    def _reduce_with_epilogue(self, x: Instruction) -> None:
        inputs = tuple(map(self._on_device, x.operands))
        self._release(x.operands)
        wanted = {
            y.attributes["index"]: self.destinations.get(y) for y in self.computation.users[x]
        }
        outputs = [self._output(x, at, inputs, wanted.get(at)) for at in range(len(x.types))]
        self.steps.append(Collective((x,), inputs, tuple(outputs)))
        self._bind_several(x, outputs)

    def _output(
        self, x: Instruction, index: int, inputs: Sequence[Operand], buffer: Buffer | None
    ) -> Place:
        """In `buffer`, where the value should end, if nothing needs what that holds."""
        usable = (
            buffer is not None
            and not self.reads_left[buffer]
            and all(
                isinstance(value, Place) and _may_overwrite(x, position, index)
                for position, value in enumerate(inputs)
                if buffer in buffers_of(value)
            )
        )
        return Place(buffer, x.types[index]) if buffer and usable else _fresh(x.types[index])

    def _is_started(self, x: Instruction) -> bool:
        return any(user.opcode == "async-done" for user in self.computation.users[x])

    def _is_plain(self, x: Instruction) -> bool:
        """Whether a collective is one blocking call on one array, and so like any other op."""
        return len(self.calls[x]) == len(x.operands) == 1 and not self._is_started(x)

    def _communicate(self, together: Sequence[Instruction]) -> None:
        first = together[0]
        self._wait_for(_read_by(together))
        if first.opcode == "ragged-all-to-all":  # it writes over its second operand
            self._release(first.operands[1:2])
            outputs = [self._writable(first.operands[1])]
        else:
            outputs = [_fresh(x.type) for x in together]
        # The runtime addresses a window itself, unless that has been reshaped.
        inputs = [
            self._copy(x) if isinstance(x, DynamicSlice) and x.sizes != x.type.shape else x
            for x in map(self._on_device, _read_by(together))
        ]
        is_async = any(map(self._is_started, together))
        step = Collective(tuple(together), tuple(inputs), tuple(outputs), is_async)
        self.steps.append(step)
        for x, output in zip(together, outputs, strict=True):
            self._bind(x, output)
        if is_async:
            self.pending.update(dict.fromkeys(together, step))
        else:
            self._release(_read_by(together))

    def _wait_for(self, values: Iterable[Instruction]) -> None:
        for step in filter(None, map(self.pending.get, values)):
            if self.steps[-1] is step:  # there is nothing to overlap with
                self.steps[-1] = step._replace(is_async=False)
            else:
                self.steps.append(Wait(step))
            self._release(_read_by(step.together))
            for x in step.together:
                del self.pending[x]

    def _transfer(self, x: Instruction) -> None:
        inputs = list(map(self._place, x.operands))
        if x.opcode == "send" and inputs[0].buffer.home is Home.HOST:
            inputs = [self._copy(inputs[0])]
        outputs = [_fresh(t, Home.HOST if x.opcode == "recv" else Home.SCRATCH) for t in x.types]
        self.steps.append(SendOrRecv(x, tuple(inputs), tuple(outputs)))
        for output in outputs:
            self._bind(x, output)

    def _folded_into(
        self, update: Instruction, last_ordered: Instruction | None
    ) -> list[Instruction]:
        """The op that can write straight into the update's window, and any view after it."""
        chain = [update.operands[1]]
        is_pick = chain[0].opcode == "get-tuple-element" and len(chain[0].operands[0].types) == 1
        # The op then runs where the update stands, which must not take it past another call.
        if chain[0].opcode == "reshape" or (is_pick and chain[0].operands[0] is last_ordered):
            chain.insert(0, chain[0].operands[0])
        private = all(self.computation.sole_user(x) for x in chain)
        alone = chain[0].opcode in _LAUNCHED and len(self.calls.get(chain[0], ())) <= 1
        return chain if self.fold_updates and private and alone else []

    def _update(self, x: Instruction, folded: list[Instruction]) -> None:
        target, update, *starts = x.operands
        sources = folded[0].operands if folded else (update,)
        inputs = tuple(map(self._on_device, sources))
        # Thunks behave as if an input that overlaps their window had been copied first.
        self._release([target, *sources])
        result = self._writable(target)
        window = self._dynamic_slice(result, starts, update.type)
        self._release(starts)
        if folded:
            self.steps.append(_step(folded[0], inputs, window._replace(type=folded[0].type)))
        else:
            self.steps.append(BufferCopy(inputs[0], window))
        self._bind(x, result)

    def _inner(self, region: Computation, arguments: Sequence[Place]) -> "_ComputationScope":
        return _ComputationScope(region, arguments, self.reads_left, self.fold_updates)

    def _loop(self, x: Instruction) -> None:
        condition, body = regions(x)
        on_host = set(x.attributes.get("on_host", ()))
        carried, lent = [], []
        for index, operand in enumerate(x.operands):
            if body.results[index] is body.parameters[index]:
                carried.append(self._place(operand))
                lent.append(operand)
            else:
                self._release([operand])
                counter = index in on_host
                place = self._place(operand)
                carried.append(self._copy(place, Home.HOST) if counter else self._writable(operand))
        state = [place.buffer for place in carried]
        self.reads_left.update(state)  # the condition must leave the state alone
        test = self._inner(condition, carried)
        (predicate,) = test.lower()
        test._release(condition.results)
        self.reads_left.subtract(state)
        steps = self._inner(body, carried).lower_into(carried)
        self.steps.append(Loop(x, tuple(carried), test.steps, predicate, steps))
        self._bind_several(x, carried)
        self._release(lent)

    def _branch(self, x: Instruction) -> None:
        index, *shared = map(self._place, x.operands)
        outputs = [_fresh(result) for result in x.types]
        branches = [self._inner(branch, shared).lower_into(outputs) for branch in regions(x)]
        self.steps.append(Branch(x, index, branches))
        self._bind_several(x, outputs)
