"""Collective communication across GPUs, CPUs and simulated ranks."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from collectives_runtime.algorithms.choice import launch_dimensions
    from collectives_runtime.algorithms.topology import Topology
    from collectives_runtime.errors import (
        ArgumentError,
        CollectiveError,
        CollectiveTimeout,
        MismatchError,
    )
    from collectives_runtime.execution.work import Work
    from collectives_runtime.ops.offset_map import indices_spec_for_dynamic_slice

    from . import ops
    from .api.experts import Dispatched, MoeAllToAll
    from .api.group import Group
    from .api.simulation import simulate
    from .api.slices import call, dynamic_slice
    from .api.world import init
    from .programs import Program, trace

# Loaded on first use: pytest imports this package for its plugin in every project that has it.
_HOMES = {
    "ArgumentError": "collectives_runtime.errors",
    "CollectiveError": "collectives_runtime.errors",
    "CollectiveTimeout": "collectives_runtime.errors",
    "Dispatched": "collectives.api.experts",
    "Group": "collectives.api.group",
    "MismatchError": "collectives_runtime.errors",
    "MoeAllToAll": "collectives.api.experts",
    "Program": "collectives.programs",
    "Topology": "collectives_runtime.algorithms.topology",
    "Work": "collectives_runtime.execution.work",
    "call": "collectives.api.slices",
    "dynamic_slice": "collectives.api.slices",
    "indices_spec_for_dynamic_slice": "collectives_runtime.ops.offset_map",
    "init": "collectives.api.world",
    "launch_dimensions": "collectives_runtime.algorithms.choice",
    "simulate": "collectives.api.simulation",
    "trace": "collectives.programs",
}

__all__ = [
    "ArgumentError",
    "CollectiveError",
    "CollectiveTimeout",
    "Dispatched",
    "Group",
    "MismatchError",
    "MoeAllToAll",
    "Program",
    "Topology",
    "Work",
    "call",
    "dynamic_slice",
    "indices_spec_for_dynamic_slice",
    "init",
    "launch_dimensions",
    "ops",
    "simulate",
    "trace",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("collectives.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'collectives' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
