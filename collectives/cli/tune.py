"""`collectives tune`."""

from typing import Annotated

import typer

from collectives.cli.bench import BackendOption, JsonPath, Ranks, parse_backend, parse_flag


def tune(
    ranks: Ranks = None,
    collective: Annotated[
        list[str] | None,
        typer.Option("-c", "--collective", help="Tune this one only. May be repeated."),
    ] = None,
    first: Annotated[str, typer.Option("-b", metavar="SIZE", help="First size.")] = "1KiB",
    last: Annotated[str, typer.Option("-e", metavar="SIZE", help="Last size.")] = "64MiB",
    factor: Annotated[int, typer.Option("-f", min=2, help="Ratio between sizes.")] = 4,
    max_blocks: Annotated[
        int | None,
        typer.Option(min=1, help="The largest grid to try; by default 32 blocks on unshared GPUs."),
    ] = None,
    backend: BackendOption = None,
    json: JsonPath = None,
) -> None:
    """Find the fastest algorithm and grid for each size on this machine, and save them.

    Later jobs with the same topology and group size use the profile by themselves.
    """
    from collectives.bench import starting
    from collectives.bench.config.yaml_file import choice
    from collectives.bench.runner import Output, run_as_rank
    from collectives.bench.sizes import parse_size, size_range
    from collectives.bench.tuning import TuningRequest, run_tuning
    from collectives_runtime.ops.specs import COLLECTIVES

    names = [parse_flag("-c", name, choice(COLLECTIVES)) for name in collective or COLLECTIVES]
    start = parse_flag("-b", first, parse_size)
    sizes = parse_flag("-e", last, lambda text: size_range(start, parse_size(text), factor))
    request = TuningRequest(tuple(dict.fromkeys(names)), sizes, max_blocks)
    backend = parse_backend(backend)
    output = Output(json, progress=starting.on_terminal())
    output.check(inputs=[])
    starting.become_ranks(ranks, [], backend)
    run_as_rank(backend, lambda job: run_tuning(job, request, output), tuned=False)
