"""Where commands print their tables."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

_LOG_WIDTH = 160


def text_console(*, terminal: bool | None = None, quiet: bool = False) -> Console:
    """Return a console that takes text literally, and wraps lines late in a log."""
    console = Console(
        markup=False, emoji=False, highlight=False, force_terminal=terminal, quiet=quiet
    )
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def print_table(console: Console, table: Table, *, width: int | None = None) -> None:
    """Print without the spaces that would pad each line. `width` replaces the console's."""
    options = console.options.update(width=width or console.width)
    for segments in console.render_lines(table, options, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
