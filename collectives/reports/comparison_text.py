"""A comparison as tables, for a terminal or a log."""

from rich import box
from rich.table import Column, Table

from collectives.console import text_console
from collectives.reports.comparison import Change, Comparison
from collectives.reports.sections import contender_label, heading, size_label

_STYLES = {"wrong": "bold red", "slower": "red", "faster": "green", "same": ""}


def print_comparison(comparison: Comparison) -> None:
    console = text_console()
    by_heading: dict[tuple[str, str], list[Change]] = {}
    for change in comparison.changes:
        by_heading.setdefault(heading(change.new), []).append(change)
    for (title, settings), changes in by_heading.items():
        console.print(f"{title} ({settings})", style="bold")
        console.print(_table(changes), "")

    for warning in comparison.warnings:
        console.print(warning, style="yellow")
    console.print(f"Geometric mean of the change in time: {comparison.mean_ratio - 1:+.1%}.")
    for failure in comparison.failures:
        console.print(failure, style="bold red")
    if not comparison.failures:
        console.print("Nothing is slower beyond the noise.", style="green")


def _table(changes: list[Change]) -> Table:
    figures = ("size", "old (us)", "new (us)", "change", "margin")
    table = Table(
        Column("algorithm", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        Column("verdict", no_wrap=True),
        Column("ran", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
    )
    for change in changes:
        old, new = change.old, change.new
        table.add_row(
            contender_label(new),
            size_label(new),
            f"{old.time_us:.2f}",
            f"{new.time_us:.2f}",
            f"{change.ratio - 1:+.1%}",
            f"{change.margin:.1%}",
            change.verdict,
            new.ran if new.ran == old.ran else f"{old.ran} -> {new.ran}",
            style=_STYLES[change.verdict],
        )
    return table
