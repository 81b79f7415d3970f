"""The `collectives` command. Each subcommand is a function in the module of its name."""

import os
import sys
import warnings
from typing import Annotated

import typer

import collectives
from collectives.cli import bench, compare, doctor, explain, inspect, perf, report, run, soak, tune
from collectives_runtime.errors import ArgumentError, CollectiveError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=run.RunCommand, no_args_is_help=True)(run.run)
app.command()(bench.bench)
app.command(cls=perf.PerfCommand)(perf.perf)
for command in (
    inspect.inspect,
    tune.tune,
    explain.explain,
    report.report,
    compare.compare,
    doctor.doctor,
    soak.soak,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"collectives {collectives.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run, measure and explain collectives on GPUs and CPUs."""


def _format_warning(message: Warning | str, *_where: object, **_source: object) -> str:
    return _line("warning", message)


def _line(kind: str, message: object) -> str:
    from collectives.console import printable

    return f"{kind}: {printable(str(message))}\n"


def main() -> None:
    """Run the command line. A bad argument exits with status 2, other failures with 1."""
    for name, mode in (("stdin", "r"), ("stdout", "w")):
        if getattr(sys, name) is None:  # closed, as a daemon's may be
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
    # A name from a user's file must not end a run because the terminal cannot show it.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = _format_warning
    try:
        app(prog_name="collectives")
    except (CollectiveError, OSError) as error:
        print(_line("error", error), end="", file=sys.stderr, flush=True)
        sys.exit(2 if isinstance(error, ArgumentError) else 1)
