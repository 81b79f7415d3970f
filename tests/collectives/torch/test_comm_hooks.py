"""Calls from the callbacks of DDP's hooks keep their order, however slow those are."""

import pytest

from tests.support.jobs import run_job

pytest.importorskip("torch")

SCRIPT = """
    import gc, os, sys, time, weakref
    import torch
    import torch.distributed as dist
    import collectives.torch

    rank, store = int(os.environ["RANK"]), dist.FileStore(sys.argv[1], 2)
    dist.init_process_group("collectives", store=store, rank=rank, world_size=2)
    other = dist.new_group()

    def chained(state, bucket):
        grads, done = bucket.buffer(), torch.futures.Future()

        def add_in(group, *later):
            def go_on(_):
                time.sleep(0.01 * (1 - rank))
                add_in(*later) if later else done.set_result(grads)

            dist.all_reduce(grads, group=group, async_op=True).get_future().then(go_on)

        time.sleep(0.1 * rank)
        add_in(None, other, None)
        return done

    def add_late(grads):
        time.sleep(0.05 * (1 - rank))
        dist.all_reduce(grads)
        return grads

    def after_a_recv(state, bucket):
        grads, theirs = bucket.buffer(), torch.empty(1)
        time.sleep(0.1 * rank)
        futures = [dist.irecv(theirs, 1 - rank).get_future()]
        futures.append(dist.isend(grads, 1 - rank).get_future())
        return torch.futures.collect_all(futures).then(lambda _: add_late(2 * (grads + theirs)))

    def before_a_barrier(state, bucket):
        time.sleep(0.1 * rank)
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        future = future.then(lambda done: add_late(2 * done.value()[0]))
        dist.barrier()
        return future

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return sum(x * 10**at * layer.weight for at, layer in enumerate(self))

    for hook in chained, after_a_recv, before_a_barrier:
        layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(3)]
        # With unused parameters DDP makes a call of its own after the last hook.
        model = torch.nn.parallel.DistributedDataParallel(
            Model(*layers), bucket_cap_mb=1e-6, find_unused_parameters=True
        )
        model.register_comm_hook(None, hook)
        model(rank + 1).backward()
        os.write(1, f"{[weight.grad.item() for weight in model.parameters()]}\\n".encode())

    def at_once(state, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer())
        futures.append(weakref.ref(done))
        return done

    futures, model = [], torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model.register_comm_hook(None, at_once)
    model(torch.ones(1)).backward()
    del model
    gc.collect()
    assert [future() for future in futures] == [None]
    dist.destroy_process_group()
"""


def test_each_bucket_is_added_to_the_same_bucket(tmp_path):
    done = run_job(SCRIPT, 2, tmp_path / "store", launcher="bare").check()
    assert done.stdout.splitlines() == ["[12.0, 120.0, 1200.0]"] * 6
