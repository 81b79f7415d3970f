"""`collectives soak`."""

import math
from typing import Annotated

import typer

from collectives.cli.bench import BackendOption, parse_backend


def soak(
    ranks: Annotated[
        int | None,
        typer.Option(
            "-n", "--ranks", min=2, help="How many ranks to start. Default: one a GPU, at least 2."
        ),
    ] = None,
    calls: Annotated[
        int, typer.Option(min=1, help="How many. A call counts once, however many ranks make it.")
    ] = 10_000_000,
    seed: Annotated[int, typer.Option(help="Chooses the calls, their data and the delays.")] = 0,
    seconds: Annotated[
        float | None, typer.Option(help="Stop at the first check after this long.")
    ] = None,
    backend: BackendOption = None,
) -> None:
    """Make millions of mixed calls on ranks that lag, and check every result.

    Runs under mpirun, or starts ranks itself. The first wrong result gives a non-zero exit.
    """
    from collectives.bench import starting
    from collectives.soak.command import soak_as_rank

    if seconds is not None and not seconds > 0:
        raise typer.BadParameter(f"{seconds} is not a positive time", param_hint="--seconds")
    backend = parse_backend(backend)
    starting.become_ranks(ranks, [], backend)
    limit, on_terminal = seconds or math.inf, starting.on_terminal()
    soak_as_rank(backend, calls=calls, seed=seed, seconds=limit, on_terminal=on_terminal)
