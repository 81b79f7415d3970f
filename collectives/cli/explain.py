"""`collectives explain`."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from collectives_runtime.errors import ArgumentError


class BackendName(enum.StrEnum):
    cuda = "cuda"
    host = "host"
    simulated = "simulated"


def explain(
    file: Annotated[
        Path, typer.Argument(help="HLO text, from `jax.jit(f).lower(*args).compile().as_text()`.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
    backend: Annotated[
        BackendName, typer.Option(help="The back end to plan for.")
    ] = BackendName.cuda,
    optimize: Annotated[bool, typer.Option(help="Rewrite and fuse, or keep each op.")] = True,
    ranks: Annotated[
        int | None,
        typer.Option("--ranks", "-n", min=1, help="For a program that does not say how many."),
    ] = None,
) -> None:
    """Show the thunks that a program compiles to, and why. Needs no ranks and no GPU."""
    from collectives.console import printable
    from collectives.programs import explanation
    from collectives.programs.hlo.files import read_hlo_text
    from collectives.programs.hlo.reader import read_module
    from collectives.programs.planning import plan_program
    from collectives.programs.program import program_of
    from collectives.programs.target import Target
    from collectives_runtime.algorithms.topology import Topology

    try:
        program = program_of(read_module(read_hlo_text(file), ranks=ranks))
        if not (count := ranks or program.ranks):
            raise ArgumentError("the program runs on any number of ranks; choose one with -n")
        planned = plan_program(program, count, Target(backend.value, Topology()), optimize=optimize)
        report = explanation.explain(planned)
    except ArgumentError as error:
        raise ArgumentError(f"{file}: {error}") from None
    print(json.dumps(report) if as_json else printable(explanation.render(report)))
