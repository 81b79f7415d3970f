"""Plots as image files, drawn by Matplotlib."""

import io
import textwrap
from collections.abc import Mapping
from typing import Any

from collectives.bench.results import Results
from collectives.reports.sections import METRICS, Metric, Section, caveats, sections_of
from collectives_runtime.errors import CollectiveError

_INCHES_WIDE, _INCHES_PER_SECTION = 11.0, 3.6
_STYLE = {
    "text.parse_math": False,  # Names come from users' files, and may hold dollar signs.
    "svg.fonttype": "none",
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "savefig.dpi": 120,
}


def render_plots(runs: Mapping[str, Results], image_format: str) -> bytes:
    """Return one image, with a row of plots for each section."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CollectiveError(
            f"{image_format.upper()} plots need Matplotlib ({error}); "
            "run `pip install matplotlib`, or write an .html page, which needs nothing more"
        ) from None

    sections = sections_of(runs)
    notes = dict.fromkeys(note for results in runs.values() for note in caveats(results))
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        size = (_INCHES_WIDE, _INCHES_PER_SECTION * len(sections))
        figure = Figure(figsize=size, layout="constrained")
        strips = figure.subfigures(len(sections), squeeze=False)[:, 0]
        for strip, section in zip(strips, sections, strict=True):
            strip.suptitle(textwrap.fill(f"{section.title} ({section.settings})", 110))
            for column, metric in enumerate(section.metrics, start=1):
                _draw(strip.add_subplot(1, len(METRICS), column), section, metric)
        if notes:
            figure.supxlabel("\n".join(textwrap.fill(note, 140) for note in notes), size="small")
        image = io.BytesIO()
        figure.savefig(image, format=image_format)
    return image.getvalue()


def _draw(axes: Any, section: Section, metric: Metric) -> None:
    for curve in section.curves:
        points = section.points(curve, metric)
        axes.plot(
            [x for x, _, _ in points],
            [y for _, y, _ in points],
            color=curve.colour,
            linestyle="none" if section.shapes else (0, curve.dashes),
            marker="o",
            markersize=4,
            markerfacecolor=curve.marker_fill,
        )
    positions, labels = zip(*section.x_ticks(), strict=True)
    axes.set_xticks(positions, labels, size="small", rotation=20 if section.shapes else 0)
    axes.set_ylabel(metric.title)
    if metric.is_logarithmic:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
        axes.legend(axes.lines, [curve.label for curve in section.curves], fontsize="small")
    else:
        axes.set_ylim(bottom=0)
