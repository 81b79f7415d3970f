"""Where commands print their tables, and text from users' files."""

import re
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_LOG_WIDTH = 160
# Controls other than tab and newline, overrides of the writing direction, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spell out the characters that a terminal would obey, or that an image cannot hold.

    >>> print(printable("größe\x1b[2J"))
    größe\x1b[2J
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _LiteralConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Rich passes every string through here, a table's cells too."""
        return super().render_str(printable(text), **options)


def text_console(
    *, terminal: bool | None = None, quiet: bool = False, stderr: bool = False
) -> Console:
    """Return a console that takes text literally, and wraps lines late in a log."""
    console = _LiteralConsole(
        markup=False,
        emoji=False,
        highlight=False,
        force_terminal=terminal,
        quiet=quiet,
        stderr=stderr,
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
