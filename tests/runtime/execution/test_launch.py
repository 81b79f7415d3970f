"""What the dispatcher hands a GPU's launcher, as native/launcher.h promises."""

import ctypes
import itertools
import sys
from ctypes import POINTER, c_bool, c_int, c_int64, c_void_p, py_object

import numpy as np
import pytest

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.bootstrap.threads import Cluster
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.faults.health import Health
from collectives_runtime.ops.specs import check_call
from collectives_runtime.ops.transfers import check_exchange
from collectives_runtime.ops.uneven import COUNTED, UNEVEN_ALL_TO_ALL
from tests.support.emulator import EmulatedMemory, on_device

LAUNCHED, DECLINED = 0, 1
CAPSULE_NAME = b"collectives.launcher"


class Operand(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("address", "end", "tensor", "whole_shape")),
        ("shift_count", c_int),
        ("shifts", c_int64 * 20),
        ("copies", POINTER(abi.Copy)),
        ("copy_count", c_int),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, POINTER(Operand)) for name in ("x", "out")),
        *((name, c_int) for name in ("x_count", "out_count")),
        ("number", c_int64),
        ("entry", py_object),
        ("slices", POINTER(c_int64 * 4)),
        ("slice_count", c_int),
        ("shared_fingerprint", POINTER(ctypes.c_uint32)),
        ("stream", c_void_p),
        ("of_torch", c_bool),
        ("owners", py_object * 3),
    )


class Probe(Scheduler):
    """Its launcher is `launch(call)`. The slow path only counts."""

    def __init__(self, call, launch):
        self._function = ctypes.PYFUNCTYPE(c_int, c_void_p, POINTER(Launch))(
            lambda _, call: launch(call[0])
        )
        self._launcher = ctypes.cast(self._function, c_void_p)
        new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, ctypes.c_char_p, c_void_p)(
            ("PyCapsule_New", ctypes.pythonapi)
        )
        self.native = new_capsule(ctypes.addressof(self._launcher), CAPSULE_NAME, None)
        self.health, self.slow_calls = Health((0, 1), 0, 20.0, Cluster(2)), 0
        self.plan = Plan(call, LaunchDimensions("nccl"), self, EmulatedMemory(), self.health)

    def run(self, inputs, outputs):
        self.slow_calls += 1

    start = run


def strided(view):
    array = on_device(view)
    array.strides = view.strides
    return array


def make_copies(operand):
    """As copy.cu does."""
    for copy in operand.copies[: operand.copy_count]:
        raw = np.frombuffer(copy, np.int64)
        source, target, count = raw[:3].tolist()
        dimensions = raw[5:].tolist()[: 3 * copy.dimensions]
        extents, target_strides, source_strides = (dimensions[k::3] for k in range(3))
        assert np.prod(extents) == count
        assert not any(n % copy.unit for n in (source, target, *target_strides, *source_strides))
        for index in itertools.product(*map(range, extents)):
            to, from_ = (int(np.dot(index, s)) for s in (target_strides, source_strides))
            ctypes.memmove(target + to, source + from_, copy.unit)


def echo(call):
    """Like a call in which every input comes back in the output of its index."""
    for k in range(call.x_count):
        make_copies(call.x[k])
    for k in range(call.x_count):
        x, out = call.x[k], call.out[k]
        ctypes.memmove(out.address, x.address, x.end - x.address)
        make_copies(out)
    return LAUNCHED


VIEWS = {
    "a column": lambda a: a[:, 1, 2],
    "rows": lambda a: a[1:, :2],
    "a transpose": lambda a: a.transpose(2, 0, 1),
    "backwards": lambda a: a[::-1, :, ::-2],
    "odd runs": lambda a: a[:, :, 1:6],
}


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_operand_with_gaps_gets_a_stand_in_and_its_copy(view, dtype):
    source = np.arange(96).astype(dtype).reshape(4, 3, 8)
    target, wanted, owners = np.zeros_like(source), np.zeros_like(source), []
    view(wanted)[...] = view(source)

    def launch(call):
        owners.extend(array.data.ptr for array in call.owners[2])
        assert sorted(owners) == sorted([call.x[0].address, call.out[0].address])
        return echo(call)

    probe = Probe(check_call("all_reduce", view(source).shape, dtype, 2), launch)
    probe.plan(strided(view(source)), out=strided(view(target)))
    assert (len(owners), probe.slow_calls) == (2, 0)
    np.testing.assert_array_equal(target, wanted)


