"""One test on simulated ranks, with the verdict that real ones would give."""

from collections.abc import Callable

import pytest

from collectives.api.group import Group
from collectives.api.simulation import simulate
from collectives.pytest_plugin.endings import Kind, kind_of
from collectives.pytest_plugin.items import timeout_of
from collectives.pytest_plugin.patches import keep_patches_by_rank


def run_simulated(item: pytest.Item, test: Callable[[Group], None], ranks: int) -> None:
    ends: list[tuple[Kind, int, BaseException]] = []

    def on_rank(world: Group) -> None:
        try:
            test(world)
        except BaseException as error:
            kind = kind_of(item, error)
            if kind.is_unexpected:
                raise
            error.add_note(f"Raised on simulated rank {world.rank} of {ranks}.")
            ends.append((kind, world.rank, error))

    keep_patches_by_rank()
    try:
        simulate(on_rank, ranks, timeout=timeout_of(item.config))
    except Exception as error:
        ends.append((kind_of(item, error), -1, error))
    if ends:
        raise min(ends, key=lambda end: end[:2])[2]
