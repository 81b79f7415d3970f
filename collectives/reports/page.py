"""One HTML page that holds everything it shows, and runs no script."""

from collections.abc import Mapping

from collectives.bench.results.caveats import caveats
from collectives.bench.results.labels import ran_label, size_label
from collectives.bench.results.schema import Results
from collectives.reports import chart
from collectives.reports.sections import format_figure, sections_of
from collectives.reports.templates import render_template


def render_page(runs: Mapping[str, Results]) -> str:
    filters = {"figure": format_figure, "fact": _fact, "size": size_label, "ran": ran_label}
    return render_template(
        "reports/page.html.jinja",
        filters,
        runs=runs,
        sections=sections_of(runs),
        caveats=caveats,
        chart=chart,
    )


def _fact(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_fact(entry)}" for name, entry in value.items())
    if isinstance(value, list):
        return "; ".join(map(_fact, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format_figure(value) if isinstance(value, float) else str(value)
