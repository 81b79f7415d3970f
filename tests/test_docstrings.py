"""The examples in docstrings give what they show."""

import doctest
import importlib

import numpy as np
import pytest

import collectives as cc
from tests.support.jobs import ROOT

MODULES = [
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__")
    for base, package in ((ROOT, "collectives"), (ROOT / "runtime", "collectives_runtime"))
    for path in sorted((base / package).rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def on_ranks(count, fn):
    """`fn(world)` on simulated ranks, with arrays as lists."""
    results = cc.simulate(fn, count)
    return [result.tolist() if isinstance(result, np.ndarray) else result for result in results]


@pytest.mark.parametrize("name", MODULES)
def test_examples(name):
    names = {"np": np, "on_ranks": on_ranks}
    results = doctest.testmod(importlib.import_module(name), extraglobs=names, verbose=False)
    assert results.attempted and not results.failed
