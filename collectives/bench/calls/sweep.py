"""The "sweep" algorithm: the fastest of our GPU kernels at the fastest of many grids."""

from collections.abc import Iterable
from dataclasses import replace

from collectives.bench.calls.experiment import CallExperiment
from collectives.bench.driver import Contender
from collectives.bench.harness.timing import FEWEST_CALLS, GRAPH_CALLS, RoundSchedule
from collectives.bench.workloads.workload import Problem
from collectives_runtime.algorithms.catalog import CATALOG, MAX_THREADS, PACKET, kernels_for
from collectives_runtime.algorithms.launch_dimensions import Traffic, resident_blocks
from collectives_runtime.arguments import ceil_div

_THREADS = (128, 256, 512)
_HOPELESS = 2.0
_FINALISTS = 3
_ROUND_US = 1000


def grids(kernel: str, problem: Problem, most_blocks: int) -> list[str]:
    """List grids from an eighth to twice the threads that the data can occupy."""
    traffic = Traffic(problem.spec, problem.input_count, problem.dtype.itemsize, problem.ranks)
    packets = ceil_div(traffic.piece_bytes(CATALOG[kernel]), PACKET)
    useful = min(packets, most_blocks * MAX_THREADS)
    powers = (1 << power for power in range(most_blocks.bit_length()))
    block_counts = sorted({*powers, most_blocks, max(1, most_blocks // 2)})
    return [
        f"{kernel}@{blocks}x{threads}"
        for threads in _THREADS
        for blocks in block_counts
        if useful // 8 <= blocks * threads <= max(2 * useful, 256)
    ]


def sweep_contender(
    experiment: CallExperiment, arrays: str, method: str, most_blocks: int | None = None
) -> Contender:
    """Find the winner in short trials. It is then timed afresh, so luck here does not count."""
    if experiment.job.world.backend != "cuda":
        return replace(experiment.ours(arrays, "sweep", method), refusal="grids exist only on GPUs")
    schedule = experiment.schedule
    topology = experiment.job.world.topology
    most_blocks = min(resident_blocks(topology), most_blocks or resident_blocks(topology))
    problem = experiment.problem
    refusals: list[str] = []

    def times(algorithms: Iterable[str], schedule: RoundSchedule) -> dict[str, float]:
        contenders = [experiment.ours(arrays, name, method) for name in algorithms]
        admitted = experiment.admit(contenders)
        refusals.extend(contender.refusal for contender in contenders if contender.refusal)
        timings = experiment.time(admitted, schedule)
        return {c.algorithm: round(t.time_us, 3) for c, t in zip(admitted, timings, strict=True)}

    # A kernel's bare name runs it on its computed grid.
    kernels = [kernel.name for kernel in kernels_for(problem.spec)]
    swept = times(kernels, replace(schedule, rounds=3, calls=FEWEST_CALLS))
    if not swept:
        return replace(experiment.ours(arrays, "sweep", method), refusal=refusals[0])
    best = min(swept.values())
    hopeful = [kernel for kernel, time_us in swept.items() if time_us < _HOPELESS * best]
    # All get one count of calls, so that a round's fixed cost weighs on them equally.
    calls = max(FEWEST_CALLS, min(GRAPH_CALLS, int(_ROUND_US / best)))
    names = [name for k in hopeful for name in (k, *grids(k, problem, most_blocks))]
    screened = times(names, replace(schedule, rounds=3, calls=calls))
    finalists = sorted(screened, key=screened.__getitem__)[:_FINALISTS]
    final = times(finalists, replace(schedule, calls=calls))
    winner = experiment.ours(arrays, min(final, key=final.__getitem__), method)
    winner.columns["swept_us"] = swept | screened
    return replace(winner, algorithm="sweep")
