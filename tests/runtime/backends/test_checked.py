"""A thunk that compares the ranks' calls on their hosts first."""

from types import SimpleNamespace

import pytest

from collectives_runtime.backends import checked
from collectives_runtime.errors import ArgumentError


def test_a_launch_that_is_refused_reaches_neither_the_peers_nor_the_gpu(monkeypatch):
    steps, refusals = [], [ArgumentError("not in a graph")]

    def admit():
        if refusals:
            raise refusals.pop()

    monkeypatch.setattr(checked, "compare_calls", lambda *_: lambda: steps.append("compared"))
    inner = SimpleNamespace(
        follows_device_offsets=False, blocks_host=False, launch=lambda *_: steps.append("launched")
    )
    thunk = checked.Checked(inner, None, None, admit)
    with pytest.raises(ArgumentError):
        thunk.launch((), (), 0)
    thunk.launch((), (), 0)
    assert steps == ["compared", "launched"]
