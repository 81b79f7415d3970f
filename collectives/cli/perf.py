"""`collectives perf`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from collectives.cli.bench import BackendOption, parse_backend, parse_flag
from collectives_runtime.errors import ArgumentError

# The harness lists a round's calls beforehand.
_MOST_CALLS = 10_000_000
_BY_NCCL = "it selects one of NCCL's own implementations; choose one of ours with --algorithm"
_PER_CALL = "the table has no columns for single calls; `collectives bench` gives p50 and p99"
_REFUSALS = {
    "-m": "calls are not fused in an NCCL group; `collectives bench` times one call on many arrays "
    "with `arrays: list of N`",
    "-C": "the host's time is measured by itself, by `collectives bench` with `timing: host`",
    "-y": "the benchmark runs on a stream of its own",
    "-u": "the benchmark has no option to misalign its buffers",
    "-M": "the benchmark does not track memory use",
    "-x": "it configures NCCL's communicator, which CuPy does not let us do",
    "-D": _BY_NCCL,
    "-H": _BY_NCCL,
    "-V": "a grid is set as in --algorithm two-shot@16x512",
    "-I": _PER_CALL,
    "-K": _PER_CALL,
    "-U": "the file of -J says which algorithm ran at each size",
}


class PerfCommand(TyperCommand):
    """Takes any unambiguous start of a long flag, such as --warmup, as nccl-tests does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [flag for option in self.get_params(ctx) for flag in option.opts]

        def completed(argument: str) -> str:
            start, equals, value = argument.partition("=")
            fitting = [flag for flag in flags if start.startswith("--") and flag.startswith(start)]
            return fitting[0] + equals + value if len(fitting) == 1 else argument

        return super().parse_args(ctx, [*map(completed, args)])


def _refused(short: str, long: str) -> Any:
    """Declare a flag of nccl-tests that is accepted only with its default."""

    def refuse(option: typer.CallbackParam, value: int) -> int:
        if value != option.default:
            raise ArgumentError(f"perf: cannot honour {short} {value} ({long}): {_REFUSALS[short]}")
        return value

    return typer.Option(short, long, hidden=True, callback=refuse)


def _number(short: str, long: str, help: str, least: int = 0, most: int | None = None) -> Any:
    return typer.Option(short, long, metavar="N", help=help, min=least, max=most)


def _text(short: str, long: str, metavar: str, help: str) -> Any:
    return typer.Option(short, long, metavar=metavar, help=help)


