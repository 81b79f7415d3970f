"""Tells the tests that run on ranks from the others."""

import pytest


def ranks_of(item: pytest.Item) -> int | None:
    """Return the size of a test's world, or None for an ordinary test."""
    if item.get_closest_marker("ranks") is None or not hasattr(item, "callspec"):
        return None
    return item.callspec.params.get("world")
