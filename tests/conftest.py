"""The `gpu` mark, other machines' topologies, quick collection, the order of files, and skips."""

import gc
import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from collectives_runtime.algorithms.topology import topology_of
from collectives_runtime.backends import world_info
from collectives_runtime.backends.cuda.device.discovery import unusable_reason

#: What differs from the hardware that was found, by the number of ranks.
TOPOLOGIES = {
    "nvlink": lambda size: {"link": "nvlink"},
    "pcie": lambda size: {"link": "pcie", "peer_atomics": False},
    "two-hosts": lambda size: {"hosts": [2 * rank // size for rank in range(size)]},
}
#: These start first, in this order, so that the workers end together on short files.
LONG_FILES = (
    "tests/test_real_ranks.py",
    "tests/collectives/torch/test_features.py",
    "tests/collectives/bench/training/",
    "tests/collectives/torch/",
    "tests/models/",
    "tests/collectives/bench/test_jobs.py",
    "tests/runtime/backends/cuda/kernels/test_emulated",
    "tests/runtime/faults/",
    "tests/runtime/",
    "tests/test_",
)


def pytest_addoption(parser):
    parser.addoption(
        "--allow-skips",
        metavar="REGEX",
        help="Fail whatever is skipped for a reason that REGEX does not match.",
    )
    parser.addoption(
        "--list-skips",
        metavar="FILE",
        type=Path,
        help="Write what was skipped to FILE, which a later run takes as @FILE.",
    )
    parser.addoption("--topology", choices=TOPOLOGIES, help="Plan as if on such a machine.")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's is ignored
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    if allowed := config.getoption("allow_skips"):
        config.pluginmanager.register(SkipGuard(allowed))
    if changes := TOPOLOGIES.get(config.getoption("topology")):
        world_info.topology_of = lambda placements, members: replace(
            topology_of(placements, members), **changes(len(placements))
        )


def pytest_ignore_collect(collection_path, config):
    """Spare each rank the imports of files that can hold no test for it."""
    only_ranks = config.getoption("collectives_only") or config.getoption("collectives_ranks")
    if only_ranks and collection_path.match("test_*.py"):
        return b"mark.ranks" not in collection_path.read_bytes() or None
    return None


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: [not item.nodeid.startswith(start) for start in LONG_FILES])


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all of PyTorch and JAX


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at the exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := unusable_reason()):
        pytest.skip(f"needs a GPU: {reason}")


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("list_skips")) and not hasattr(config, "workerinput"):
        skipped = {report.nodeid for report in terminalreporter.stats.get("skipped", ())}
        path.write_text("".join(f"{name}\n" for name in sorted(skipped)))


class SkipGuard:
    def __init__(self, allowed):
        self.allowed = re.compile(allowed)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self.judge((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.judge((yield))

    def judge(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            _, _, reason = report.longrepr
            if not self.allowed.search(reason):
                report.outcome = "failed"
                report.longrepr = f"--allow-skips does not allow this skip. {reason}"
        return report
