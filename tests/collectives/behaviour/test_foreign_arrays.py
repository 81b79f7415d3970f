"""PyTorch tensors and DLPack arrays, on the back end's device."""

import numpy as np
import pytest

import collectives as cc
from tests.support.trials import algorithms, download, upload

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def place(torch):
    def on_device(world, tensor):
        if world.backend != "cuda":
            return tensor.clone()
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no GPU support")
        return tensor.to(f"cuda:{world.xp.cuda.Device().id}")

    return on_device


class Exported:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_come_back_as_tensors(world, torch, place, dtype):
    ramp = torch.arange(6, dtype=getattr(torch, dtype)).reshape(2, 3)
    x = place(world, ramp + world.rank)
    results = [world.all_reduce(x, algorithm=a) for a in ("auto", algorithms(world, "reduce")[-1])]
    for total in results:
        assert (type(total), total.dtype, total.device) == (torch.Tensor, x.dtype, x.device)
        assert torch.equal(total.cpu(), 2 * ramp + 1)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float16", "complex64", "float8_e4m3fn"])
def test_tensors_of_any_type_move(world, torch, place, dtype):
    pieces = [torch.tensor([rank, 1, 0]).float().to(getattr(torch, dtype)) for rank in range(2)]
    gathered = world.all_gather(place(world, pieces[world.rank]))
    assert gathered.dtype == pieces[0].dtype
    assert gathered.cpu().tolist() == pieces[0].tolist() + pieces[1].tolist()
    assert world.broadcast(gathered[::3]).cpu().tolist() == [0, 1]


def test_a_tensor_as_out_is_written_where_it_lies(world, torch, place):
    base = place(world, torch.arange(12.0).reshape(3, 4))
    row, column, address = base[1], base[:, 3], base.data_ptr()
    assert world.all_reduce(row, out=row) is row
    world.all_reduce(column, out=column)
    assert base.data_ptr() == address
    assert base.tolist() == [[0, 1, 2, 6], [8, 10, 12, 28], [8, 9, 10, 22]]


def test_scalar_empty_and_expanded_tensors(world, torch, place):
    one = place(world, torch.tensor(1.0))
    results = [world.all_reduce(x) for x in (one, place(world, torch.ones(0, 2)), one.expand(3))]
    assert [r.tolist() for r in results] == [2, [], [2, 2, 2]]
    assert results[1].shape == (0, 2)
    with pytest.raises(cc.ArgumentError, match="read-only"):
        world.all_reduce(results[2], out=one.expand(3))


def test_parameters_are_taken_without_their_graph(world, torch, place):
    weight = torch.nn.Parameter(place(world, torch.full((3,), float(world.rank))))
    with torch.no_grad():
        total = world.all_reduce(weight)
        world.broadcast(weight, root=1, out=weight)
    assert (total.tolist(), total.requires_grad, weight.tolist()) == ([1] * 3, False, [1] * 3)


def test_windows_on_tensors_with_tensor_starts(world, torch, place):
    buffer, start = place(world, torch.arange(6.0)), place(world, torch.tensor(world.rank))
    total = world.all_reduce(cc.dynamic_slice(buffer, (start,), (2,)))
    world.all_reduce(total, out=cc.dynamic_slice(buffer, (torch.tensor(99),), (2,)))
    assert isinstance(total, torch.Tensor)
    assert buffer.tolist() == [0, 1, 2, 3, 2, 6]


def test_call_lends_tensors_without_a_copy(world, torch, place):
    buffer, seen = place(world, torch.arange(6, dtype=torch.bfloat16)), []

    def copy(x, *, out):
        seen.extend((type(a), a.dtype, a.data_ptr() - buffer.data_ptr()) for a in (x, out))
        out.copy_(x)

    cc.call(copy, cc.dynamic_slice(buffer, (1,), (2,)), out=cc.dynamic_slice(buffer, (4,), (2,)))
    assert seen == [(torch.Tensor, torch.bfloat16, offset) for offset in (2, 8)]
    assert buffer.tolist() == [0, 1, 2, 3, 1, 2]


def test_tensors_and_arrays_mix(world, torch, place):
    out = upload(world, np.zeros(2, np.float32))
    world.all_reduce(place(world, torch.ones(2)), out=out)
    world.synchronize()
    assert download(out).tolist() == [2, 2]


def test_tensors_without_plain_memory_are_refused(world, torch):
    ones = torch.ones(2)
    for tensor in (ones.to_sparse(), ones.to("meta"), ones.to(torch.complex64).conj()):
        with pytest.raises(cc.ArgumentError, match="cannot use the memory of x"):
            world.all_reduce(tensor)


