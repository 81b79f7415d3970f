"""Tells the tests that run on ranks from the others."""

import pytest


def ranks_of(item: pytest.Item) -> int | None:
    """Return the size of a test's world, or None for an ordinary test."""
    if item.get_closest_marker("ranks") is None or not hasattr(item, "callspec"):
        return None
    return item.callspec.params.get("world")


def timeout_of(config: pytest.Config) -> float:
    from collectives_runtime.arguments import default_timeout  # which loads NumPy

    seconds: float | None = config.getoption("collectives_timeout")
    return default_timeout(60.0) if seconds is None else seconds
