"""Timing compiled programs through the public interface, with every result checked."""

import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import collectives as cc
from collectives.bench.case import ProblemCase
from collectives.bench.config.keys import FLOATS, dtype_among
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.driver import Contender, Experiment, Prepared
from collectives.bench.errors import ConfigError
from collectives.bench.fusions import recipes
from collectives.bench.fusions.kernel_clock import time_kernels
from collectives.bench.fusions.recipes import ProgramProblem
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule, Subject, Timing
from collectives.bench.results.schema import PROGRAM, Outcomes, Row
from collectives.programs.explanation import explain
from collectives.programs.interpreter import interpret
from collectives_runtime.ops.numerics import FLOAT32

_MOST_INPUT_SETS = 4
_BY_KERNELS = "kernel"


class ProgramCase(ProblemCase[ProgramProblem]):
    collective = PROGRAM
    required_keys, optional_keys = ("program", "shape"), ("dtype", "weights")
    parse_algorithm = choice(("fused", "unfused", "jax.jit", "copy"))
    usual_algorithms, usual_schedule = ("fused", "unfused"), RoundSchedule(rounds=5)

    @staticmethod
    def read_problems(entry: YamlSection) -> list[ProgramProblem]:
        program = entry.value("program", choice(recipes.RECIPES), "")
        names = recipes.RECIPES[program].dimensions

        def parse_shape(text: str) -> tuple[int, ...]:
            lengths = re.split(r"\s*x\s*", text)
            if len(lengths) != len(names):
                raise ValueError(f"{program} takes {' x '.join(names)}, found {text!r}")
            return tuple(map(integer(1), lengths))

        dtype = entry.value("dtype", dtype_among(FLOATS), FLOAT32)
        weights = entry.value("weights", dtype_among((*FLOATS, "int8")), dtype)
        return [ProgramProblem(program, entry.value("shape", parse_shape, ()), dtype, weights)]

    @property
    def preferred_ranks(self) -> int | None:
        return None if any(problem.communicates for problem in self.problems) else 1

    def check(self, job: Job) -> None:
        if "jax.jit" in self.algorithms and self.preferred_ranks is None:
            raise ConfigError(f"{self.name}: jax.jit cannot join our all-reduce; leave it out")
        if "jax.jit" in self.algorithms and job.world.size > 1:
            raise ConfigError(f"{self.name}: jax.jit is timed on one rank; use -n 1")

    def measure(self, job: Job, problem: ProgramProblem) -> Outcomes:
        experiment = _ProgramExperiment(job, self, problem)
        return experiment.measure(c for name in self.algorithms for c in experiment.named(name))


