"""What the bare NCCL contender asks of `cupy.cuda.nccl`, which a recorder stands in for."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock, call

import numpy as np
import pytest

from collectives.bench.contenders.nccl import communicator, prepare_nccl
from collectives.bench.harness.job import Job
from collectives.bench.workloads.workload import Workload
from collectives_runtime.errors import ArgumentError

FLOAT32, SUM, MAX, STREAM = 7, 0, 2, 55
X, Y, NEW = 1000, 2000, 3000


def cupy_array(address):
    return SimpleNamespace(data=SimpleNamespace(ptr=address))


def tensor(address):
    return SimpleNamespace(data_ptr=lambda: address)


@pytest.fixture
def log(monkeypatch):
    """Records the calls of the device, and of NCCL and its communicator."""
    log = Mock()
    nccl = SimpleNamespace(NCCL_FLOAT32=FLOAT32, NCCL_SUM=SUM, NCCL_MAX=MAX)
    nccl.get_unique_id, nccl.NcclCommunicator = lambda: b"own id", log.connect
    nccl.groupStart, nccl.groupEnd = log.comm.start, log.comm.end
    log.connect.return_value = log.comm
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=nccl))
    return log


@pytest.fixture
def job(log):
    """Rank 1 of 4."""
    job = object.__new__(Job)
    job.world = SimpleNamespace(backend="cuda", rank=1, size=4)
    cuda = SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=STREAM))
    job.device = SimpleNamespace(xp=SimpleNamespace(cuda=cuda), synchronize=log.synchronize)
    job.gather = lambda value: [b"id 0", value, None, b"id 3"]
    job.cleanup, job._kept = ExitStack(), {}
    return job


def implementation(job, collective, array=cupy_array, method="direct", dtype="float32", **options):
    workload = Workload(collective, np.dtype(dtype), 1024, options=options)
    operands = SimpleNamespace(
        slots=[SimpleNamespace(input=array(X), output=array(Y))],
        library=SimpleNamespace(allocator=lambda shape, dtype: lambda: array(NEW)),
    )
    setup = SimpleNamespace(
        job=job,
        workload=workload,
        group=job.world,
        problem=workload.problem(4),
        operands=operands,
        prepared=lambda calls, result, describe: SimpleNamespace(calls=calls, result=result),
    )
    return prepare_nccl(setup, method)


@pytest.mark.parametrize("array", [cupy_array, tensor])
@pytest.mark.parametrize(
    ("collective", "options", "expected"),
    [
        ("all_reduce", {}, call.allReduce(X, Y, 256, FLOAT32, SUM, STREAM)),
        ("reduce", {"op": "max", "root": 3}, call.reduce(X, Y, 256, FLOAT32, MAX, 3, STREAM)),
        ("reduce_scatter", {}, call.reduceScatter(X, Y, 64, FLOAT32, SUM, STREAM)),
        ("all_gather", {}, call.allGather(X, Y, 64, FLOAT32, STREAM)),
        ("broadcast", {}, call.broadcast(X, Y, 256, FLOAT32, 0, STREAM)),
    ],
)
def test_arguments_are_in_nccl_s_order(job, log, array, collective, options, expected):
    implementation(job, collective, array, **options).calls[0]()
    assert log.comm.mock_calls == [expected]


@pytest.mark.parametrize("array", [cupy_array, tensor])
def test_a_shift_is_one_group_and_an_odd_position_answers_a_round_trip(job, log, array):
    implementation(job, "sendrecv", array).calls[0]()
    implementation(job, "round_trip", array).calls[0]()
    onwards, back = (call.send(X, 256, FLOAT32, peer, STREAM) for peer in (2, 0))
    recv = call.recv(Y, 256, FLOAT32, 0, STREAM)
    assert log.comm.mock_calls == [call.start(), onwards, recv, call.end(), recv, back]


def test_a_new_result_is_written_and_returned(job, log):
    made = implementation(job, "all_reduce", method="new-result")
    assert (made.calls[0]().data.ptr, made.result) == (NEW, None)
    assert log.comm.mock_calls == [call.allReduce(X, NEW, 256, FLOAT32, SUM, STREAM)]


@pytest.mark.parametrize(
    ("collective", "options", "lacking"),
    [
        ("all_to_all", {}, "all_to_all"),
        ("all_reduce", {"dtype": "int16"}, "'int16'"),
        ("all_reduce", {"op": "avg"}, "'avg'"),
    ],
)
def test_what_nccl_lacks_is_refused(job, collective, options, lacking):
    with pytest.raises(ArgumentError, match=f"has no {lacking}"):
        implementation(job, collective, **options)


@pytest.mark.parametrize(
    ("groups", "arguments"),
    [((), (4, b"id 0", 1)), (((3, 2, 1),), (3, b"id 3", 2)), (((0,), (1, 2)), (2, b"own id", 0))],
)
def test_a_group_connects_once_and_is_destroyed_after_a_wait(job, log, groups, arguments):
    with job.cleanup:
        assert communicator(job, groups) is communicator(job, groups) is log.comm
    assert log.mock_calls == [call.connect(*arguments), call.synchronize(), call.comm.destroy()]


def test_a_rank_in_no_group_does_not_connect(job, log):
    with job.cleanup:
        assert communicator(job, ((0, 2),)) is None
    assert log.mock_calls == []


def test_after_an_error_nothing_waits_for_the_other_ranks(job, log):
    with pytest.raises(TimeoutError), job.cleanup:
        communicator(job, ())
        raise TimeoutError
    assert not log.synchronize.called and not log.comm.destroy.called
