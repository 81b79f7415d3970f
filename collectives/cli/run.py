"""`collectives run`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from collectives_runtime.errors import ArgumentError


class RunCommand(TyperCommand):
    """Stops reading options at the script, or at -m: the rest belongs to Python."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        for index, argument in enumerate(args):
            if argument == "-m":
                return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
            if argument == "--" or not (argument.startswith("-") or argument.isdigit()):
                break
        return super().parse_args(ctx, args)


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="A script, or `-m MODULE`, and its arguments."),
    ],
    ranks: Annotated[int, typer.Option("-n", "--ranks", min=1, help="How many ranks to start.")],
) -> None:
    """Start a script as a job on this host, with the right settings for its MPI and GPUs."""
    from collectives.launch import launch

    script = command[0]
    if not script.startswith("-") and not Path(script).exists():
        raise ArgumentError(
            f"run: there is no file {script!r}; give a Python script, or -m and a module"
        )
    raise typer.Exit(launch(ranks, command))
