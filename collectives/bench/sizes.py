"""Byte counts as people type and read them."""

import re
from decimal import Decimal

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}

_SIZE = re.compile(r"\+?(\d+(?:_\d+)*(?:\.\d*)?(?:e\+?\d{1,2})?)\s*([a-z]*)")
_LARGEST = 2**63 - 1
UNITS_HELP = "K, M, G and KiB, MiB, GiB are powers of 1024; KB, MB, GB are powers of 1000"


def parse_size(text: str) -> int:
    """Return the bytes in `text`, or raise ValueError.

    >>> [parse_size(text) for text in ("1e6", "4K", "4 KiB", "1MB", "1_024")]
    [1000000, 4096, 4096, 1000000, 1024]
    """
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(
            f"{text!r} is not a size; write one like 4096, 1e6, 4K, 4 KiB or 1MB ({UNITS_HELP})"
        )
    # YAML cuts a list's 1,024 into 1 and 024.
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}|0\d\d", match[1]):
        raise ValueError(f"{text!r} is ambiguous; write a size without a thousands separator")
    size = Decimal(match[1]) * _UNITS[match[2]]
    if size != int(size) or not 1 <= size <= _LARGEST:
        raise ValueError(f"{text!r} is {size:g} bytes; a size is a whole number from 1 to 2^63")
    return int(size)


def format_size(size: int) -> str:
    """Return `size` in the largest binary unit that it fills, to four digits.

    >>> format_size(1536), format_size(64 << 20), format_size(12)
    ('1.5 KiB', '64 MiB', '12 B')
    """
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.4g} {units[power]}"


def size_range(first: int, last: int, factor: int) -> tuple[int, ...]:
    """Return `first`, `first * factor` and so on, as far as `last`."""
    if first > last:
        raise ValueError(
            f"the first size, {format_size(first)}, is above the last, {format_size(last)}"
        )
    sizes = [first]
    while sizes[-1] * factor <= last:
        sizes.append(sizes[-1] * factor)
    return tuple(sizes)
