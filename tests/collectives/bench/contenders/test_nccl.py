"""What the NCCL contenders ask of `cupy.cuda.nccl` and of the C library, which are stood in for."""

import ctypes
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock, call

import numpy as np
import pytest

from collectives.bench.contenders.nccl import communicator, prepare_nccl, prepare_nccl_window
from collectives.bench.contenders.setup import RankSetup
from collectives.bench.harness.devices import HostDevice
from collectives.bench.harness.job import Job
from collectives.bench.workloads.operands import Layout
from collectives.bench.workloads.workload import Workload
from collectives_runtime.errors import ArgumentError

FLOAT32, SUM, MAX, STREAM = 7, 0, 2, 55
VERSION, HANDLE = 23207, 1 << 40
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
    nccl.get_version, log.comm.comm = lambda: VERSION, HANDLE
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
    implementation(job, "send", array).calls[0]()
    onwards, back = (call.send(X, 256, FLOAT32, peer, STREAM) for peer in (2, 0))
    recv = call.recv(Y, 256, FLOAT32, 0, STREAM)
    assert log.comm.mock_calls == [call.start(), onwards, recv, call.end(), recv, back, recv]


def test_a_new_result_is_written_and_returned(job, log):
    made = implementation(job, "all_reduce", method="new-result")
    assert (made.calls[0]().data.ptr, made.result) == (NEW, None)
    assert log.comm.mock_calls == [call.allReduce(X, NEW, 256, FLOAT32, SUM, STREAM)]


@pytest.mark.parametrize(
    ("collective", "options", "lacking"),
    [
        ("scan", {}, "scan"),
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


# NCCL's signatures. It notes its arguments, so that one cut to 32 bits would show.
C_LIBRARY = """
#include <stdio.h>
#include <string.h>
char notes[999];
int version, makes_windows;
#define NOTE(...) sprintf(notes + strlen(notes), __VA_ARGS__), 0
int ncclGetVersion(int *out) { *out = version; return 0; }
int ncclAlltoAll(void *x, void *y, size_t count, int type, void *comm, void *stream) {
  return NOTE("all_to_all %zu %zu %zu %d %p %zu;", x, y, count, type, comm, stream);
}
int ncclMemAlloc(void **out, size_t size) { *out = (void *)0xa00000000; return NOTE("alloc;"); }
int ncclMemFree(void *at) { return NOTE("free %p;", at); }
int ncclCommWindowRegister(void *comm, void *at, size_t size, void **window, int flags) {
  *window = makes_windows ? (void *)0xb00000000 : 0;
  return NOTE("register %p %p %zu %d;", comm, at, size, flags);
}
int ncclCommWindowDeregister(void *comm, void *window) { return NOTE("deregister %p;", window); }
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    path = tmp_path_factory.mktemp("nccl") / "fake.so"
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=C_LIBRARY, text=True, check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def library(compiled, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", {"libnccl.so.2": compiled}.__getitem__)
    monkeypatch.setattr(Job, "nccl_uses_loopback", False)
    fake = SimpleNamespace(
        notes=(ctypes.c_char * 999).in_dll(compiled, "notes"),
        version=ctypes.c_int.in_dll(compiled, "version"),
        makes_windows=ctypes.c_int.in_dll(compiled, "makes_windows"),
    )
    fake.notes.value, fake.version.value, fake.makes_windows.value = b"", VERSION, 1
    return fake


def in_a_window(job):
    """Prepare an all-reduce, with NumPy's arrays standing for those on the window."""
    job.gather, job.barrier = lambda value: [value], lambda: None
    job.device.xp.cuda = Mock()
    job.device.xp.ndarray = lambda shape, dtype, pointer: np.empty(shape, dtype)
    workload = Workload("all_reduce", np.dtype("float32"), 1024)
    problem, group = workload.problem(4), SimpleNamespace(members=range(4), rank=1)
    layout = Layout(problem, workload.schedule, HostDevice().cache_bytes, in_place=False)
    setup = RankSetup(job, workload, group, problem, SimpleNamespace(layout=layout), None)
    return prepare_nccl_window(setup, "direct")


def test_an_all_to_all_goes_to_the_c_library(job, library):
    implementation(job, "all_to_all").calls[0]()
    assert library.notes.value.decode() == f"all_to_all {X} {Y} 64 {FLOAT32} {HANDLE:#x} {STREAM};"


def test_another_nccl_than_cupy_s_is_not_given_its_communicator(job, library):
    library.version.value = 22809
    with pytest.raises(ArgumentError, match="CuPy's NCCL is not the libnccl"):
        implementation(job, "all_to_all")


def test_one_window_serves_a_run_and_goes_before_its_communicator(job, log, library):
    log.comm.destroy.side_effect = lambda: log.destroyed_after(library.notes.value.decode())
    with job.cleanup:
        for _ in range(2):
            assert in_a_window(job).describe() == {"ran": "NCCL 2.32.7 in a symmetric window"}
    log.destroyed_after.assert_called_once_with(
        f"alloc;register {HANDLE:#x} 0xa00000000 {256 << 20} 1;"
        "deregister 0xb00000000;free 0xa00000000;"
    )


def test_memory_that_became_no_window_is_not_timed_as_one(job, library):
    library.makes_windows.value = 0
    for _ in range(2):
        with pytest.raises(ArgumentError, match="makes no symmetric windows"):
            in_a_window(job)
    assert library.notes.value.count(b"alloc;") == library.notes.value.count(b"free") == 1


def test_over_loopback_no_window_is_asked_for(job, library, monkeypatch):
    monkeypatch.setattr(Job, "nccl_uses_loopback", True)
    with pytest.raises(ArgumentError, match="no windows over loopback"):
        in_a_window(job)
    assert library.notes.value == b""
