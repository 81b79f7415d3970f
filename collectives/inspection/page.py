"""The findings as one HTML page, which runs no script."""

from typing import NamedTuple

import numpy as np

from collectives.reports.templates import render_template

from . import wording
from .findings import Findings
from .timeline import Span, Timeline

_MOST_LINES, _MOST_RANKS, _CALLS_SHOWN = 24, 32, 48
_TICKS = 5


class _Bar(NamedTuple):
    """In percent of the width."""

    left: float
    wait: float
    width: float
    span: Span


def render_page(found: Findings) -> str:
    lines = found.lines[:_MOST_LINES]
    bars, seconds = _bars(found)
    return render_template(
        "inspection/page.html.jinja",
        {"seconds": wording.format_seconds, "source": wording.short_source},
        found=found,
        wording=wording,
        lines=lines,
        # Or the noise of a balanced job would be painted as a culprit.
        most_caused=max([found.seconds / 4, *(line.caused.max() for line in lines)]),
        bars=bars,
        ticks=np.linspace(0, seconds, _TICKS).tolist(),
    )


def _bars(found: Findings) -> tuple[dict[int, list[_Bar]], float]:
    """The last calls of the ranks that matter most, and how long a time they cover."""
    awaited = set(found.standstill.culprits if found.standstill else ())
    ranks = sorted(found.ranks, key=lambda rank: (rank not in awaited, -found.ranks[rank].caused))
    timeline = Timeline(found)
    spans = {rank: timeline.spans(rank) for rank in sorted(ranks[:_MOST_RANKS])}
    if not (busy := [own for own in spans.values() if own]):
        return {}, 0.0
    start = max(own[-_CALLS_SHOWN:][0].start for own in busy if len(own) == max(map(len, busy)))
    start = min(start, *(own[-1].start for own in busy if not own[-1].finished), start)
    # A call that hangs would leave no room for those before it.
    last = max(span.start + span.seconds * span.finished for own in busy for span in own)
    end = max(span.start + span.seconds for own in busy for span in own)
    end = min(end, last + (last - start) / 4) if last > start else end

    def percent(moment: float) -> float:
        return round(100 * min(max((moment - start) / ((end - start) or 1), 0), 1), 3)

    def bar(span: Span) -> _Bar:
        left, waited, right = (percent(span.start + s) for s in (0, span.wait, span.seconds))
        return _Bar(left, round(waited - left, 3), round(right - left, 3), span)

    shown = {r: [bar(s) for s in own if s.start + s.seconds >= start] for r, own in spans.items()}
    return shown, end - start
