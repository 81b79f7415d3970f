"""The findings as text, once or as a live screen."""

import time
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from collectives.console import print_table, printable
from collectives_runtime.errors import ArgumentError

from . import wording
from .findings import Findings, examine
from .records import read_job

_MOST_ROWS, _ROWS_ON_SCREEN = 24, 8
_REFRESH_SECONDS = 1.0


def print_findings(console: Console, found: Findings) -> None:
    for part in _parts(found, _MOST_ROWS):
        if isinstance(part, Table):
            print_table(console, part)
        else:
            console.print(part, soft_wrap=True)


def watch(console: Console, found: Findings, folder: Path | None) -> Findings:
    """Until the job ends, or Ctrl-C. Gives what was seen last."""
    try:
        with Live(
            console=console, screen=console.is_terminal, auto_refresh=False, transient=True
        ) as live:
            while any(rank.record.state == "running" for rank in found.ranks.values()):
                if console.is_terminal:
                    live.update(Group(*_parts(found, _ROWS_ON_SCREEN)), refresh=True)
                else:  # a log gets the verdict alone
                    console.print(" ".join(wording.verdict(found)), soft_wrap=True)
                time.sleep(_REFRESH_SECONDS)
                found = examine(read_job(folder, name=found.job.name))
    except KeyboardInterrupt:
        pass
    except ArgumentError:
        console.print("The job has exited. This was seen last.")
    return found


def _parts(found: Findings, rows: int) -> Iterator[Text | Table]:
    for sentence in wording.verdict(found):
        yield _text(sentence, "bold")
    yield _text(f"\n{wording.heading(found)}")
    for story in wording.standings(found):
        yield _text("  " + story.replace("\n", "\n  "))
    if found.standstill and (failure := wording.failure(found)):
        yield _text(f"\n{failure}")
    for table, noun in ((wording.by_line(found), "lines"), (wording.by_rank(found), "ranks")):
        if table.rows:
            yield _text("")
            yield _table(table, rows)
        if len(table.rows) > rows:
            yield _text(f"and {len(table.rows) - rows:,} more {noun}, which --json and --html have")
    for remark in wording.remarks(found):
        yield _text(remark, "dim")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(content: wording.Listing, rows: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in content.columns:
        # The last column gives way in a narrow terminal.
        is_last = name == content.columns[-1]
        justify = "left" if name.endswith(" ") else "right"
        table.add_column(name.strip(), justify=justify, no_wrap=not is_last)  # type: ignore[arg-type]
    for *cells, last in content.rows[:rows]:
        table.add_row(*map(_text, cells), Text(printable(last), no_wrap=True, overflow="ellipsis"))
    return table