def perf(
    collective: Annotated[
        str,
        typer.Argument(
            help="all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather, "
            "scatter or sendrecv."
        ),
    ],
    gpus: Annotated[int, _number("-g", "--ngpus", "Ranks to start; 1 under mpirun.", 1)] = 1,
    threads: Annotated[int, _number("-t", "--nthreads", "Multiplies -g.", 1)] = 1,
    first: Annotated[str, _text("-b", "--minbytes", "SIZE", "First size.")] = "32M",
    last: Annotated[str, _text("-e", "--maxbytes", "SIZE", "Last size.")] = "32M",
    step: Annotated[str, _text("-i", "--stepbytes", "SIZE", "Step between sizes.")] = "1M",
    factor: Annotated[int, _number("-f", "--stepfactor", "Ratio between sizes, if over 1.")] = 1,
    dtype: Annotated[str, _text("-d", "--datatype", "TYPE", "Such as half, or all.")] = "float",
    op: Annotated[str, _text("-o", "--op", "OP", "sum, prod, max, min, avg or all.")] = "sum",
    root: Annotated[str, _text("-r", "--root", "RANK", "A rank, or all.")] = "0",
    calls: Annotated[int, _number("-n", "--iters", "Timed calls.", 1, _MOST_CALLS)] = 20,
    warmup: Annotated[int, _number("-w", "--warmup_iters", "Untimed calls.", 0, _MOST_CALLS)] = 1,
    cycles: Annotated[int, _number("-N", "--run_cycles", "Runs of the table; 0 is endless.")] = 1,
    checks: Annotated[int, _number("-c", "--check", "Checks of each result.")] = 1,
    blocking: Annotated[
        int,
        _number(
            "-z", "--blocking", "Wait for each call: 1 with a barrier, 2 without, 3 untimed.", 0, 3
        ),
    ] = 0,
    replays: Annotated[int, _number("-G", "--cudagraph", "Replays of a graph of the calls.")] = 0,
    average: Annotated[
        int, _number("-a", "--average", "Time over ranks: 0 rank 0, 1 mean, 2 min, 3 max.", 0, 3)
    ] = 1,
    register: Annotated[
        int, _number("-R", "--local_register", "1 and 2 use group.empty arrays.", 0, 2)
    ] = 0,
    timestamps: Annotated[
        int, _number("-S", "--report_timestamps", "1 dates each line.", 0, 1)
    ] = 0,
    timeout: Annotated[int, _number("-T", "--timeout", "Seconds for each wait.")] = 0,
    parallel_init: Annotated[
        int, _number("-p", "--parallel_init", "No effect: ranks always start together.", 0, 1)
    ] = 0,
    json: Annotated[Path | None, _text("-J", "--output_file", "FILE", "Save as JSON.")] = None,
    algorithm: Annotated[
        str, typer.Option(metavar="NAME", help="As in a benchmark file, such as nccl or mpi.")
    ] = "auto",
    backend: BackendOption = None,
    untuned: Annotated[bool, typer.Option("--untuned", help="Ignore tuning profiles.")] = False,
    agg_iters: Annotated[int, _refused("-m", "--agg_iters")] = 1,
    report_cputime: Annotated[int, _refused("-C", "--report_cputime")] = 0,
    stream_null: Annotated[int, _refused("-y", "--stream_null")] = 0,
    unalign: Annotated[int, _refused("-u", "--unalign")] = 0,
    memory: Annotated[int, _refused("-M", "--memory")] = 0,
    cta_policy: Annotated[int, _refused("-x", "--cta_policy")] = 0,
    device_implementation: Annotated[int, _refused("-D", "--device_implementation")] = 0,
    host_rma_implementation: Annotated[int, _refused("-H", "--host_rma_implementation")] = 0,
    device_cta_count: Annotated[int, _refused("-V", "--device_cta_count")] = 16,
    per_iter_timing: Annotated[int, _refused("-I", "--per_iter_timing")] = 0,
    per_iter_skip: Annotated[int, _refused("-K", "--per_iter_skip")] = 0,
    tuning: Annotated[int, _refused("-U", "--tuning")] = 0,
) -> None:
    """Time one collective with the flags of nccl-tests, and print its table.

    Runs under mpirun, or starts -g ranks itself: on CPUs where there is no GPU.
    """
    from collectives.bench import starting
    from collectives.bench.perf import parsing
    from collectives.bench.perf.json_output import unused_path
    from collectives.bench.perf.request import PerfRequest, with_variables
    from collectives.bench.perf.runner import run_perf
    from collectives.bench.runner import Output, run_as_rank
    from collectives_runtime.bootstrap.launchers import launcher_size

    request = PerfRequest(
        collective=parse_flag("COLLECTIVE", collective, parsing.parse_collective),
        threads=threads,
        gpus=gpus,
        first=parse_flag("-b", first, parsing.parse_bytes),
        last=parse_flag("-e", last, parsing.parse_bytes),
        step=parse_flag("-i", step, parsing.parse_bytes),
        factor=factor,
        dtypes=parse_flag("-d", dtype, parsing.parse_types),
        ops=parse_flag("-o", op, parsing.parse_ops),
        root=parse_flag("-r", root, parsing.parse_root),
        calls=calls,
        warmup=warmup,
        cycles=cycles,
        checks=checks,
        blocking=blocking,
        replays=replays,
        average=average,
        registered=bool(register),
        timestamps=bool(timestamps),
        algorithm=parse_flag("--algorithm", algorithm, parsing.parse_perf_algorithm),
    )
    request = with_variables(request)
    backend = parse_backend(backend)
    Output(json and unused_path(json)).check(inputs=[])
    ranks, launched = threads * gpus, launcher_size() or 1
    if launched > 1 and ranks > 1 and not starting.is_started_rank():
        raise ArgumentError(
            f"perf: cannot honour -t {threads} -g {gpus} in a job of {launched} processes: a "
            f"process is one rank here; start {launched * ranks} processes with -t 1 -g 1"
        )
    starting.become_ranks(max(ranks, launched), [], backend)
    run_as_rank(
        backend,
        lambda job: run_perf(job, request, json),
        tuned=not untuned,
        timeout=timeout,
    )
