"""Runs the distributed tests that ship in PyTorch's wheel on a back end, as one rank of a job.

    torchrun --nproc-per-node 3 -m tests.support.torch_conformance BACKEND AS FOLDER [REGEX]

The tests look at a back end's name, so those are opened that are meant for the one named by AS.
Rank 0 writes each test's verdict to FOLDER/verdicts.json: "passed", "skipped" or an error.
"""

import faulthandler
import itertools
import json
import os
import re
import sys
import time
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from collectives.torch_plugin import register

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
#: A test that takes longer ends the job, with a traceback.
TEST_SECONDS = 120


class PeerFailed(Exception):
    pass


class Meetings:
    """Of the ranks in one test, outside the back end that it tests."""

    def __init__(self, store):
        self._store, self._numbers = store, itertools.count()

    def sync(self, wait_for=None, timeout=None):
        """In place of PyTorch's barrier, which polls files ten times a second."""
        if wait_for is None:
            key = f"meeting {next(self._numbers)}"
            self._store.add(key, 1)
            while self._store.add(key, 0) < SIZE:
                if self._store.check(["failed"]):
                    raise PeerFailed
                time.sleep(0.002)

    def agree(self, verdict):
        if verdict not in ("passed", "skipped"):
            self._store.set("failed", "")
        self._store.set(f"verdict {RANK}", verdict)
        verdicts = [self._store.get(f"verdict {rank}").decode() for rank in range(SIZE)]
        echoes = ["PeerFailed()", "skipped", "passed"]
        return min(verdicts, key=lambda text: echoes.index(text) if text in echoes else -1)


def load_suite(name, folder):
    """PyTorch's module reads these variables, and asks its questions, when it is imported."""
    os.environ.update(BACKEND=name, TEMP_DIR=str(folder))
    for part in ("barrier", "test_dir", "init_dir"):
        (folder / part).mkdir(exist_ok=True)
    from torch.testing._internal import common_distributed

    for feature in ("ddp", "subgroup"):
        common_distributed.DistTestCases.backend_feature[feature].add(name)
    common_distributed.skip_if_small_worldsize = lambda test: test  # it wants 8, and they need 3
    from torch.testing._internal.distributed import distributed_test

    bases = distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase
    skips = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
    return type("Suite", bases, {}), distributed_test.Barrier, skips


def verdict_of(test, skips):
    try:
        test()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as ending:
        return "skipped" if ending.code in skips else repr(ending)
    except Exception as error:
        return repr(error)[:500]
    return "passed"


def main(backend, tested_as, folder, pattern=""):
    warnings.simplefilter("ignore")
    register()  # for a checkout that is not installed
    folder, verdicts = Path(folder), {}
    suite, barrier, skips = load_suite(tested_as, folder)
    store = dist.FileStore(str(folder / "meetings"), SIZE)
    for name in unittest.defaultTestLoader.getTestCaseNames(suite):
        if not re.search(pattern, name) or getattr(
            getattr(suite, name), "__unittest_skip__", False
        ):
            continue
        faulthandler.dump_traceback_later(TEST_SECONDS, exit=True)
        case, meetings = suite(name), Meetings(dist.PrefixStore(name, store))
        case.rank, case.file_name, barrier.sync = RANK, str(folder / name), meetings.sync
        torch.manual_seed(1234)
        place = {"init_method": case.init_method, "rank": RANK, "world_size": SIZE}
        dist.init_process_group(backend, timeout=timedelta(seconds=30), **place)
        verdicts[name] = meetings.agree(verdict_of(getattr(case, name), skips))
        if dist.is_initialized():
            dist.destroy_process_group()
    faulthandler.cancel_dump_traceback_later()
    if RANK == 0:
        (folder / "verdicts.json").write_text(json.dumps(verdicts, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
