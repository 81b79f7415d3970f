"""`collectives compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from collectives.cli.report import LoggedCollective
from collectives_runtime.errors import ArgumentError


def compare(
    old: Annotated[
        Path, typer.Argument(help="The results, or log of nccl-tests, to measure against.")
    ],
    new: Annotated[Path, typer.Argument(help="The results or log to judge.")],
    tolerance: Annotated[
        float,
        typer.Option(
            min=0, metavar="PERCENT", help="The slowdown to accept on top of both runs' noise."
        ),
    ] = 5.0,
    collective: LoggedCollective = None,
) -> None:
    """Compare two benchmark runs. Exits with 1 if the new one is slower, wrong or unfinished.

    Exits with 3 if every pair is too noisy to judge.
    """
    from collectives.reports.comparison import compare_runs
    from collectives.reports.comparison_text import print_comparison
    from collectives.reports.files import read_run

    if not math.isfinite(tolerance):
        raise ArgumentError(f"compare: --tolerance is {tolerance}; give a percentage, such as 5")
    runs = [read_run(path, collective) for path in (old, new)]
    comparison = compare_runs(runs[0], runs[1], tolerance=tolerance / 100)
    print_comparison(comparison)
    raise typer.Exit(1 if comparison.failures else 3 if comparison.mean_ratio is None else 0)