def test_calls_run_on_pytorch_s_current_stream(world, torch, place):
    if world.backend != "cuda":
        pytest.skip("streams need a GPU")
    results = []
    for algorithm in algorithms(world, "all_reduce"):
        x, ones = place(world, torch.zeros(64)), place(world, torch.ones(64))
        world.all_reduce(x, algorithm=algorithm)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # on any other stream the call would see the zeros
            x.copy_(ones)
            results.append(world.all_reduce(x, algorithm=algorithm).tolist())
    assert results == [[2] * 64] * len(results)


def test_dlpack_arrays_go_in_and_out(world):
    x, out = upload(world, np.float32([1, world.rank])), upload(world, np.zeros(4, np.float32))
    total = world.all_reduce(Exported(x))
    world.all_reduce(total, out=cc.dynamic_slice(Exported(out), (1,), (2,)))
    world.all_reduce(x, out=Exported(x))
    assert isinstance(total, world.xp.ndarray)
    assert [download(a).tolist() for a in (total, out, x)] == [[2, 1], [0, 4, 2, 0], [2, 1]]


def test_a_dlpack_array_that_cannot_say_it_is_writable_is_no_output(world):
    x = upload(world, np.float32([1, 2]))
    old = Exported(x)
    old.__dlpack__ = lambda stream=None: x.__dlpack__(stream=stream)
    with pytest.raises(cc.ArgumentError, match="read-only"):
        world.all_reduce(x, out=old)
    assert download(world.all_reduce(old)).tolist() == [2, 4]


@pytest.mark.parametrize("how", ["dense", "strided", "window", "recv", "call"])
def test_backward_refuses_a_saved_tensor_that_a_call_has_written(world, torch, place, how):
    weight, saved = (place(world, torch.ones(4)) for _ in range(2))
    loss = (weight.requires_grad_() * saved).sum()
    if how == "recv":
        for sender in (0, 1):
            world.send(weight.data, 1 - sender) if world.rank == sender else world.recv(
                saved, sender
            )
    elif how == "call":
        cc.call(lambda x, out: out.copy_(x), weight, out=saved)
    else:
        out = {
            "dense": saved[:2],
            "strided": saved[::2],
            "window": cc.dynamic_slice(saved, [1], [2]),
        }
        world.all_reduce(weight.data[:2], out=out[how])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_s_storage_can_still_be_resized_after_a_call(world, torch, place):
    x = place(world, torch.ones(8))
    window = cc.dynamic_slice(x, [0], [8])
    world.all_reduce(x, out=x), world.all_reduce(x[::2]), world.all_reduce(window)
    x.untyped_storage().resize_(0)
    blocker = place(world, torch.zeros(8))  # takes the old address
    x.untyped_storage().resize_(32)
    x.fill_(3)
    assert world.all_reduce(window).tolist() == [6] * 8 and not blocker.any()


@pytest.mark.parametrize("kept", [0, 4, 4 * 2048 - 1])
def test_a_tensor_that_its_storage_no_longer_holds_is_refused(world, torch, place, kept):
    flat, sound = place(world, torch.ones(4096)), place(world, torch.ones(1024))
    dense, stepped = flat[1024:2048], flat[1:2048:2]
    flat.untyped_storage().resize_(4 * 2048)
    assert world.all_reduce(dense, out=sound).tolist() == [2] * 1024
    flat.untyped_storage().resize_(kept)
    for view in (dense, stepped):
        for x, out in ((view, None), (sound, view), ([sound, view], None)):
            with pytest.raises(cc.ArgumentError, match=r"storage (was freed|has shrunk)"):
                world.all_reduce(x, out=out)


@pytest.fixture
def make_fx(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    make_fx(torch.neg)(torch.ones(1))  # 2.11 crashes once the first thread to trace has ended
    return make_fx


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "pre-dispatch", "jit"])
@pytest.mark.parametrize("call", ["new result", "in place", "program"])
def test_a_trace_that_would_leave_a_call_out_is_refused(world, torch, make_fx, place, tracer, call):
    x = place(world, torch.ones(4))
    program = world.compile(cc.trace(cc.ops.all_reduce, np.ones(4, np.float32)))

    def step(x):
        if call == "program":
            return program(x)[0]
        return world.all_reduce(x, out=x if call == "in place" else None)

    traces = {
        "make_fx": lambda: make_fx(step)(x),
        "pre-dispatch": lambda: make_fx(step, pre_dispatch=True)(x),
        "jit": lambda: torch.jit.trace(step, x),
    }
    step(x.clone())
    is_gone = tracer == "jit" and not hasattr(torch.jit, "trace")
    if world.rank == 0 and not is_gone:  # tracers patch the process, which simulated ranks share
        with pytest.raises(cc.ArgumentError, match="trace would leave out"):
            traces[tracer]()
    assert step(x).tolist() == [2] * 4
