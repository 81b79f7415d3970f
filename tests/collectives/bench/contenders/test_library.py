"""Our own calls, on a group and on streams that note what is asked of them."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from collectives.bench.contenders.library import prepare_library
from collectives.bench.contenders.setup import RankSetup
from collectives.bench.harness.arrays import NativeArrays
from collectives.bench.harness.devices import HostDevice
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.workloads.operands import Layout, Operands
from collectives.bench.workloads.workload import Workload


def prepared(workload, method, device, **calls):
    group, problem = SimpleNamespace(members=(0, 1), rank=0, size=2, **calls), workload.problem(2)
    layout = Layout(problem, workload.schedule, device.cache_bytes, in_place=False)
    operands = Operands(device, layout, np.empty(layout.nbytes, np.uint8), group, NativeArrays(np))
    setup = RankSetup(SimpleNamespace(device=device), workload, group, problem, operands, None)
    return prepare_library(setup, "auto", method)


def test_every_other_call_is_on_the_second_stream_and_loading_waits_for_both():
    log, device = [], HostDevice()
    device.two_streams = lambda: [SimpleNamespace(use=partial(log.append, name)) for name in "12"]
    device.synchronize = partial(log.append, ".")
    workload = Workload("all_reduce", np.dtype("float32"), 64)
    made = prepared(workload, "two-streams", device, all_reduce=lambda x, out: log.append("c"))
    for call in made.subject.batch(0, 4):
        call()
    made.load(1)
    assert "".join(log) == "c2c1c2c1.."


def test_each_call_of_a_round_has_other_counts():
    seen = set()

    def all_to_all(x, out, send_counts):
        seen.add(send_counts)

    workload = Workload("all_to_all", np.dtype("float32"), 1024, counts="exchanged")
    made = prepared(workload, "direct", HostDevice(), all_to_all=all_to_all)
    for call in made.subject.batch(0, 200):
        call()
    assert len(seen) == 200


@pytest.mark.parametrize("rotate", [False, True])
def test_rewriting_reaches_the_input_of_the_call_that_follows(rotate):
    inputs = []
    schedule = RoundSchedule("rewritten", rotate, calls=6)
    workload = Workload(
        "all_to_all", np.dtype("float32"), 1024, schedule=schedule, counts="exchanged"
    )
    made = prepared(workload, "direct", HostDevice(), all_to_all=lambda x, **_: inputs.append(x))
    for index, call in enumerate(made.subject.calls[:20]):
        call()
        inputs[-1][:] = 0
        made.subject.rewrite(index)
        assert inputs[-1].any()