class _ProgramExperiment(Experiment):
    """A problem's inputs, and the result that the NumPy interpreter gives."""

    def __init__(self, job: Job, case: ProgramCase, problem: ProgramProblem) -> None:
        world, self._problem = job.world, problem
        by_rank = [problem.arguments(seed=rank) for rank in range(world.size)]
        self._arguments = by_rank[world.rank]
        self._program = cc.trace(partial(problem.recipe.function, cc.ops), *self._arguments)
        (self._expected,) = interpret(self._program, by_rank)[world.rank]
        self._on_gpu = world.backend == "cuda"
        # Copies at other addresses keep a call from finding its inputs in the GPU's cache.
        self._set_count = _MOST_INPUT_SETS if self._on_gpu else 1
        wants_jax = "jax.jit" in case.algorithms
        self._why_not_jax = _why_not_jax(job) if wants_jax else None
        by_kernels = self._on_gpu and wants_jax and not self._why_not_jax
        # Each input read once and the result written once.
        nbytes = sum(x.nbytes for x in (*self._arguments, self._expected))
        columns = case.columns(problem, nbytes, rotate=self._set_count > 1)
        # Rows with equal shapes share a baseline, and a product's label lacks its program.
        if len({each.program for each in case.problems if each.label == problem.label}) > 1:
            columns["shape"] = f"{problem.program} {problem.label}"
        timing = _BY_KERNELS if by_kernels else "eager"
        super().__init__(job, replace(case.schedule, timing=timing), columns)

    def named(self, algorithm: str) -> Iterator[Contender]:
        if algorithm == "copy":
            yield Contender(algorithm, self._copy)
        elif algorithm != "jax.jit":
            yield Contender(algorithm, partial(self._ours, optimize=algorithm == "fused"))
        else:
            functions: dict[str | None, Callable[..., Any]] = {None: self._problem.recipe.function}
            if self._problem.multiplies and self._problem.dtype.itemsize < 4:
                functions["float32 product"] = recipes.quantised_product_in_float32
            for variant, function in functions.items():
                prepare = partial(self._jax, function)
                yield Contender(algorithm, prepare, variant=variant, refusal=self._why_not_jax)

    def time(self, contenders: Sequence[Contender], schedule: RoundSchedule) -> list[Timing]:
        if schedule.timing != _BY_KERNELS:
            return super().time(contenders, schedule)
        subjects = [each.prepared.subject for each in contenders]
        return time_kernels(self.job.device.xp, subjects, schedule.rounds)

    def relate(self, rows: list[Row]) -> list[Row]:
        copy = next((row for row in rows if row.algorithm == "copy"), None)
        return [
            replace(row, memory_limit_share=copy.time_us / row.time_us)
            if copy and row is not copy
            else row
            for row in rows
        ]

    def _ours(self, optimize: bool) -> Prepared:
        device = self.job.device
        executable = self.job.world.compile(self._program, optimize=optimize)
        calls = self._on_each_set(executable, [device.xp.asarray(x) for x in self._arguments])

        def wrong_in(results: Any) -> int:
            return self._problem.count_wrong(device.download(results[0]), self._expected, ours=True)

        # The first call launches step by step; later ones replay a graph on a GPU.
        at_first = wrong_in(calls[0]())
        return Prepared(
            Subject(calls),
            lambda: {"ran": _kernel_kinds(executable)},
            lambda draw, returned: max(at_first, wrong_in(returned[-1])),
        )

    def _jax(self, function: Callable[..., Any]) -> Prepared:
        import jax

        on_gpu, compiled = self._on_gpu, jax.jit(partial(function, jax.numpy))

        def call(*arrays: Any) -> Any:
            return compiled(*arrays) if on_gpu else compiled(*arrays).block_until_ready()

        def count_wrong(draw: int, returned: list[Any]) -> int:
            return self._problem.count_wrong(np.asarray(returned[-1]), self._expected, ours=False)

        first = jax.device_put(self._arguments, jax.devices("cuda" if on_gpu else "cpu")[0])
        subject = Subject(self._on_each_set(call, first))
        return Prepared(subject, lambda: {"ran": f"jax {jax.__version__}"}, count_wrong)

    def _copy(self) -> Prepared:
        """Moves as many bytes as the program must."""
        xp = self.job.device.xp
        pairs = [self.job.copy_buffers(self.columns["bytes"] // 2) for _ in range(self._set_count)]
        target, source = pairs[-1]
        return Prepared(
            Subject([partial(xp.copyto, *pair) for pair in pairs]),
            lambda: {"ran": "copy"},
            lambda draw, returned: int(xp.count_nonzero(target != source)),
        )

    def _on_each_set(self, function: Callable[..., Any], first: list[Any]) -> list[Action]:
        sets = [first, *([x.copy() for x in first] for _ in range(self._set_count - 1))]
        return [partial(function, *arrays) for arrays in sets]


def _kernel_kinds(executable: Any) -> str:
    kinds = [thunk["kind"] for thunk in explain(executable._planned)["thunks"]]
    return " + ".join(kinds) if len(kinds) <= 4 else f"{len(kinds)} ops"


def _why_not_jax(job: Job) -> str | None:
    if importlib.util.find_spec("jax") is None:
        return "JAX is not installed"
    # JAX would otherwise take three quarters of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if job.world.backend == "cuda" and jax.default_backend() != "gpu":
        return "JAX sees no GPU; pip install 'jax[cuda13]'"
    return None
