"""A program compiled for a group."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from collectives.programs import fusion
from collectives.programs.array_type import ArrayType
from collectives.programs.execution.loading import Loader
from collectives.programs.explanation import explain, render
from collectives.programs.fingerprint import fingerprint
from collectives.programs.local_ops import needs_host, upload
from collectives.programs.lowering.schedule import Branch, Launch, Loop, SendOrRecv, Step, walk
from collectives.programs.planning import Planned, plan_program
from collectives.programs.program import Program, on_ranks
from collectives.programs.target import Target
from collectives_runtime.errors import ArgumentError
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.tensors import empty_tensor, is_tensor
from collectives_runtime.ops.numerics import kind_of


def compile_program(
    communicator: Communicator, program: Program, *, optimize: bool = True
) -> "Executable":
    if not isinstance(program, Program):
        raise ArgumentError(
            f"compile takes a Program, not a {type(program).__name__}; "
            "make one with cc.Program.from_hlo(text) or cc.trace(fn, *examples)"
        )
    program = on_ranks(program, communicator.size)
    communicator.agree_on("compile", f"program {fingerprint(program)}, optimize={optimize}")
    target = Target(communicator.job.backend, communicator.topology)
    return Executable(
        communicator, plan_program(program, communicator.size, target, optimize=optimize)
    )


def _involves_host(step: Step) -> bool:
    """Whether the host must see data or a peer, which a graph cannot repeat."""
    if isinstance(step, Loop | Branch):
        return not step.predicate.known_to_host
    return isinstance(step, SendOrRecv) or (
        isinstance(step, Launch) and needs_host(step.instruction)
    )


class Executable:
    """Call it on every rank with that rank's arrays. It returns a tuple of new arrays."""

    def __init__(self, communicator: Communicator, planned: Planned) -> None:
        self.program, self._in_call = planned.program, threading.Lock()
        self._communicator, self._planned, self._memory = communicator, planned, communicator.memory
        self._parameter_types, self._result_types = (
            self.program.parameter_types,
            self.program.result_types,
        )
        self._nbytes = sum(
            (*planned.schedule.slot_sizes, *(t.nbytes for t in self._parameter_types))
        )
        on_gpu = self._memory.xp is not np
        with self._memory.streams.scope(()):
            if on_gpu:
                fusion.precompile(x for x in planned.optimized.walk() if x.opcode == "fusion")
            self._loader = loader = Loader(communicator, planned)
            self._communicators = {communicator, *(owner for owner, _ in loader.plans)}
            self._run: Callable[[Sequence[Array], Sequence[Array]], Any] = loader.launch
            if on_gpu:
                self._warm_up()
                self._use_graphs()

    @property
    def graph_replays(self) -> int:
        """How many calls ran as one CUDA graph."""
        return getattr(self._run, "replays", 0)

    def explain(self) -> str:
        """As `collectives explain` prints it, with the algorithms that this rank loaded."""
        return render(explain(self._planned, self._loader.parts_of))

    def __repr__(self) -> str:
        return f"<Executable of {self.program!r} on {self._planned.target.backend}>"

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if len(arguments) != len(self._parameter_types):
            wanted = ", ".join(map(str, self._parameter_types))
            raise ArgumentError(
                f"{self._who()} takes {len(self._parameter_types)} arguments, not "
                f"{len(arguments)}; pass ({wanted})"
            )
        for communicator in self._communicators:
            communicator.health.check()
        if self._in_call.locked():
            raise ArgumentError(
                f"{self._who()} is running in another thread, and has one set of buffers; "
                "compile one for each thread"
            )
        memory, tensor = self._memory, next(filter(is_tensor, arguments), None)
        arrays: list[Array] = []
        # Every call uses the same scratch buffers, so calls on other streams must come first.
        in_order = self._communicator.order.as_one_call((self, arguments, arrays), self._nbytes)
        with self._in_call, memory.streams.scope(arguments), in_order:
            arrays += [self._dense(x, number) for number, x in enumerate(arguments)]
            if tensor is None:
                results = views = [memory.allocate(t.shape, t.dtype) for t in self._result_types]
            else:
                results = [empty_tensor(tensor, t.shape, t.dtype) for t in self._result_types]
                views = [memory.locate(x, "a result").view for x in results]
            self._run(arrays, views)
        return tuple(results)

    def _who(self) -> str:
        return f"program {self.program.name} on rank {self._communicator.health.rank}"

    def _dense(self, argument: Any, number: int) -> Array:
        memory, wanted = self._memory, self._parameter_types[number]
        if isinstance(argument, int | float | complex | np.generic):
            argument = upload(memory.xp, _as_scalar(argument, wanted.dtype))
        try:
            region = memory.locate(argument, f"argument {number}")
        except ArgumentError as error:
            raise ArgumentError(f"{self._who()}: {error}") from None
        array = region.view
        if array.dtype != wanted.dtype or array.shape != wanted.shape:
            raise ArgumentError(
                f"{self._who()}: argument {number} is {ArrayType(array.dtype, array.shape)}, but "
                f"must be {wanted}; pass this rank's shard, in that type"
            )
        if region.shifts or not memory.is_dense(array):
            array = memory.allocate(wanted.shape, wanted.dtype)
            memory.kernels.copy(array, region)
        return array

    def _warm_up(self) -> None:
        """Load CuPy's kernels now: loading one later could wait for a collective that spins."""
        xp, steps = self._memory.xp, walk(self._planned.schedule.steps)
        if not all(isinstance(s, Launch) and s.instruction.opcode == "fusion" for s in steps):
            arguments, results = (
                [self._memory.allocate(t.shape, t.dtype) for t in types]
                for types in (self._parameter_types, self._result_types)
            )
            for array in arguments + results:
                self._memory.kernels.zero(array)
            self._loader.try_local_steps(arguments, results)
        xp.cuda.get_current_stream().synchronize()
        self._communicator.agree_on("compile", "loaded")

    def _use_graphs(self) -> None:
        from collectives.programs.execution.graphs import GraphReplay, can_capture

        if any(map(_involves_host, walk(self._planned.schedule.steps))):
            return
        # One subgroup may need NCCL where another has our kernels.
        plans = self._loader.plans.values()
        algorithms = {part.algorithm for plan in plans for part in plan.parts}
        meets_on_host = "nccl" in algorithms and self._communicator.bootstrap.why_no_threads
        own = all(map(can_capture, plans)) and not meets_on_host, "nccl" in algorithms
        captures, uses_nccl = zip(*self._communicator.share(own), strict=True)
        if not all(captures):
            return
        in_step = any(uses_nccl)
        self._run = replay = GraphReplay(
            self._loader.launch, self._communicator, self._communicators, plans, in_step=in_step
        )
        for communicator in self._communicators:
            # A graph holds the mappings of arrays that may be freed, and keeps NCCL from closing.
            communicator.before_teardown.append(replay.weak_dropper())


def _as_scalar(number: Any, dtype: np.dtype) -> np.ndarray:
    """A Python number in `dtype` if it is of that kind and range; else in its own type."""
    if type(number) is int and dtype.kind in "iu":
        fits = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    else:
        fits = type(number) in (int, float) and kind_of(dtype) in "fc"
    return np.asarray(number, dtype if fits else None)