def test_an_out_whose_elements_share_memory_is_declined():
    probe = Probe(check_call("all_reduce", (3, 3), "int64", 2), echo)
    out = np.lib.stride_tricks.as_strided(np.zeros(9, int), (3, 3), (16, 8))
    with pytest.raises(ValueError, match="share memory"):
        probe.plan(on_device(np.ones((3, 3), int)), out=strided(out))


def test_a_message_that_a_strided_recv_could_reach_is_read_first():
    grid, other = np.arange(9).reshape(3, 3), np.full(3, 77)
    message = (((3,), grid.dtype), 1)
    probe = Probe(check_exchange([message] * 2, [message] * 2, 2, "auto"), echo)
    got = np.zeros(3, int)
    probe.plan([on_device(other), on_device(grid[1])], out=[strided(grid[:, 0]), on_device(got)])
    assert (probe.slow_calls, grid[:, 0].tolist(), got.tolist()) == (0, [77] * 3, [3, 4, 5])


def uneven_probe(launch):
    counts = {"send_counts": [0, 0], "recv_counts": [0, 0]}
    return Probe(check_call(UNEVEN_ALL_TO_ALL, (0, 3), "int16", 2, **counts), launch)


def test_counts_become_slices():
    seen = []

    def launch(call):
        seen.append([list(each) for each in call.slices[: call.slice_count]])
        return LAUNCHED

    probe, x = uneven_probe(launch), on_device(np.ones((5, 3), np.int16))
    got = probe.plan.attempt_counts(x, None, sys._getframe(), False, [1, 4], np.int32([1, 2]))
    assert (got.shape, seen) == ((3, 3), [[[0, 6, 0, 6], [6, 24, 6, 12]]])
    assert [tally.bytes for tally in probe.health.recorder.counters.values()] == [30]


def test_counts_that_the_launcher_declines_leave_no_record():
    probe, x = uneven_probe(lambda call: DECLINED), on_device(np.ones((5, 3), np.int16))
    got = probe.plan.attempt_counts(x, None, sys._getframe(), False, [1, 4], [1, 2])
    recorder = probe.health.recorder
    assert (got, recorder.count, recorder.recent(1, all_groups=True)) == (NotImplemented, 0, [])
    assert [(tally.calls, tally.bytes) for tally in recorder.counters.values()] == [(0, 0)]


@pytest.mark.parametrize(
    ("name", "rows", "slices"),
    [
        ("all_gather", 10, [[0, 20, 0, 20], [0, 20, 20, 6]]),
        ("gather", 10, [[0, 20, 0, 20], [0, 0, 20, 6]]),
        ("scatter", 13, [[0, 20, 0, 20], [20, 6, 0, 0]]),
    ],
)
def test_shared_counts_also_give_the_fingerprint_of_their_own_plan(name, rows, slices):
    def call_with(counts):
        return check_call(COUNTED[name], (sum(counts),), "int16", 2, counts=counts)

    seen = []

    def launch(call):
        seen.append(([list(each) for each in call.slices[:2]], call.shared_fingerprint[0]))
        return LAUNCHED

    probe, x = Probe(call_with([1, 0]), launch), on_device(np.ones(rows, np.int16))
    probe.plan.attempt_counts(x, None, sys._getframe(), False, [10, 3], None)
    assert seen == [(slices, call_with([10, 3]).fingerprint)]
    assert probe.health.recorder.recent(1, all_groups=True)[0].description == str(
        call_with([10, 3])
    )
