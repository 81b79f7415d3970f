"""`process_group(world)`: PyTorch's distributed code on any world, a simulated one too."""

import copy
import random
import sys
import threading

import numpy as np
import pytest

import collectives as cc

torch = pytest.importorskip("torch")
cct = pytest.importorskip("collectives.torch")
dist, nn = torch.distributed, torch.nn


def device_of(world):
    if world.backend == "cuda":
        return torch.device("cuda", world.xp.cuda.Device().id)
    return torch.device("cpu")


def mesh_of(world, *shape):
    if world.backend == "cuda":
        torch.cuda.set_device(device_of(world))
    names = ("rows", "columns")[: len(shape)]
    return dist.device_mesh.init_device_mesh(device_of(world).type, shape, mesh_dim_names=names)


def model_and_batches(world):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5)).double()
    return model.to(device_of(world)), torch.randn(world.size, 3, 4).double().to(device_of(world))


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def draws(seed):
    """From generators that nothing else uses."""
    of_torch = torch.rand(2, generator=torch.Generator().manual_seed(seed)).tolist()
    of_python, of_numpy = random.Random(seed), np.random.RandomState(seed)
    return [(value, of_python.random(), of_numpy.rand()) for value in of_torch]


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


@pytest.mark.ranks(2, 3)
def test_ddp_trains_as_one_process_would(world):
    with cct.process_group(world):
        model, batches = model_and_batches(world)
        expected = train(copy.deepcopy(model), batches)
        found = train(nn.parallel.DistributedDataParallel(model), batches[world.rank])
    torch.testing.assert_close(found, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("counts_all", [True, False])
def test_ddp_joins_ranks_with_uneven_inputs(world, counts_all):
    with cct.process_group(world):
        layer = nn.Linear(1, 1, device=device_of(world))
        model = nn.parallel.DistributedDataParallel(layer)
        with model.join(divide_by_initial_world_size=counts_all):
            for _ in range(world.rank + 1):
                model.zero_grad()
                model(torch.ones(1, device=device_of(world))).sum().backward()
    assert layer.bias.grad.item() == (0.5 if counts_all and world.rank else 1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["fsdp", "hsdp"])
def test_fsdp2_trains_as_one_process_would(world, shape):
    from torch.distributed.fsdp import fully_shard

    with cct.process_group(world):
        (model, batches), mesh = model_and_batches(world), mesh_of(world, *shape)
        expected = train(copy.deepcopy(model), batches)
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        found = [weight.full_tensor() for weight in train(model, batches[world.rank])]
    torch.testing.assert_close(found, expected)


@pytest.mark.ranks(4)
def test_dtensor_with_shards_that_differ_by_rank(world):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(15.0, device=device_of(world)).reshape(5, 3)
    with cct.process_group(world):
        spread = distribute_tensor(whole, mesh_of(world, 2, 2), [Shard(0), Shard(0)])
        assert len(spread.to_local()) == [2, 1, 1, 1][world.rank]
        assert spread.full_tensor().equal(whole)
        assert (spread.T @ spread).full_tensor().equal(whole.T @ whole)


@pytest.mark.ranks(4)
def test_dtensor_forgets_the_groups_of_an_earlier_block(world):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(8.0, device=device_of(world)).reshape(4, 2)
    for earlier_groups in range(2):
        with cct.process_group(world):
            for _ in range(earlier_groups):  # which changes the names of the mesh's
                dist.new_group()
            spread = distribute_tensor(whole, mesh_of(world, 2, 2), [Shard(0), Shard(1)])
            assert (-spread).full_tensor().equal(-whole)


@pytest.mark.ranks(3)
def test_a_seed_from_just_before_the_block_gives_all_ranks_the_same(world):
    for seed in range(20):
        seed_all(seed)
        with cct.process_group(world):
            assert [draw(), draw()] == draws(seed)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("way", ["blocking", "waiting", "polling"])
def test_each_rank_keeps_its_generators_while_it_waits(world, way):
    with cct.process_group(world):
        seed_all(world.rank)
        first = draw()
        work = world.barrier(async_op=way != "blocking")
        while way == "polling" and not work.is_completed():
            pass
        if work:
            work.wait()
        assert [first, draw()] == draws(world.rank)


def test_after_the_block_the_generators_go_on_from_rank_0s():
    def on_rank(world):
        with cct.process_group(world):
            seed_all(world.rank + 5)
            draw()

    cc.simulate(on_rank, 3)
    assert draw() == draws(5)[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ending", ["normal", "destroyed", "exception"])
def test_the_end_undoes_all_and_leaves_the_world_open(world, ending):
    try:
        with cct.process_group(world) as default:
            assert default is dist.group.WORLD and cct.group_of() is world
            assert (dist.get_rank(), dist.get_world_size()) == (world.rank, 2)
            part = cct.group_of(dist.new_group([0, 1]))
            if ending == "destroyed":
                dist.destroy_process_group()
            if ending == "exception":
                raise KeyError
    except KeyError:
        assert ending == "exception"
    assert not dist.is_initialized()
    with pytest.raises(cc.CollectiveError, match="closed"):
        part.barrier()
    assert world.all_reduce(1) == 2


def test_pytorch_is_left_as_it_was():
    def state():
        return sys.excepthook, dist.distributed_c10d._world, set(vars(dist.DeviceMesh))

    def on_rank(world):
        with cct.process_group(world):
            return state()

    before = state()
    assert cc.simulate(on_rank, 2)[0] != before
    assert state() == before


def test_groups_of_one_world_can_each_be_a_default():
    def on_rank(world):
        x = torch.tensor(world.rank)
        with cct.process_group(world.split(color=world.rank % 2)):
            dist.all_reduce(x)
        return x.item()

    assert cc.simulate(on_rank, 4) == [2, 4, 2, 4]


@pytest.mark.ranks(2)
def test_bad_uses_are_refused(world):
    with pytest.raises(cc.ArgumentError, match=r"takes a cc\.Group"), cct.process_group(None):
        pass
    with (
        cct.process_group(world),
        pytest.raises(cc.ArgumentError, match="default process group already"),
        cct.process_group(world),
    ):
        pass


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "functional"])
def test_a_skipped_backward_is_reported_without_a_deadline(kind):
    from torch.distributed.fsdp import fully_shard

    def on_rank(world):
        with cct.process_group(world):
            model, batches = model_and_batches(world)
            if kind == "ddp":
                model = nn.parallel.DistributedDataParallel(model)
            if kind == "fsdp2":
                fully_shard(model, mesh=mesh_of(world, 3))
            loss = model(batches[world.rank]).sum()
            loss = cct.all_reduce(loss) if kind == "functional" else loss
            if world.rank != 1:
                loss.backward()

    with pytest.raises(cc.MismatchError) as caught:
        cc.simulate(on_rank, 3)
    assert "rank 1" in str(caught.value) and "loss.backward()" in str(caught.value)


