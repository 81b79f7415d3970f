"""One workload as an experiment: who may make its call, and the figures that only calls have."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from collectives.bench.contenders.catalog import LIBRARIES
from collectives.bench.contenders.library import (
    UNRECORDED,
    WINDOW_METHODS,
    WORK_METHODS,
    prepare_library,
)
from collectives.bench.contenders.setup import NEW_RESULT, PYTHON_FLOAT, RankSetup
from collectives.bench.driver import IDLE, Columns, Contender, Experiment, Prepared
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import Timing
from collectives.bench.results.schema import Row
from collectives.bench.results.summary import with_hidden_shares
from collectives.bench.workloads.array_kinds import COLUMN, list_length
from collectives.bench.workloads.workload import NEW_COUNTS, Workload
from collectives_runtime.ops.replica_groups import format_groups


class CallExperiment(Experiment):
    """`setups` has one for each kind of array, and none on a rank that is in no group."""

    def __init__(
        self, job: Job, case: str, workload: Workload, group: Any, setups: Mapping[str, RankSetup]
    ) -> None:
        self.workload, self._group, self._setups = workload, group, setups
        self._problems = [workload.problem(size) for size in workload.group_sizes(job.world.size)]
        #: That of the largest group, which the rows describe.
        self.problem = problem = max(self._problems, key=lambda problem: problem.ranks)
        columns = {
            "case": case,
            "collective": problem.collective,
            "bytes": problem.nbytes,
            "asked_bytes": workload.size,
            "count": problem.count,
            "shape": workload.label,
            "dtype": problem.dtype.name,
            "op": problem.op,
            "root": problem.root,
            "counts": workload.counts,
            "tokens": workload.tokens,
            "ranks": problem.ranks,
            "replica_groups": format_groups(workload.groups) if workload.groups else None,
            "in_place": workload.in_place,
        }
        witness = max(workload.groups, key=len, default=(0,))[0]
        super().__init__(
            job, workload.schedule, columns, problem.bus_factor, workload.checks, witness
        )

    def ours(
        self, arrays: str, algorithm: str, method: str, work: Action | None = None
    ) -> Contender:
        prepare = partial(prepare_library, algorithm=algorithm, work=work)
        return self.contender(arrays, algorithm, method, prepare)

    def contender(
        self,
        arrays: str,
        algorithm: str,
        method: str,
        prepare: Callable[..., Prepared],
        variant: str | None = None,
    ) -> Contender:
        """`prepare` takes a RankSetup, and the method by keyword."""
        setup = self._setups.get(arrays)
        return Contender(
            algorithm,
            lambda: prepare(setup, method=method) if setup else IDLE,
            method,
            variant,
            {"arrays": arrays},
            refusal=self._obstacle(arrays, algorithm, method),
        )

    def figures(self, contender: Contender, timing: Timing) -> Columns:
        columns, problem = timing.columns(), self.problem
        # Timed one by one, a root or the end of a scan takes longer because it has more to do.
        has_roles = problem.root is not None or problem.collective == "scan"
        if has_roles and self.schedule.is_one_by_one:
            columns["straggler"] = None
        if self.schedule.timing != "host":
            columns["busbw_by_group"] = self._busbw_by_group(timing)
            if contender.method not in WORK_METHODS:
                columns["memory_limit_share"] = self._memory_limit_share(timing)
        return columns

    def relate(self, rows: list[Row]) -> list[Row]:
        return with_hidden_shares(rows)

    def finish(self) -> None:
        if self._group is not None:
            self._group.synchronize()
        self.job.device.synchronize()

    def _obstacle(self, arrays: str, algorithm: str, method: str) -> str | None:
        if method == NEW_RESULT and self.workload.in_place:
            return "a new result is never in place"
        if method == NEW_RESULT and self.schedule.timing == "graph":
            return "a graph does not replay the allocation of a result"
        if method in WORK_METHODS and self.schedule.timing == "host":
            return "the time to issue a call says nothing of overlap"
        if method == PYTHON_FLOAT and not self._is_one_float(arrays):
            return "a Python float needs an all_reduce of one float64, in ordinary arrays on CPUs"
        if method == UNRECORDED and (self.workload.groups or arrays not in ("ordinary", "tensor")):
            return "recording is switched off for the whole job, on ordinary arrays or tensors"
        if self.workload.counts in NEW_COUNTS and method in WINDOW_METHODS:
            return "windows are timed with counts that stay the same"
        if list_length(arrays) and algorithm in LIBRARIES:
            return "it takes no lists"
        if list_length(arrays) and method in WINDOW_METHODS:
            return "a list's arrays lie in no larger buffer"
        if arrays == COLUMN and algorithm in LIBRARIES and not LIBRARIES[algorithm].takes_columns:
            return "it takes no columns"
        if arrays == COLUMN and method in (NEW_RESULT, *WINDOW_METHODS, "gather-then-slice"):
            return "columns are timed with another column as `out`"
        return None

    def _is_one_float(self, arrays: str) -> bool:
        call = self.problem.collective, self.problem.count, self.problem.dtype.name, arrays
        return call == ("all_reduce", 1, "float64", "ordinary") and self.job.world.backend == "host"

    def _busbw_by_group(self, timing: Timing) -> dict[str, float]:
        return {
            format_groups([group])[1:-1]: (
                problem.nbytes * problem.bus_factor / timing.time_us_of(group) / 1e3
            )
            for group, problem in zip(self.workload.groups, self._problems, strict=False)
        }

    def _memory_limit_share(self, timing: Timing) -> float | None:
        traffic = sum(problem.least_traffic(self.workload.in_place) for problem in self._problems)
        # Traffic that fits in the cache is not bound by the memory's bandwidth.
        if self.job.memory_limit is None or traffic < 2 * self.job.device.cache_bytes:
            return None
        return traffic / self.job.memory_limit / (timing.time_us / 1e6)
