"""The values of nccl-tests' flags and variables. Each parser raises ValueError with the cause."""

import operator
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import PurePath

import numpy as np

from collectives.bench.calls.config import parse_algorithm_name, parse_dtype
from collectives.bench.config.yaml_file import choice, integer
from collectives.bench.harness.process_groups import TORCH_BACKENDS
from collectives.bench.nccl_tests import OPS, PROGRAMS, TYPES

#: Gives a rank the number of its group.
Colouring = Callable[[int], int]

_SIZE = re.compile(r"(\d{1,19}(?:\.\d{0,19})?(?:e\+?\d\d?)?)\s*(?:([kmg])(?:i?b)?|b)?")
_UNITS = {None: 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_SPLITS = {
    **dict.fromkeys(("and", "&"), operator.and_),
    **dict.fromkeys(("or", "|"), operator.or_),
    **dict.fromkeys(("mod", "%"), operator.mod),
    **dict.fromkeys(("div", "/"), operator.floordiv),
}
_SPLIT = re.compile(r"(and|or|mod|div|[&|%/])\s*(0x[0-9a-f]{1,16}|0b[01]{1,64}|0|[1-9]\d{0,18})")


def parse_collective(text: str) -> str:
    """
    >>> parse_collective("alltoall"), parse_collective("./build/all_reduce_perf")
    ('all_to_all', 'all_reduce')
    """
    name = re.sub(r"_perf(_mpi)?$", "", PurePath(text).name)
    if name == "hypercube":
        raise ValueError("hypercube is an all-gather made of sends; time all_gather or sendrecv")
    return choice(PROGRAMS)(name)


def parse_bytes(text: str) -> int:
    """nccl-tests reads only a unit's first letter, so its MB is 2^20 bytes too.

    >>> parse_bytes("128M"), parse_bytes("1.5kB"), parse_bytes("0")
    (134217728, 1536, 0)
    """
    match = _SIZE.fullmatch(text.strip().lower())
    if not match or (size := int(Decimal(match[1]) * _UNITS[match[2]])) >= 2**63:
        raise ValueError(f"{text!r} is not a size; write one like 8, 64K, 128M or 8G")
    return size


def parse_types(text: str) -> tuple[np.dtype, ...]:
    """NumPy's names for the same types are taken too."""
    name = choice(dict.fromkeys([*TYPES, *TYPES.values(), "all"]))(text)
    return tuple(map(parse_dtype, TYPES.values() if name == "all" else [TYPES.get(name, name)]))


def parse_ops(text: str) -> tuple[str, ...]:
    if text.lower() == "mulsum":
        raise ValueError("mulsum scales each rank's input first, which no call here does; use sum")
    name = choice([*OPS, "all"])(text)
    return OPS if name == "all" else (name,)


def parse_perf_algorithm(text: str) -> str:
    if (name := parse_algorithm_name(text)) in ("torch", *TORCH_BACKENDS):
        raise ValueError(
            f"{name} does not run in both placements; time it with `collectives bench`"
        )
    return name


def parse_root(text: str) -> int | None:
    """Return None for every root in turn."""
    return None if text.lower() in ("all", "-1") else integer(0)(text)


def parse_split(text: str) -> Colouring:
    """
    >>> [*map(parse_split("MOD 2"), range(4))], [*map(parse_split("|0b01"), range(4))]
    ([0, 1, 0, 1], [1, 1, 3, 3])
    """
    if not (match := _SPLIT.fullmatch(text.strip().lower())):
        raise ValueError("expected AND, OR, MOD or DIV and a number, as in 'MOD 8' or 'AND 0x7'")
    apply, number = _SPLITS[match[1]], int(match[2], 0)
    if number == 0 and apply in (operator.mod, operator.floordiv):
        raise ValueError("ranks cannot be divided by 0")
    return lambda rank: apply(rank, number)


def parse_split_mask(text: str) -> Colouring:
    """The mask is hexadecimal, with or without its 0x."""
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,16}", text.strip().lower()):
        raise ValueError("expected a hexadecimal mask, such as 0x7")
    return parse_split(f"AND {int(text, 16)}")
