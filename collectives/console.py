"""Where commands print their tables."""

from rich.console import Console

_LOG_WIDTH = 160


def text_console() -> Console:
    """Return a console that takes text literally, and wraps lines late in a log."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console
