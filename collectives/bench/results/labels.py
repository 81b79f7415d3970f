"""The words for a row's settings, which the log, the reports and the comparison share."""

from collections.abc import Collection, Sequence

from collectives.bench.results.schema import REWRITTEN, Row
from collectives.bench.sizes import format_size

#: The settings that tell the implementations of one experiment apart.
IMPLEMENTATION = ("algorithm", "method")
HOST_TIME = "host time to issue a call"
_TIMINGS = {"host": HOST_TIME, REWRITTEN: "input rewritten before each call"}
# These go without saying, unless another row differs in them.
_USUAL = {"method": "direct", "rotate": "same inputs", "counts": "even counts"}


def counted(number: int, noun: str) -> str:
    """
    >>> counted(1, "rank"), counted(2, "rank")
    ('1 rank', '2 ranks')
    """
    return f"{number} {noun}{'s' * (number != 1)}"


def size_label(row: Row) -> str:
    return row.shape or format_size(row.nominal_bytes)


def implementation_label(row: Row) -> str:
    words = _words(row)
    return ", ".join(words[name] for name in IMPLEMENTATION if words[name] != _USUAL.get(name))


def timing_label(row: Row) -> str:
    return _TIMINGS.get(row.timing, f"{row.timing} timing")


def ran_label(row: Row) -> str:
    ran = f"{row.ran} {row.blocks}x{row.threads}" if row.blocks and row.threads else row.ran
    return ran + " over loopback" * row.over_loopback


def heading(rows: Sequence[Row], leave_out: Collection[str] = ()) -> tuple[str, str]:
    """Return a title for rows of one case, and the settings that they have in common."""
    unsaid = {*_differing(rows), *leave_out}
    each = [_words(row) for row in rows]
    common = {
        name: word
        for name, word in each[0].items()
        if name not in unsaid and word != _USUAL.get(name) and all(name in w for w in each)
    }
    if common.get("arrays") in rows[0].case.split(", "):
        del common["arrays"]  # The case's name says it.
    title = dict.fromkeys(filter(None, (rows[0].case, common.pop("collective", None))))
    return ": ".join(title), ", ".join(common.values())


def distinct_labels(rows: Sequence[Row]) -> list[str]:
    """Name each row by the settings that differ among `rows`; if none does, by its algorithm."""
    differing = _differing(rows)
    return [
        ", ".join(word for name, word in _words(row).items() if name in differing)
        or implementation_label(row)
        for row in rows
    ]


def _differing(rows: Sequence[Row]) -> set[str]:
    each = [_words(row) for row in rows]
    names = {name for words in each for name in words}
    return {name for name in names if len({words[name] for words in each if name in words}) > 1}


def _words(row: Row) -> dict[str, str]:
    """Leaves out the settings that do not apply to this row."""
    ranks = counted(row.ranks, "rank") if row.ranks else None
    words = {
        "collective": row.collective,
        "ranks": f"groups {row.replica_groups}" if row.replica_groups else ranks,
        "dtype": row.dtype,
        "op": row.op,
        "root": None if row.root is None else f"root {row.root}",
        "counts": None if row.tokens else f"{row.counts} counts",
        "tokens": counted(row.tokens, "token") if row.tokens else None,
        "arrays": f"{row.arrays} arrays",
        "in_place": "in place" if row.in_place else "out of place",
        "timing": timing_label(row),
        "rotate": "rotated inputs" if row.rotate else _USUAL["rotate"],
        "algorithm": f"{row.algorithm} ({row.variant})" if row.variant else row.algorithm,
        "method": row.method,
    }
    if row.collective == "barrier":
        words |= dict.fromkeys(("dtype", "arrays", "in_place"))
    if row.is_program:
        words |= dict.fromkeys(("collective", "arrays", "in_place"))
    return {name: word for name, word in words.items() if word}
