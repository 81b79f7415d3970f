"""The file in which a rank records its calls. Any change to it needs a new `FORMAT`, but for
new keys in the notes, which readers pass over."""

import numpy as np

MAGIC, FORMAT, SUFFIX = b"collectives rec\n", 1, ".record"

#: As in execution/native/record.h, which describes the fields.
SITES, SAMPLES, RECENT, COUNTERS = 512, 32, 2048, 2048
#: Stands for all lines that came after the sites ran out.
OTHER_LINES = 0
NOTES_BYTES, STACK_BYTES = 192 << 10, 8 << 10


def _fields(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


#: Times are nanoseconds of the host's monotonic clock, but for `started_on`, which is since 1970.
HEADER = np.dtype(
    [
        ("magic", "S16"),
        *_fields("<i8", "format rank size pid has_exited started_on started_at alive_at"),
        # How much of the notes is written; the rank's `progress` when its stack was taken, and
        # since when that has stood still.
        *_fields("<i8", "notes_bytes stack_progress quiet_since"),
        *_fields("S64", "job launch host boot"),
    ]
)
SITE = np.dtype(
    [
        *_fields("<u8", "calls bytes parts ns issued issued_as ended"),
        ("running", "<i8"),
        ("begun", "<u8"),
        ("begun_at", "<i8"),
        ("samples", _fields("<u8", "id ns"), SAMPLES),
        ("first", _fields("<u8", "id ns")),
    ]
)
#: `what` holds the bit fields of a label.
PART = np.dtype([*_fields("<u8", "id what call"), *_fields("<i8", "start ns")])
TIMES = np.dtype(
    [
        *_fields("<u8", "issued finished lost"),
        ("sites", SITE, SITES),
        ("recent", PART, RECENT),
        ("counters", _fields("<u8", "calls ns"), COUNTERS),
    ]
)
#: Each note is a line of JSON: about the next site if it has a "source", and else about the rank.
RECORD = np.dtype(
    [
        ("header", HEADER),
        ("times", TIMES),
        ("stack", f"S{STACK_BYTES}"),
        ("notes", "u1", NOTES_BYTES),
    ]
)


def site_of(parts: np.ndarray) -> np.ndarray:
    return (parts["what"] % SITES).astype(np.int64)


def are_later(parts: np.ndarray) -> np.ndarray:
    """Than their calls' first."""
    return parts["what"] >> 21 & 1 == 1


def bytes_of(parts: np.ndarray) -> np.ndarray:
    return parts["what"] >> 22


def recent_parts(times: np.void) -> np.ndarray:
    """A copy, oldest first."""
    finished = int(times["finished"])
    return np.roll(times["recent"], -(finished % RECENT))[max(RECENT - finished, 0) :]


def progress(times: np.void) -> int:
    """It changes with every call."""
    return (int(times["issued"]) + int(times["finished"])) % 2**63
