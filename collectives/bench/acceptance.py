"""A run's verdict: every group's bus bandwidth against its floors, and costs against limits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from collectives.bench.case import Benchmark
from collectives.bench.costs import judge_costs
from collectives.bench.results.labels import counted, implementation_label, size_label
from collectives.bench.results.schema import Row
from collectives.bench.sizes import format_size
from collectives_runtime.ops.replica_groups import parse_groups

PASS, FAIL = "PASS", "FAIL"
_ALL = "all"


@dataclass(frozen=True)
class Reading:
    """One group in one row. `group` is "all" for the whole job."""

    row: Row
    group: str
    busbw: float
    floor: float
    slowest_rank: int

    @property
    def passes(self) -> bool:
        return self.busbw >= self.floor and not self.row.wrong

    @property
    def headroom(self) -> tuple[float, float]:
        """Orders readings from the worst. A floor of 0 leaves only the bandwidth to go by."""
        return self.busbw / self.floor if self.floor else float("inf"), self.busbw


@dataclass(frozen=True)
class Verdict:
    #: For each curve, every group at the size where one of them is nearest to failing.
    readings: list[Reading]
    remarks: list[str]
    #: Empty if the machine is accepted.
    failures: list[str]
    #: What holds if it is.
    claim: str

    @property
    def word(self) -> str:
        return FAIL if self.failures else PASS


def with_floor(row: Row, benchmark: Benchmark) -> Row:
    """A baseline is there to be compared with, and is not judged."""
    reached = [floor.busbw for floor in benchmark.floors if floor.from_bytes <= row.nominal_bytes]
    if not reached or row.is_host_time or row.algorithm in benchmark.baselines:
        return row
    return replace(row, min_busbw=reached[-1])


def judge(
    rows: Sequence[Row], benchmarks: Sequence[Benchmark], hosts: Sequence[str]
) -> Verdict | None:
    """Return None if no benchmark sets a floor or a cost. `hosts` has one for each rank."""
    with_floors = [benchmark for benchmark in benchmarks if benchmark.floors]
    with_costs = [b for b in benchmarks if b.max_cost is not None and b.runs_on(len(hosts))]
    if not (with_floors or with_costs):
        return None
    judged = [list(_readings(row)) for row in rows if row.min_busbw is not None]
    runnable = [benchmark for benchmark in with_floors if benchmark.runs_on(len(hosts))]
    failures = [gap for benchmark in runnable for gap in _unjudged(benchmark, rows)]
    if with_floors and not runnable:
        failures.append(f"No case with a floor runs on {counted(len(hosts), 'rank')}.")
    if below := sum(any(each.busbw < each.floor for each in groups) for groups in judged):
        failures.append(f"Below the floor: {below} of {counted(len(judged), 'measurement')}.")
    if wrong := sum(row.wrong > 0 for row in rows):
        failures.append(f"Wrong results in {counted(wrong, 'measurement')}.")

    def least_headroom(groups: list[Reading]) -> tuple[bool, tuple[float, float]]:
        return min((reading.passes, reading.headroom) for reading in groups)

    curves: dict[object, list[list[Reading]]] = {}
    for groups in judged:
        curves.setdefault(tuple(groups[0].row.series.values()), []).append(groups)
    readings = [each for curve in curves.values() for each in min(curve, key=least_headroom)]
    remarks = [gap for benchmark in runnable for gap in _unreached(benchmark, rows)]
    remarks += [gap for benchmark in runnable for gap in _idle(benchmark, judged, len(hosts))]
    if readings:
        remarks.append(_slowest(min(readings, key=lambda each: each.headroom), hosts))
    for benchmark in with_costs:
        sentences, reasons = judge_costs(rows, benchmark)
        remarks, failures = remarks + sentences, failures + reasons
    claims = ["Every result is right, and every group meets its floors."] * bool(with_floors)
    claims += ["Every cost is within its limit."] * bool(with_costs)
    return Verdict(readings, remarks, failures, " ".join(claims))


def _readings(row: Row) -> Iterator[Reading]:
    assert row.min_busbw is not None and row.slowest_rank is not None
    for group, busbw in row.busbw_by_group.items():
        slowest = max(_members(group), key=lambda rank: row.ranks_us[str(rank)])
        yield Reading(row, group, busbw, row.min_busbw, slowest)
    if not row.busbw_by_group:
        yield Reading(row, _ALL, row.busbw, row.min_busbw, row.slowest_rank)


def _unjudged(benchmark: Benchmark, rows: Sequence[Row]) -> Iterator[str]:
    """What could not be measured must not pass."""
    case = benchmark.case.name
    judged = {row.collective for row in rows if row.case == case and row.min_busbw is not None}
    if missing := [name for name in benchmark.collectives if name not in judged]:
        yield f"{case}: no measurement of {', '.join(missing)} has a floor to meet."


def _unreached(benchmark: Benchmark, rows: Sequence[Row]) -> Iterator[str]:
    case = benchmark.case.name
    largest = max((row.nominal_bytes for row in rows if row.case == case), default=0)
    for floor in benchmark.floors:
        if floor.from_bytes > largest:
            yield f"{case}: the floor from {format_size(floor.from_bytes)} was not put to the test."


def _idle(benchmark: Benchmark, judged: Sequence[list[Reading]], size: int) -> Iterator[str]:
    """Groups that were written for a smaller job must not seem to accept all of this one."""
    case = benchmark.case.name
    groups = {each.group for readings in judged for each in readings if each.row.case == case}
    if groups and _ALL not in groups:
        used = {rank for group in groups for rank in _members(group)}
        if idle := [rank for rank in range(size) if rank not in used]:
            yield (
                f"{case}: its replica groups leave out {len(idle)} of {size} ranks, the first "
                f"being rank {idle[0]}. The verdict says nothing of those."
            )


def _members(group: str) -> Sequence[int]:
    (members,) = parse_groups(f"{{{group}}}")
    return members


def _slowest(reading: Reading, hosts: Sequence[str]) -> str:
    row, rank = reading.row, reading.slowest_rank
    group = f"group {reading.group}" if row.busbw_by_group else "the group of all ranks"
    return (
        f"Slowest: {group}, and in it rank {rank} on {hosts[rank]}, with {reading.busbw:.3g} GB/s "
        f"against a floor of {reading.floor:g} in {row.collective} of {size_label(row)} "
        f"({implementation_label(row)})."
    )
