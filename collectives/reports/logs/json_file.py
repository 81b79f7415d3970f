"""The file that nccl-tests writes with `-J`."""

import json
from typing import Any

from collectives.bench.nccl_tests import BLOCKING, TYPES
from collectives.reports.logs.identity import collective_in_name
from collectives.reports.logs.printed import Figures, PrintedLine, PrintedRank, PrintedRun

_MOST_PER_PROCESS = 128


def printed_run(text: str) -> PrintedRun | None:
    """Return None for any other text, our own results too. Raises ValueError if it is damaged."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or "format" in document or "results" not in document:
        return None
    try:
        return _run(document)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"it is not as nccl-tests writes it with -J ({error!r})") from None


def _run(document: dict[str, Any]) -> PrintedRun:
    config, results = document["config"], document["results"]
    timing = BLOCKING[config.get("blocking_collectives") == "true"]
    timing = "graph" if config.get("graph") else timing
    # A process has an entry for its first GPU only.
    per_process = _whole(config["nthreads"]) * _whole(config["ngpus"])
    ranks = {
        _whole(entry["rank"]) + offset: PrintedRank(
            int(entry["group"]), str(entry["hostname"]), str(entry["device_info"])
        )
        for entry in config["devices"]
        for offset in range(min(per_process, _MOST_PER_PROCESS))
    }
    run = PrintedRun(
        announced=collective_in_name(document["args"][0].rpartition("/")[2]),
        timing="host" if "cpu_time" in results[0]["in_place"] else timing,
        calls=_whole(config["iterations"]),
        ranks=ranks,
        lines=dict(enumerate(map(_line, results), start=1)),
        closed="out_of_bounds" in document,
    )
    run.check_times()
    if run.damaged:
        raise ValueError(f"the time of result {run.damaged[0]} does not fit its size and bandwidth")
    return run


def _line(result: dict[str, Any]) -> PrintedLine:
    if result["type"] not in TYPES:
        raise ValueError(f"unknown type {result['type']!r}")
    op, root = str(result["redop"]), int(result["root"])
    return PrintedLine(
        _whole(result["size"]),
        _whole(result["count"]),
        result["type"],
        None if op == "none" else op,
        None if root < 0 else root,
        _figures(result["out_of_place"]),
        _figures(result["in_place"]),
    )


def _figures(placement: dict[str, Any]) -> Figures:
    time_us = placement["time" if "time" in placement else "cpu_time"]
    return Figures.read(time_us, placement["alg_bw"], placement["bus_bw"], placement["nwrong"])


def _whole(value: Any) -> int:
    if not 0 <= int(value) < 2**63:
        raise ValueError("a size or a count is out of range")
    return int(value)
