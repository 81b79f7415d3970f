"""The key `min_busbw`: the bus bandwidths that a machine must reach to be accepted."""

import re

import yaml

from collectives.bench.case import Floor
from collectives.bench.config.yaml_file import YamlSection
from collectives.bench.sizes import format_size, parse_size

KEY = "min_busbw"
_BANDWIDTH = re.compile(r"\+?(\d{1,9}(?:\.\d{0,9})?(?:[eE][-+]?\d)?|\.\d{1,9})\s*(?:GB/s|GBps)?")


def read_floors(section: YamlSection) -> tuple[Floor, ...]:
    """Read one bandwidth for all sizes, or a mapping from the size at which each starts."""
    if KEY not in section:
        return ()
    if not isinstance(section.node(KEY), yaml.MappingNode):
        return (Floor(0, section.value(KEY, parse_bandwidth, 0.0)),)
    by_size, floors = section.section(KEY), {}
    for name in by_size:
        with by_size.blame(name):
            if (size := parse_size(name)) in floors:
                raise ValueError(f"{format_size(size)} has a floor already; keep one")
        floors[size] = by_size.value(name, parse_bandwidth, 0.0)
    with section.blame(KEY):
        if not floors:
            raise ValueError("the mapping is empty; write one like {1MiB: 20, 1GiB: 150}")
    return tuple(Floor(*floor) for floor in sorted(floors.items()))


def parse_bandwidth(text: str) -> float:
    """
    >>> parse_bandwidth("0.5"), parse_bandwidth("150 GB/s")
    (0.5, 150.0)
    """
    if not (match := _BANDWIDTH.fullmatch(text)):
        raise ValueError(
            f"{text!r} is not a bandwidth; write gigabytes a second, like 0.5 or 150 GB/s "
            "(a link of 400 Gb/s carries 50 GB/s)"
        )
    return float(match[1])
