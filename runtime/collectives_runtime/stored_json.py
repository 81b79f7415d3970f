"""Reading the JSON files that we save: results and tuning profiles."""

import json
from typing import Any

MAX_NESTING = 32
_TOO_DEEP = f"its lists and objects nest deeper than {MAX_NESTING} levels"


def parse_document(content: bytes, format: int) -> dict[str, Any]:
    """The object in a file of version `format`. Raises ValueError with the cause."""
    if not content.strip():
        raise ValueError("it is empty")
    try:
        document = json.loads(content, parse_float=_number)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        found = error.doc[error.pos : error.pos + 20]
        where = f"at {found!r}" if found else "where it is cut off"
        raise ValueError(f"it is not valid JSON at {place}, {where} ({error.msg})") from None
    _check_nesting(document)
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError("it is not an object with a format")
    if document["format"] != format:
        raise ValueError(f"its format is {document['format']!r}, and we read {format}")
    return document


def _number(text: str) -> float:
    """JSON has one kind of number, and tools such as pandas write 1024 back as 1024.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def _check_nesting(document: Any) -> None:
    level = [document]
    for _ in range(MAX_NESTING):
        containers = (x.values() if isinstance(x, dict) else x for x in level if _nests(x))
        level = [value for container in containers for value in container]
    if any(map(_nests, level)):
        raise ValueError(_TOO_DEEP)


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)
