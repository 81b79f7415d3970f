"""Address computation: what is handed on as it is, and what is staged."""

import numpy as np
import pytest

from collectives_runtime.execution.address_computation import AddressComputationThunk, Pairing
from collectives_runtime.execution.thunks import FunctionThunk, Thunk
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.windows import Region, Shift, Window
from collectives_runtime.ops.specs import check_call


class CountingMemory(HostMemory):
    def __init__(self):
        self.copies = self.allocations = 0
        self.kernels = self

    def copy(self, target, source):
        self.copies += 1
        HostMemory.kernels.copy(target, source)

    def scratch(self, shape, dtype):
        self.allocations += 1
        return super().scratch(shape, dtype)


class Recorder(Thunk):
    """Position 1 of a group of 2."""

    def __init__(self, kind, shape, *, follows_device_offsets=False):
        call = check_call(kind, shape, "float32", 2)
        elements = call.spec.routing(call, 1).in_place_offset(1)
        self.in_place_offset = elements and 4 * elements
        self.follows_device_offsets = follows_device_offsets

    def launch(self, inputs, outputs, stream):
        self.x, self.out = (r if self.follows_device_offsets else r.view for r in inputs + outputs)


def launch(inner, x, out):
    """The numbers of copies and allocations."""
    memory, offset = CountingMemory(), getattr(inner, "in_place_offset", None)
    regions = [memory.locate(x, "x")], [memory.locate(out, "out")]
    AddressComputationThunk(inner, memory, [Pairing(in_place_offset=offset)]).launch(*regions, 0)
    return memory.copies, memory.allocations


def offset_in(buffer, view):
    return view.ctypes.data - buffer.ctypes.data


@pytest.mark.parametrize(
    ("shape", "starts", "sizes", "byte"),
    [
        ((5, 6, 64), (7, -3, 9), (1, 2, 64), 6144),
        ((10, 64), (4, 0), (4, 64), 1024),
        ((10, 64), (8, 0), (4, 64), 1536),
        ((10, 6), (1, 0), (4, 6), 24),
        ((10, 6), (2, 1), (1, 3), 52),
        ((6,), (np.array(-1, np.int32),), (2,), 0),
        ((6,), (np.array(2**32 - 1, np.uint32),), (2,), 16),
    ],
)
def test_a_contiguous_window_at_host_offsets_is_pointer_arithmetic(shape, starts, sizes, byte):
    source, target = np.zeros((2, *shape), np.float32)
    inner = Recorder("all_reduce", sizes)
    assert launch(inner, Window(source, starts, sizes), Window(target, starts, sizes)) == (0, 0)
    assert (offset_in(source, inner.x), offset_in(target, inner.out)) == (byte, byte)


def test_offsets_past_32_bits(tmp_path):
    buffer = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=(2**32 + 8,))
    buffer[2**31 + 1 : 2**31 + 3] = 1, 2
    x, out = Window(buffer, (2**31 + 1,), (2,)), Window(buffer, (np.array(2**40),), (2,))
    assert launch(FunctionThunk(np.negative), x, out) == (0, 0)
    assert buffer[-3:].tolist() == [0, -1, -2]


def test_only_the_strided_side_is_staged():
    buffer, dense = np.zeros((5, 6, 64), np.float32), np.zeros((2, 2, 64), np.float32)
    strided, inner = Window(buffer, (0, 0, 0), dense.shape), Recorder("all_reduce", dense.shape)
    assert launch(inner, strided, dense) == (1, 1) and inner.out is dense
    assert launch(inner, dense, strided) == (1, 1) and inner.x is dense


@pytest.mark.parametrize(
    ("kind", "x", "out", "copies"),
    [
        ("all_reduce", slice(0, 4), slice(0, 4), 0),
        ("all_reduce", slice(0, 4), slice(4, 8), 0),
        ("all_reduce", slice(0, 4), slice(3, 7), 1),
        ("reduce_scatter", slice(0, 4), slice(2, 4), 0),
        ("reduce_scatter", slice(0, 4), slice(0, 2), 1),
        ("all_gather", slice(2, 4), slice(0, 4), 0),
        ("all_gather", slice(0, 2), slice(0, 4), 1),
        ("all_to_all", slice(0, 4), slice(0, 4), 1),
    ],
)
def test_overlap_costs_a_copy_unless_it_is_the_in_place_form(kind, x, out, copies):
    buffer = np.zeros(8, np.float32)
    assert launch(Recorder(kind, buffer[x].shape), buffer[x], buffer[out]) == (copies, copies)


def shifted(buffer, start):
    """Four elements at an offset that only a device would read."""
    return Region(buffer[:4], (Shift(start, buffer.size - 4, buffer.itemsize),))


def test_a_kernel_is_handed_device_offsets_unread():
    buffer, start = np.zeros(16, np.float32), np.array(5)
    inner, region = (
        Recorder("all_reduce", (4,), follows_device_offsets=True),
        shifted(buffer, start),
    )
    assert launch(inner, region, region) == (0, 0)
    assert inner.x.shifts[0].start is inner.out.shifts[0].start is start
    assert launch(Recorder("all_reduce", (4,)), region, region) == (2, 2)


def test_device_offsets_that_might_overlap_are_staged():
    buffer = np.zeros(16, np.float32)
    inner = Recorder("all_reduce", (4,), follows_device_offsets=True)
    assert launch(inner, shifted(buffer, np.array(0)), shifted(buffer, np.array(0))) == (1, 1)
    assert launch(inner, shifted(buffer, np.array(0)), buffer[12:]) == (1, 1)
    assert launch(inner, shifted(buffer[:12], np.array(0)), buffer[12:]) == (0, 0)


def test_a_device_offset_inside_the_output_is_read_before_the_launch():
    source, target = np.zeros((2, 16), np.float32)
    start = target.view(np.int32)[1, ...]
    inner = Recorder("all_reduce", (4,), follows_device_offsets=True)
    launch(inner, shifted(source, start), target[:4])
    assert inner.x.shifts == ()
    launch(inner, source[:4], shifted(target, start))
    assert inner.out.shifts == ()
