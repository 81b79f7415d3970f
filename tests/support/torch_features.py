"""Uses each feature of torch.distributed on our back end, as one rank of a job.

    torchrun --nproc-per-node 4 -m tests.support.torch_features FOLDER [REGEX]

Tensors are on the GPU if there is one. Each rank writes its verdicts to FOLDER/RANK.json.
"""

import copy
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from collectives import ArgumentError, CollectiveTimeout, MismatchError
from collectives.torch.creation import group_on
from collectives.torch_plugin import register

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
TOTAL = SIZE * (SIZE + 1) // 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FEATURES = {}


def feature(function):
    FEATURES[function.__name__] = function
    return function


def own(*shape, rank=RANK):
    """Their sum over the ranks is TOTAL."""
    return torch.full(shape, rank + 1.0, device=DEVICE)


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5))
    return model.double().to(DEVICE), torch.randn(SIZE, 3, 4).double().to(DEVICE)


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def trains_as_one_process(wrap, **tolerance):
    model, batches = model_and_batches()
    expected = train(copy.deepcopy(model), batches)
    assert_close(train(wrap(model), batches[RANK])[: len(expected)], expected, **tolerance)


def sharded(model, *shape):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@feature
def ddp():
    trains_as_one_process(DistributedDataParallel)
    trains_as_one_process(lambda model: DistributedDataParallel(model, static_graph=True))


@feature
def ddp_with_unused_parameters():
    def wrap(model):
        model[2].unused = nn.Parameter(model[2].bias.detach().clone())
        return DistributedDataParallel(model, find_unused_parameters=True)

    trains_as_one_process(wrap)


@feature
def ddp_with_hooks():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    def hooked(model, hook):
        model = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        model.register_comm_hook(None, hook)
        return model

    trains_as_one_process(lambda model: hooked(model, default_hooks.allreduce_hook))
    compress = default_hooks.fp16_compress_hook
    trains_as_one_process(lambda model: hooked(model, compress), atol=1e-3, rtol=0)


@feature
def ddp_with_a_sparse_embedding_on_cpus():
    model = DistributedDataParallel(nn.Embedding(SIZE + 2, 3, sparse=True))
    model(torch.tensor([0] * RANK + [RANK + 1])).sum().backward()
    expected = torch.tensor([TOTAL - SIZE, *[1] * SIZE, 0]) / SIZE
    assert_close(model.module.weight.grad.to_dense(), expected[:, None].expand(-1, 3))


@feature
def fsdp2_and_hsdp():
    trains_as_one_process(lambda model: sharded(model, SIZE))
    trains_as_one_process(lambda model: sharded(model, 2, SIZE // 2))


@feature
def dtensor():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, whole = init_device_mesh(DEVICE, (SIZE,)), torch.arange(35.0, device=DEVICE).view(7, 5)
    rows = distribute_tensor(whole * (RANK == 0), mesh, [Shard(0)])
    assert_close(rows.redistribute(mesh, [Shard(1)]).full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial()])
    for placement in (Replicate(), Shard(0)):
        assert_close(partial.redistribute(mesh, [placement]).full_tensor(), whole * SIZE)


@feature
def tensor_parallelism():
    from torch.distributed.tensor import parallel

    model, batches = model_and_batches()
    expected = train(copy.deepcopy(model), batches)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh(DEVICE, (SIZE,)), plan)
    assert_close(train(model, batches), expected)


@feature
def pipelining():
    from torch.distributed import pipelining

    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(SIZE))).to(DEVICE)
    batch, target = torch.randn(2, 2 * SIZE, 4).to(DEVICE)
    nn.functional.mse_loss(layers(batch), target).backward()
    for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        layer = copy.deepcopy(layers[RANK])
        stage = pipelining.PipelineStage(layer, RANK, SIZE, batch.device)
        schedule = kind(stage, SIZE, loss_fn=nn.functional.mse_loss)
        schedule.step(*[batch] * (RANK == 0), target=target if RANK == SIZE - 1 else None)
        assert_close(layer.weight.grad, layers[RANK].weight.grad)


