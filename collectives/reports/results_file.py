"""Reading the results that `collectives bench` has saved, whoever has edited them since."""

import reprlib
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from collectives.bench.results.schema import FORMAT, Results, ResultsError, Row, Skip
from collectives_runtime.stored_json import parse_document

#: No measurement comes near it or its inverse, and ratios and axes within them cannot overflow.
LARGEST = 1e30
Record = TypeVar("Record", Row, Skip)


def parse_results(content: bytes, path: Path) -> Results:
    """Ignore fields that a later release has added. `path` is for messages."""
    try:
        document = parse_document(content, FORMAT)
        if not isinstance(document.get("rows"), list):
            raise ValueError("it has no list of rows")
        for name, kind in (("run", dict), ("skipped", list), ("complete", bool)):
            if name in document and not isinstance(document[name], kind):
                raise ValueError(f"it has {name} = {reprlib.repr(document[name])}")
        return Results(
            run=document.get("run", {}),
            rows=_read_all(Row, document["rows"]),
            skipped=_read_all(Skip, document.get("skipped", [])),
            complete=document.get("complete", True),
        )
    except ValueError as error:
        raise ResultsError(
            f"{path} is not a results file: {error}. "
            "Make one with `collectives bench FILE.yaml --json OUT`"
        ) from None


def _read_all(kind: type[Record], entries: list[object]) -> list[Record]:
    numbered = enumerate(entries, start=1)
    return [_read(kind, entry, f"{kind.__name__.lower()} {number}") for number, entry in numbered]


def _read(kind: type[Record], values: object, name: str) -> Record:
    if not isinstance(values, dict):
        raise ValueError(f"{name} is not an object")
    known = {}
    for column in fields(kind):
        if column.name in values:
            known[column.name] = value = values[column.name]
            if not _has_type(value, column.type):
                found = f"{column.name} = {reprlib.repr(value)}"
                raise ValueError(f"{name} has {found}, which is out of range or of another type")
        elif column.default is MISSING and column.default_factory is MISSING:
            raise ValueError(f"{name} has no {column.name}")
    return kind(**known)


def _has_type(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) in (list, dict):
        if not isinstance(value, get_origin(annotation)):
            return False
        entries = value.values() if isinstance(value, dict) else value
        return all(_has_type(entry, get_args(annotation)[-1]) for entry in entries)
    allowed = get_args(annotation) or (annotation,)
    is_figure = float in allowed and isinstance(value, int | float)
    if is_figure or (int in allowed and isinstance(value, int)):
        return is_in_range(value)
    return isinstance(value, allowed)


def is_in_range(figure: float) -> bool:
    return figure == 0 or 1 / LARGEST <= figure <= LARGEST
