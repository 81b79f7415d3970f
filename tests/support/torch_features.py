"""Uses each feature of torch.distributed on our back end, as one rank of a job.

    torchrun --nproc-per-node 4 -m tests.support.torch_features FOLDER [REGEX]

Tensors are on the GPU if there is one. Each rank writes its verdicts to FOLDER/RANK.json.
"""

import copy
import json
import os
import re
import sys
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

from collectives import ArgumentError, MismatchError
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
def refusals():
    with pytest.raises(ArgumentError, match="any source"):
        dist.recv(own(2))
    with pytest.raises(ArgumentError, match="sparse"):
        dist.all_reduce(own(2).to_sparse())
    with pytest.raises(ArgumentError, match="rows do not divide"):
        dist.all_to_all_single(own(SIZE + 1, SIZE), own(SIZE + 1, SIZE))


@feature
def tags_are_checked():
    pair = dist.new_group([0, 1])
    if RANK < 2:
        with pytest.raises(MismatchError, match=r"(?s)tag.3.*tag.4"):
            (dist.recv if RANK else dist.send)(own(2).cpu(), 1 - RANK, pair, tag=3 + RANK)
        dist.destroy_process_group(pair)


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
