"""`collectives bench`."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from collectives.bench.sizes import UNITS_HELP

T = TypeVar("T")

Ranks = Annotated[
    int | None,
    typer.Option(
        "-n",
        "--ranks",
        min=1,
        help="How many ranks to start on this host; by default one a GPU, and at least two. "
        "This is mpirun's -n: the -n of nccl-tests is --iters here.",
    ),
]
BackendOption = Annotated[str | None, typer.Option(metavar="auto|cuda|host", help="The back end.")]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Save the results here, as JSON.")]


def _override(*names: str, metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(
        *names, metavar=metavar, help=help, rich_help_panel="Overrides, as in nccl-tests", **limits
    )


def parse_flag(flag: str, text: str, parse: Callable[[str], T]) -> T:
    """Read an option with the parser of its YAML key."""
    try:
        return parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def parse_backend(text: str | None) -> str:
    from collectives.bench.config.keys import BACKENDS
    from collectives.bench.config.yaml_file import choice

    return parse_flag("--backend", text or "auto", choice(BACKENDS))


def bench(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="YAML benchmarks or HLO dumps. With none, a short default runs."),
    ] = None,
    ranks: Ranks = None,
    json: JsonPath = None,
    csv: Annotated[Path | None, typer.Option(help="Save the rows here, as CSV.")] = None,
    backend: BackendOption = None,
    untuned: Annotated[bool, typer.Option("--untuned", help="Ignore tuning profiles.")] = False,
    summary: Annotated[bool, typer.Option("--summary", help="Print ratios, not rows.")] = False,
    scale: Annotated[
        bool, typer.Option("--scale", help="Cut a dump's groups and sizes to fit this job.")
    ] = False,
    first: Annotated[
        str | None, _override("-b", "--minbytes", metavar="SIZE", help=f"First size. {UNITS_HELP}.")
    ] = None,
    last: Annotated[
        str | None, _override("-e", "--maxbytes", metavar="SIZE", help="Last size.")
    ] = None,
    factor: Annotated[
        int | None, _override("-f", "--stepfactor", metavar="N", help="Ratio between sizes.", min=2)
    ] = None,
    dtype: Annotated[
        str | None,
        _override("-d", "--datatype", metavar="TYPE", help="Such as float, half or int8."),
    ] = None,
    op: Annotated[
        str | None, _override("-o", "--op", metavar="OP", help="Such as sum or max.")
    ] = None,
    warmup: Annotated[
        int | None,
        _override(
            "-w", "--warmup_iters", metavar="N", help="Calls before each eager round.", min=0
        ),
    ] = None,
    calls: Annotated[
        int | None, _override("--iters", metavar="N", help="Timed calls in each round.", min=1)
    ] = None,
) -> None:
    """Time collectives beside their contenders, and check every result.

    Runs under mpirun, or starts ranks itself. A wrong result gives a non-zero exit.
    """
    from collectives.bench import starting
    from collectives.bench.calls.config import parse_dtype
    from collectives.bench.config.files import DEFAULT_FILE, read_files
    from collectives.bench.config.keys import Overrides
    from collectives.bench.config.yaml_file import choice
    from collectives.bench.runner import Output, run_as_rank, run_benchmarks
    from collectives.bench.sizes import parse_size
    from collectives_runtime.bootstrap.launchers import launcher_size
    from collectives_runtime.ops.numerics import OPERATORS

    overrides = Overrides(
        first=None if first is None else parse_flag("-b", first, parse_size),
        last=None if last is None else parse_flag("-e", last, parse_size),
        factor=factor,
        dtype=None if dtype is None else parse_flag("-d", dtype, parse_dtype),
        op=None if op is None else parse_flag("-o", op, choice(OPERATORS)),
        warmup=warmup,
        calls=calls,
    )
    paths = list(dict.fromkeys(files or [DEFAULT_FILE]))
    output = Output(json, csv, progress=starting.on_terminal(), rows=not summary)
    output.check(inputs=paths)
    # The process that started the ranks has read the files too, and has given their warnings.
    with warnings.catch_warnings(action="ignore" if starting.is_started_rank() else None):
        benchmarks = read_files(paths, overrides, ranks=ranks or launcher_size(), scale=scale)
    backend = parse_backend(backend or starting.common_backend(benchmarks))
    if ranks and (first or last or factor) and not starting.is_started_rank():
        print(f"note: {starting.RANKS_HELP}", file=sys.stderr)
    starting.become_ranks(ranks, benchmarks, backend)
    tuned = not untuned and all(benchmark.tuned for benchmark in benchmarks)
    run_as_rank(backend, lambda job: run_benchmarks(job, benchmarks, output), tuned=tuned)
