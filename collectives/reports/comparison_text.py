"""A comparison as tables, for a terminal or a log."""

from rich import box
from rich.table import Column, Table

from collectives.bench.results.labels import ran_label, size_label
from collectives.bench.results.schema import Results
from collectives.console import print_table, text_console
from collectives.reports.comparison import Change, Comparison
from collectives.reports.sections import sections_of

_STYLES = {"wrong": "bold red", "slower": "red", "faster": "green", "noisy": "yellow", "same": ""}


def print_comparison(comparison: Comparison) -> None:
    console = text_console()
    changes = {id(change.new): change for change in comparison.changes}
    compared = Results(rows=[change.new for change in comparison.changes])
    for section in sections_of({"new": compared}):
        lines = [(curve.label, changes[id(row)]) for curve in section.curves for row in curve.rows]
        console.print(f"{section.title} ({section.settings})", style="bold")
        print_table(console, _table(lines))
        console.print()

    for warning in comparison.warnings:
        console.print(warning, style="yellow")
    if (mean := comparison.mean_ratio) is not None:
        console.print(f"Geometric mean of the change in time, noisy pairs apart: {mean - 1:+.1%}.")
    for failure in comparison.failures:
        console.print(failure, style="bold red")
    if mean is None:
        console.print("Nothing could be judged.", style="bold red")
    elif not comparison.failures:
        console.print("Nothing is slower beyond the noise.", style="green")


def _table(lines: list[tuple[str, Change]]) -> Table:
    figures = ("size", "old (us)", "new (us)", "change", "margin")
    table = Table(
        Column("", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        Column("verdict", no_wrap=True),
        Column("ran", overflow="fold"),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 0, 0, 1),
    )
    for label, change in lines:
        old, new = change.old, change.new
        ran = dict.fromkeys(map(ran_label, (old, new)))
        table.add_row(
            label,
            size_label(new),
            f"{old.time_us:.2f}",
            f"{new.time_us:.2f}",
            f"{change.ratio - 1:+.1%}",
            f"{change.margin:.1%}",
            change.verdict,
            " -> ".join(ran),
            style=_STYLES[change.verdict],
        )
    return table
