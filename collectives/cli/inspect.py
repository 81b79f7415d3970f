"""`collectives inspect`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from collectives_runtime.errors import ArgumentError


def inspect(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            help="The ranks' records, or one file of a job. By default, your latest job.",
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow a running job.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page with a timeline and a heat map."),
    ] = None,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the latest calls as a trace.")
    ] = None,
) -> None:
    """Show which rank keeps the others waiting, at which line, in a running or dead job."""
    from collectives.console import printable, text_console
    from collectives.inspection import exports, page, terminal
    from collectives.inspection.findings import examine
    from collectives.inspection.records import read_job
    from collectives_runtime.faults.record_layout import SUFFIX

    if watch and as_json:
        raise ArgumentError("inspect: --watch is a screen; leave it out to get --json")
    outputs = [path for path in (html, perfetto) if path]
    if any(path.suffix == SUFFIX for path in outputs) or len({*map(Path.resolve, outputs)}) < len(
        outputs
    ):
        raise ArgumentError(f"inspect: give each output a name of its own, not ending in {SUFFIX}")
    found, console = examine(read_job(folder)), text_console()
    if watch:
        found = terminal.watch(console, found, folder)
    if as_json:
        print(exports.as_json(found))
    else:
        terminal.print_findings(console, found)
    for path in outputs:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            if path is html:
                file.write(printable(page.render_page(found)))
            else:
                exports.write_trace(found, file)
        print(f"Wrote {printable(str(path))}", file=sys.stderr if as_json else sys.stdout)
