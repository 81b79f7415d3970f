"""The findings for other programs: our JSON, and a trace for Perfetto."""

import json
from collections.abc import Iterator
from typing import IO, Any

from . import wording
from .findings import Findings, Rank
from .timeline import Timeline

JSON_FORMAT = 1


def as_json(found: Findings) -> str:
    standstill = found.standstill
    document = {
        "format": JSON_FORMAT,
        "verdict": wording.verdict(found),
        "job": found.job.name,
        "size": found.job.size,
        "missing_ranks": found.job.missing,
        "awaited_ranks": standstill.culprits if standstill else [],
        "elapsed_s": found.seconds,
        "communication_share": found.share,
        "failure": wording.failure(found),
        "remarks": wording.remarks(found),
        "ranks": [_rank(rank) for rank in found.ranks.values()],
        "sites": [
            {
                "source": line.site.source,
                "collective": line.site.collective,
                "calls": _whole_if_it_is(line.calls),
                "bytes": _whole_if_it_is(line.nbytes),
                "wait_s": line.wait,
                "transfer_s": line.transfer,
                "late_rank": line.late[0] if len(line.late) == 1 else None,
                "late_ranks": line.late,
            }
            for line in found.lines
        ],
    }
    return json.dumps(document, indent=2)


def write_trace(found: Findings, file: IO[str]) -> None:
    """In Chrome's format, an event at a time."""
    file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
    for index, event in enumerate(_events(found)):
        file.write(",\n" * bool(index) + json.dumps(event))
    file.write("\n]}\n")


def _rank(rank: Rank) -> dict[str, Any]:
    record, call = rank.record, rank.last_call
    return {
        "rank": record.rank,
        "host": record.host,
        "pid": record.pid,
        "state": record.state,
        "waited_s": rank.waited,
        "transfer_s": rank.transfer,
        "caused_wait_s": rank.caused,
        "last_call": call
        and {
            "collective": call.site.collective,
            "source": call.site.source,
            "finished": call.finished,
        },
        "stack": record.stack,
    }


def _whole_if_it_is(number: float) -> float:
    return int(number) if number.is_integer() else number


def _events(found: Findings) -> Iterator[dict[str, Any]]:
    timeline = Timeline(found)
    for rank, record in found.job.records.items():
        process = {"pid": rank + 1}  # 0 is the kernel's
        name = f"rank {rank} on {record.host}"
        yield {"ph": "M", "name": "process_name", **process, "args": {"name": name}}
        # Slices of one track must nest, and calls may overlap. Where each track ends, in ns.
        tracks: list[int] = []
        for span in timeline.spans(rank):
            start, length = max(round(span.start * 1e9), 0), round(span.seconds * 1e9)
            track = next((at for at, end in enumerate(tracks) if end < start), len(tracks))
            place = {**process, "tid": (rank + 1) * 1000 + track}
            if track == len(tracks):
                yield {"ph": "M", "name": "thread_name", **place, "args": {"name": "calls"}}
            tracks[track : track + 1] = [start + length]
            site, common = span.site, {"ph": "X", **place, "ts": start / 1e3}
            name = site.collective + " (unfinished)" * (not span.finished)
            details = {"call": site.description, "source": site.source, "code": site.code}
            yield {**common, "name": name, "cat": "call", "dur": length / 1e3, "args": details}
            if (wait := min(round(span.wait * 1e9), length - 2)) > 0:
                yield {**common, "name": "wait", "cat": "wait", "dur": wait / 1e3}