def test_a_rank_that_waits_outside_a_call_is_named():
    released = threading.Event()

    def on_rank(world):
        try:
            with cct.process_group(world):
                if world.rank == 1:
                    released.wait()
                world.barrier()
        finally:
            released.set()

    with pytest.raises(cc.CollectiveTimeout, match=r"rank 1 has kept .* released\.wait\(\)"):
        cc.simulate(on_rank, 2, timeout=1)


@pytest.mark.parametrize(
    "read",
    [
        lambda mesh: dist.get_rank() + 10 * dist.get_world_size(),
        lambda mesh: dist.get_rank(dist.group.WORLD) + 10 * dist.get_world_size(dist.group.WORLD),
        lambda mesh: dist.group.WORLD.rank() + 10 * dist.group.WORLD.size(),
        lambda mesh: mesh.get_local_rank() + 10 * mesh.size(),
        lambda mesh: mesh.get_rank() + 10 * mesh.get_group().size(),
    ],
    ids=range(5),
)
def test_compiled_code_sees_each_ranks_own_rank_and_size(read):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, mesh: x + read(mesh), backend="eager", fullgraph=True)

    def on_rank(world):
        with cct.process_group(world):
            return compiled(torch.tensor(0), mesh_of(world, world.size)).item()

    assert cc.simulate(on_rank, 2) + cc.simulate(on_rank, 3) == [20, 21, 30, 31, 32]
