"""A benchmark of collectives: every algorithm is timed on every workload."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain, groupby, product
from typing import Any, NamedTuple

import numpy as np

from collectives.bench.calls.experiment import CallExperiment
from collectives.bench.calls.overlap import work_as_long_as
from collectives.bench.calls.sweep import sweep_contender
from collectives.bench.case import Case
from collectives.bench.contenders import nccl, symmetric_memory
from collectives.bench.contenders.catalog import LIBRARIES
from collectives.bench.contenders.library import WINDOW_METHODS, WORK_METHODS
from collectives.bench.contenders.setup import NEW_RESULT, RankSetup
from collectives.bench.driver import CHECKED_CALLS, Contender
from collectives.bench.errors import ConfigError, OutOfMemory
from collectives.bench.harness.arrays import ArrayLibrary, array_library
from collectives.bench.harness.job import Job
from collectives.bench.results.schema import Outcomes, Skip
from collectives.bench.sizes import format_size
from collectives.bench.workloads.array_kinds import (
    COLUMN,
    DENSE_KINDS,
    GRID_WIDTH,
    kind_obstacle,
    make_operands,
)
from collectives.bench.workloads.operands import Layout
from collectives.bench.workloads.reference import expected_result
from collectives.bench.workloads.workload import Workload
from collectives_runtime.errors import ArgumentError

# The expected result, a piece of it in the making, and a GPU's result fetched for comparison.
_COPIES_TO_CHECK = 3


class _Pool(NamedTuple):
    """The bytes in which operands of one kind are laid out; None unless dense and in a group."""

    library: ArrayLibrary
    memory: Any


@dataclass(frozen=True)
class CollectiveCase(Case):
    workloads: Sequence[Workload]
    algorithms: Sequence[str] = ("auto",)
    methods: Sequence[str] = ("direct",)
    most_blocks: int | None = None

    @property
    def preferred_ranks(self) -> int | None:
        ids = [rank for workload in self.workloads for rank in chain(*workload.groups)]
        return max(ids) + 1 if ids else None

    def length(self) -> int:
        return len(self.workloads)

    def check(self, job: Job) -> None:
        needed = self.preferred_ranks or 1
        if needed > job.world.size:
            raise ConfigError(
                f"{self.name}: its replica groups need {needed} ranks, and this job has "
                f"{job.world.size}; run it with -n {needed}"
            )
        on_device, on_host = np.min(job.gather(job.free_bytes_per_rank()), axis=0).tolist()
        for workload in self.workloads:
            for layout in self._layouts(job, workload):
                self._check_fits(job, layout, workload.arrays, on_device, on_host)

    def run(self, job: Job) -> Iterator[Outcomes]:
        for (groups, kinds), run in groupby(self.workloads, lambda w: (w.groups, w.arrays)):
            workloads, group = list(run), job.group(groups)
            for name in filter(LIBRARIES.__contains__, self.algorithms):
                LIBRARIES[name].connect(job, groups)
            sizes = [layout.nbytes for w in workloads for layout in self._layouts(job, w)]
            pools, skips = {}, []
            with ExitStack() as stack:
                for kind in kinds:
                    try:
                        library = array_library(job, kind)
                    except ArgumentError as error:
                        skips.append(Skip(f"{self.name}: {kind} arrays", str(error)))
                        continue
                    memory = _memory(group, kind, library, max(sizes, default=1))
                    pools[kind] = _Pool(library, stack.enter_context(memory))
                for workload in workloads:
                    yield [*self._measure(job, workload, group, pools), *skips]

    def _layouts(self, job: Job, workload: Workload) -> list[Layout]:
        """Return a layout for each call that some rank makes; none if the workload is skipped."""
        with suppress(ArgumentError):
            sizes = set(workload.group_sizes(job.world.size))
            return [
                self._layout(job, workload, size, position)
                for size in sizes
                for position in range(size if workload.differs_by_position else 1)
            ]
        return []

    def _layout(self, job: Job, workload: Workload, ranks: int, position: int) -> Layout:
        margins = any(method in WINDOW_METHODS for method in self.methods)
        problem, cache_bytes = workload.problem(ranks, position), job.device.cache_bytes
        return Layout(problem, workload.schedule, cache_bytes, workload.in_place, margins)

    def _check_fits(
        self, job: Job, layout: Layout, kinds: Sequence[str], on_device: int, on_host: int
    ) -> None:
        problem = layout.problem
        buffers, checking = layout.nbytes, _COPIES_TO_CHECK * (problem.nbytes + 2 * layout.margin)
        if NEW_RESULT in self.methods:
            buffers += CHECKED_CALLS * problem.nbytes
        if "gather-then-slice" in self.methods:
            buffers += problem.ranks * problem.nbytes * len(self.algorithms)
        if "copy-and-call" in self.methods:
            buffers += 2 * problem.nbytes * layout.slots * len(self.algorithms)
        buffers *= len(kinds)
        if COLUMN in kinds:
            buffers += GRID_WIDTH * problem.nbytes * layout.slots
            checking += GRID_WIDTH * problem.nbytes
        if "torch" in self.algorithms and job.world.backend == "cuda":
            layout_for = partial(symmetric_memory.torch_layout, layout)
            buffers += max(layout_for(variant).nbytes for variant in symmetric_memory.VARIANTS)
        if "nccl-window" in self.algorithms and job.world.backend == "cuda":
            buffers += 2 * nccl.window_bytes(layout.nbytes)  # Those of smaller sizes stay.
        needs = [("host", buffers + checking, on_host)]
        if job.world.backend == "cuda":
            needs = [("GPU", buffers, on_device), ("host", checking, on_host)]
        for kind, needed, free in needs:
            if needed > free:
                raise OutOfMemory(
                    f"{self.name}: {problem.collective} of {format_size(problem.nbytes)} needs "
                    f"{format_size(needed)} of {kind} memory on each rank, and "
                    f"{format_size(free)} is free for each; lower the largest size, as with "
                    f"-e {1 << max(0, (problem.nbytes * free // needed).bit_length() - 1)}"
                )

    def _measure(
        self, job: Job, workload: Workload, group: Any, pools: Mapping[str, _Pool]
    ) -> Outcomes:
        try:
            obstacles = {kind: _obstacle(job, workload, kind) for kind in pools}
            pools = {kind: pool for kind, pool in pools.items() if not obstacles[kind]}
            setups = self._setups(job, workload, group, pools)
            experiment = CallExperiment(job, self.name, workload, group, setups)
        except ArgumentError as error:
            return [Skip(f"{self.name}: {workload.collective}", str(error))]
        return [
            *experiment.measure(c for kind in pools for c in self._contenders(experiment, kind)),
            *(Skip(f"{self.name}: {kind} arrays", why) for kind, why in obstacles.items() if why),
        ]

    def _setups(
        self, job: Job, workload: Workload, group: Any, pools: Mapping[str, _Pool]
    ) -> dict[str, RankSetup]:
        # Any group's refusal is everyone's, and each rank can work that out alone.
        if group is None or not self._layouts(job, workload):
            return {}
        layout, setups = self._layout(job, workload, group.size, group.rank), {}
        expected = lru_cache(1)(
            partial(expected_result, layout.problem, tuple(group.members), group.rank)
        )
        for kind, (library, memory) in pools.items():
            operands = make_operands(kind, job.device, layout, memory, group, library)
            setups[kind] = RankSetup(job, workload, group, layout.problem, operands, expected)
        return setups

    def _contenders(self, experiment: CallExperiment, arrays: str) -> Iterator[Contender]:
        work_for = cache(partial(work_as_long_as, experiment, arrays))
        for algorithm, method in product(self.algorithms, self.methods):
            if algorithm == "sweep":
                yield sweep_contender(experiment, arrays, method, self.most_blocks)
            elif algorithm not in LIBRARIES:
                work = work_for(algorithm) if method in WORK_METHODS else None
                yield experiment.ours(arrays, algorithm, method, work)
        for name in filter(self.algorithms.__contains__, LIBRARIES):
            prepare, methods = LIBRARIES[name].prepare, LIBRARIES[name].methods
            for method in dict.fromkeys(m if m in methods else "direct" for m in self.methods):
                for variant in methods[method]:
                    bound = partial(prepare, variant=variant) if variant else prepare
                    yield experiment.contender(arrays, name, method, bound, variant)


def _obstacle(job: Job, workload: Workload, kind: str) -> str | None:
    """Say why some group cannot use this kind of array. Every rank finds the same."""
    problems = map(workload.problem, workload.group_sizes(job.world.size))
    return next(filter(None, (kind_obstacle(kind, p, workload.in_place) for p in problems)), None)


@contextmanager
def _memory(group: Any, kind: str, library: ArrayLibrary, nbytes: int) -> Iterator[Any]:
    if group is None or kind not in DENSE_KINDS:
        yield None
    elif kind != "group.empty":
        yield library.allocator((nbytes,), np.dtype(np.uint8))()
    else:
        memory = group.empty(nbytes, np.uint8)
        yield memory
        # Not after an error: freeing is collective, and closing the group frees it anyway.
        group.free(memory)