@feature
def batch_isend_irecv():
    got = torch.zeros(3, 2, device=DEVICE).t()
    operations = [dist.P2POp(dist.irecv, got, PREVIOUS), dist.P2POp(dist.isend, own(2, 3), NEXT)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert_close(got, own(2, 3, rank=PREVIOUS))
    twice = [dist.P2POp(dist.isend, own(2) * scale, NEXT) for scale in (1, 2)]
    twice += [dist.P2POp(dist.irecv, got := own(2), PREVIOUS)] * 2
    for work in dist.batch_isend_irecv(twice):
        work.wait()
    assert_close(got, 2 * own(2, rank=PREVIOUS))
    got, sent = torch.zeros(4, device=DEVICE), torch.ones(3, device=DEVICE)
    overlapping = [dist.P2POp(dist.isend, sent, NEXT)] * 2
    overlapping += [dist.P2POp(dist.irecv, part, PREVIOUS) for part in (got[:3], got[1:])]
    for work in dist.batch_isend_irecv(overlapping):
        work.wait()
    assert got.tolist() == [1] * 4


@feature
def uneven_pieces():
    got = torch.empty(TOTAL, 2, device=DEVICE)
    pieces = [own(rank + 1, 2, rank=rank) for rank in range(SIZE)]
    dist.all_to_all_single(got, own((RANK + 1) * SIZE, 2), [*map(len, pieces)], [RANK + 1] * SIZE)
    assert_close(got, torch.cat(pieces))
    gathered = [torch.empty_like(piece) for piece in pieces]
    dist.all_gather(gathered, pieces[RANK])
    assert_close(gathered, pieces)


@feature
def planned_calls_that_need_the_slow_path():
    """Here because `x` and `out` overlap. Their shapes still do not matter."""
    by_rank = torch.cat([own(1, 3, rank=rank) for rank in range(SIZE)])
    for async_op in (False, False, True):
        x = own(SIZE, 3)
        if work := dist.all_to_all_single(x, x, async_op=async_op):
            work.wait()
        assert_close(x, by_rank)
        x = own(SIZE, 3)
        dist.all_gather_into_tensor(x, x[NEXT : NEXT + 1])
        assert_close(x, by_rank)


@feature
def objects():
    gathered, settings = [None] * SIZE, [{"rate": RANK}]
    dist.all_gather_object(gathered, "x" * RANK)
    dist.broadcast_object_list(settings, src=1)
    assert (gathered, settings) == (["x" * rank for rank in range(SIZE)], [{"rate": 1}])


@feature
def new_group():
    ends, x = dist.new_group([0, SIZE - 1]), own(2)
    if RANK in (0, SIZE - 1):
        dist.all_reduce(x, group=ends)
        assert x.tolist() == [SIZE + 1] * 2
        dist.destroy_process_group(ends)


@feature
def tensors_on_the_cpu_and_gloo_beside_us():
    for group in (None, dist.new_group(backend="gloo")):
        x = own(2).cpu()
        dist.all_reduce(x, group=group)
        assert x.tolist() == [TOTAL] * 2
        assert dist.get_backend(group) == ("gloo" if group else "collectives")


@feature
def coalescing():
    tensors = [own(2), own(3, 5)]
    with dist._coalescing_manager(device=tensors[0].device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert all(tensor.eq(TOTAL).all() for tensor in tensors)


@feature
def futures():
    future = dist.all_reduce(own(2), async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().tolist() == [2 * TOTAL] * 2
    work = dist.all_reduce(own(2), async_op=True)
    work.wait()
    assert work.get_future().done()


@feature
def a_pending_recv_holds_up_no_other_future():
    received = dist.irecv(own(2).cpu(), PREVIOUS).get_future()
    dist.all_reduce(own(2).cpu(), async_op=True).get_future().wait()
    dist.send(own(2).cpu(), NEXT)
    assert received.wait()[0].tolist() == [PREVIOUS + 1] * 2


@feature
def a_callback_waits_for_a_later_call():
    store, pieces = dist.group.WORLD.get_group_store(), [own(1).cpu() for _ in range(SIZE)]
    later = SimpleQueue()
    if RANK:
        store.wait(["rank 0 has its callback"])
    first = dist.all_reduce(own(2).cpu(), async_op=True).get_future()
    if not RANK:
        first = first.then(lambda _: later.get().wait())
        store.set("rank 0 has its callback", "")
    later.put(work := dist.all_gather(pieces, own(1).cpu(), async_op=True))
    first.wait()
    work.wait()
    assert sum(pieces) == TOTAL


@feature
def a_callback_waits_for_a_later_future_and_calls_keep_their_order():
    store, ones, tens = dist.group.WORLD.get_group_store(), own(1).cpu(), 10 * own(1).cpu()
    if RANK:
        store.wait(["rank 0 has its callbacks"])
    first, second = (dist.all_reduce(own(2).cpu(), async_op=True).get_future() for _ in range(2))

    def add_ones(_):
        second.wait()
        time.sleep(0.05)
        dist.all_reduce(ones)

    if RANK:
        add_ones(first)
        dist.all_reduce(tens)
    else:
        ends = [first.then(add_ones), second.then(lambda _: dist.all_reduce(tens))]
        store.set("rank 0 has its callbacks", "")
        torch.futures.wait_all(ends)
    assert [ones, tens] == [TOTAL, 10 * TOTAL]


@feature
def a_future_is_asked_for_after_its_group_has_gone():
    group = dist.new_group()
    work = dist.all_reduce(own(2).cpu(), group=group, async_op=True)
    dist.destroy_process_group(group)
    assert work.get_future().done()
    assert work.get_future().value()[0].tolist() == [TOTAL] * 2


@feature
def results_are_copied_in_inference_mode():
    with torch.inference_mode():
        average, gaps = torch.full([2], 7 + 2 * RANK, device=DEVICE), own(2, 3).t()
        works = [dist.all_reduce(average, dist.ReduceOp.AVG, async_op=True)]
        works.append(dist.all_reduce(gaps, async_op=True))
    for work in works:
        work.wait()
    assert average.eq(6 + SIZE).all()
    assert gaps.eq(TOTAL).all()


@feature
def async_op_returns_before_the_others_call():
    store, x = dist.group.WORLD.get_group_store(), own(2)
    dist.all_reduce(own(2), async_op=True).wait()
    dist.barrier()
    if RANK:
        store.wait(["rank 0 went on"])
    work = dist.all_reduce(x, async_op=True)
    if not RANK:
        assert not work.is_completed()
        store.set("rank 0 went on", "")
    work.wait()
    assert x.tolist() == [TOTAL] * 2


@feature
def distributed_checkpoints():
    from torch.distributed import checkpoint

    saved, loaded = (sharded(model_and_batches()[0], SIZE) for _ in range(2))
    expected = train(saved, model_and_batches()[1][RANK])
    checkpoint.save(saved.state_dict(), checkpoint_id=Path(sys.argv[1], "checkpoint"))
    checkpoint.load(loaded.state_dict(), checkpoint_id=Path(sys.argv[1], "checkpoint"))
    assert_close([p.full_tensor() for p in loaded.parameters()], expected)


@feature
def calls_that_break_a_compiled_graph():
    def step(x):
        y, pieces = x + 0, [own(2) for _ in range(SIZE)]
        dist.all_reduce(y, async_op=True).wait()
        dist.broadcast(y, 0, async_op=True).get_future().wait()
        dist.barrier()
        dist.all_gather(pieces, x, async_op=True).wait()
        sent = dist.isend(y, NEXT)
        dist.recv(z := torch.empty_like(y), PREVIOUS)
        sent.wait()
        ring = dist.P2POp(dist.isend, z, NEXT), dist.P2POp(dist.irecv, y, PREVIOUS)
        for work in dist.batch_isend_irecv(list(ring)):
            work.wait()
        return y + sum(pieces)

    assert torch.compile(step, backend="eager")(own(2)).tolist() == [2 * TOTAL] * 2


@feature
def functional_collectives_under_inductor():
    def step(x):
        world = dist.group.WORLD
        whole = functional.all_gather_tensor(functional.all_reduce(x, "sum", world), 0, world)
        whole = functional.all_to_all_single(whole, None, None, world)
        return functional.reduce_scatter_tensor(whole, "sum", 0, world)

    found = torch.compile(step, fullgraph=True)(own(2, 3))
    assert found.tolist() == [[TOTAL * SIZE] * 3] * 2


@feature
def the_operators_that_inductor_s_passes_emit():
    operators = torch.ops._c10d_functional
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        device = DEVICE if group is dist.group.WORLD else "cpu"
        x, whole, name = own(1).to(device), torch.empty(SIZE, device=device), group.group_name
        operators.wait_tensor(operators.all_gather_into_tensor_out(x, SIZE, name, out=whole))
        assert whole.tolist() == [*range(1, SIZE + 1)]
        operators.wait_tensor(operators.reduce_scatter_tensor_out(whole, "sum", SIZE, name, out=x))
        assert x.item() == (RANK + 1) * SIZE


@feature
def calls_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(own(2))
        dist.broadcast(own(2), 0, async_op=True).wait()
    assert {"collectives:all_reduce", "collectives:broadcast"} <= {e.name for e in profile.events()}


@feature
def the_profiler_shows_a_call_to_its_end():
    store, x = dist.group.WORLD.get_group_store(), own(2).cpu()
    if RANK:
        store.wait(["rank 0 is past its call"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work = dist.all_reduce(x, async_op=True)
        with torch.profiler.record_function("meanwhile"):
            pass
        store.set("rank 0 is past its call", "")
        work.wait()
    ends = {event.name: event.time_range.end for event in profile.events()}
    assert RANK or ends["collectives:all_reduce"] > ends["meanwhile"]


@feature
def refusals():
    with pytest.raises(ArgumentError, match="any source"):
        dist.recv(own(2))
    with pytest.raises(ArgumentError, match="sparse"):
        dist.all_reduce(own(2).to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(ArgumentError, match="elements each"):
        dist.gather(own(2), [own(1), own(3), *[own(2)] * (SIZE - 2)], dst=RANK)
    with pytest.raises(ArgumentError, match="rows do not divide"):
        dist.all_to_all_single(own(SIZE + 1, SIZE), own(SIZE + 1, SIZE))


@feature
def tags_match_on_cpus():
    tags = [0, 5, 9, 1000, 1 << 20]
    sends = [dist.isend(own(2).cpu() * tag, NEXT, tag=tag) for tag in tags]
    for tag in reversed(tags):
        dist.recv(got := torch.empty(2), PREVIOUS, tag=tag)
        assert got.tolist() == [(PREVIOUS + 1) * tag] * 2
    for work in sends:
        work.wait()


@feature
def tags_that_keep_their_order_are_checked():
    pair = dist.new_group([0, 1])
    if RANK < 2:
        work = (dist.irecv if RANK else dist.isend)(own(2).cpu(), 1 - RANK, pair, 3 + 61 * RANK)
        with pytest.raises(MismatchError, match=r"(?s)tag.3.*tag.64"):
            work.wait()
        assert not work.is_success() and isinstance(work.exception(), MismatchError)
        dist.destroy_process_group(pair)


@feature
def averages_of_integers():
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        rows = [[most, least, most - r, least + r, r * dtype.is_signed * -1] for r in range(SIZE)]
        sums = [sum(column) for column in zip(*rows, strict=True)]
        expected = [abs(total) // SIZE * (1 if total > 0 else -1) for total in sums]
        x = torch.tensor(rows[RANK], dtype=dtype, device=DEVICE)
        piece = torch.empty_like(x)
        dist.reduce_scatter_tensor(piece, x.repeat(SIZE), dist.ReduceOp.AVG)
        work = dist.all_reduce(x, dist.ReduceOp.AVG, async_op=True)
        assert work.wait() and work.is_success()
        assert x.tolist() == piece.tolist() == expected
    with pytest.raises(ArgumentError, match="AVG does not take"), dist._coalescing_manager():
        dist.all_reduce(own(1).long(), dist.ReduceOp.AVG)
        dist.all_reduce(own(1), dist.ReduceOp.AVG)


@feature
def a_barrier_follows_earlier_results():
    for turn in range(100):
        pieces = [own(1) * 0 for _ in range(SIZE)]
        dist.all_gather(pieces, own(1), async_op=True)
        dist.barrier(async_op=True).wait() if turn % 2 else dist.barrier()
        assert sum(pieces) == TOTAL


@feature
def a_changed_timeout_holds():
    group = dist.new_group()
    dist.all_reduce(own(2), group=group)
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
    if not RANK:
        with pytest.raises(CollectiveTimeout, match=r"0\.5 s"):
            dist.all_reduce(own(2), group=group)
            dist.barrier(group)
    dist.barrier()
    dist.destroy_process_group(group)


@feature
def a_signal_handler_makes_a_call():
    """It finds rank 0 waiting, and the others just past the same call."""
    store, x, saved = dist.group.WORLD.get_group_store(), own(2).cpu(), own(2).cpu()
    before = signal.signal(signal.SIGUSR1, lambda *_: dist.all_reduce(saved, dist.ReduceOp.MAX))

    def interrupt():
        while "all_reduce" not in group_on(None, False).recent_calls(1)[0].collective:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.2)
        store.set("rank 0 has its signal", "")

    dist.broadcast(own(1).cpu(), 0)
    store.wait(["rank 0 has its signal"]) if RANK else threading.Thread(target=interrupt).start()
    dist.all_reduce(x)
    if RANK:
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert (x[0], saved[0]) == (TOTAL, SIZE)


@feature
def a_trace_drops_no_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    def total(x):
        dist.group.WORLD.allreduce([y := x.clone()]).wait()
        return y

    tracers = [lambda: make_fx(total)(own(2))]
    if hasattr(torch.jit, "trace"):
        tracers.append(lambda: torch.jit.trace(total, own(2), check_trace=False))
    for trace in tracers:
        try:
            traced = trace()
        except (ArgumentError, RuntimeError):
            continue
        assert "allreduce" in traced.code


@feature
def a_group_without_members_meets_through_its_store():
    """As one between two jobs does. Its ranks are in another order than the default group's."""
    c10d, place = dist.distributed_c10d, SIZE - 1 - RANK
    options = {"group_name": "between jobs", "timeout": timedelta(seconds=90)}
    store = dist.group.WORLD.get_group_store()
    group, _ = c10d._new_process_group_helper(SIZE, place, [], "collectives", store, **options)
    c10d._world.pg_group_ranks[group] = dict(enumerate(range(SIZE)))
    dist.all_gather_into_tensor(whole := own(SIZE), own(1), group)
    assert whole.tolist() == [*range(SIZE, 0, -1)]
    dist.destroy_process_group(group)


def cuda_graphs():
    x, whole, graph = own(2), torch.empty(2 * SIZE, device=DEVICE), torch.cuda.CUDAGraph()

    def step():
        dist.all_reduce(x, async_op=True).wait()
        dist.all_gather_into_tensor(whole, x)

    step()
    with torch.cuda.graph(graph):
        step()
    for scale in (1, 2):
        x.copy_(own(2) * scale)
        graph.replay()
        assert whole.eq(TOTAL * scale).all()


if DEVICE == "cuda":
    feature(cuda_graphs)


def main(folder, pattern=""):
    warnings.simplefilter("ignore")
    register()  # for a checkout that is not installed
    gpu = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count() if DEVICE == "cuda" else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
    dist.init_process_group("collectives", timeout=timedelta(seconds=90), device_id=gpu)
    verdicts = {}
    for name in filter(re.compile(pattern).search, FEATURES):
        began = time.monotonic()
        try:
            FEATURES[name]()
            verdicts[name] = "passed"
        except (Exception, pytest.fail.Exception):
            verdicts[name] = traceback.format_exc()
        print(f"rank {RANK}, {time.monotonic() - began:.1f} s: {name}: {verdicts[name]}")
        Path(folder, f"{RANK}.json").write_text(json.dumps(verdicts))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
