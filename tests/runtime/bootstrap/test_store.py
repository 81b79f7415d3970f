"""Jobs that meet through a store, with no MPI."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.jobs import run_command, run_job, without_mpi4py

pytest.importorskip("torch")

from tests.support.bare_ranks import reserve_port


def test_two_nodes_of_one_process_make_one_world_beside_pytorch_s_own(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist, collectives as cc\n"
        "with cc.init(backend='host') as world:\n"
        "    dist.init_process_group('gloo')\n"
        "    x = torch.tensor([world.rank + 1])\n"
        "    dist.all_reduce(x)\n"
        "    total = world.all_reduce(x, algorithm='mpi').item()\n"
        "    print(world.rank, world.size, total, world.recent_calls(1)[0].algorithm)\n"
        "    dist.destroy_process_group()\n"
    )
    env = without_mpi4py(tmp_path) | {"GLOO_SOCKET_IFNAME": "lo"}

    def node(rank):
        place = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=127.0.0.1"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={port}", *place]
        return run_command([*torchrun, tmp_path / "job.py"], env=env, timeout=120).check()

    with reserve_port() as holder, ThreadPoolExecutor() as pool:
        _, port = holder.getsockname()
        lines = [done.stdout.splitlines()[-1] for done in pool.map(node, range(2))]
    assert lines == ["0 2 6 gloo", "1 2 6 gloo"]


def test_any_store_serves_worlds_in_turn_and_side_by_side_and_keeps_no_keys(tmp_path):
    source = """
        import os, sys
        import torch.distributed as dist
        from tests.support.fault_tools import *

        rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
        tcp = dist.TCPStore("127.0.0.1", port, is_master=rank == 1, wait_for_workers=False)

        class Plain(dist.Store):
            "Written in Python, so it has no `clone`, and PyTorch's own `append`."

        for name in ("set", "get", "add", "compare_set", "delete_key"):
            setattr(Plain, name, lambda _, *args, name=name: getattr(tcp, name)(*args))

        def exercise(world):
            with world.split([list(range(world.size))[::-1]]) as group:
                return group.all_gather(np.array([rank]), algorithm="mpi").tolist()

        def wait_for_keys(most):
            control.barrier()
            wait_until(lambda: tcp.num_keys() <= most)
            control.barrier()

        control = start(store=dist.FileStore(sys.argv[1], 3), rank=rank, size=3)
        empty = tcp.num_keys()
        control.barrier()
        for other in (tcp, Plain()):
            first, second = (start(store=store, rank=rank, size=3) for store in (tcp, other))
            for _ in range(5):
                assert exercise(first) == exercise(second) == exercise(control) == [2, 1, 0]
            large = first._communicator.bootstrap.all_gather(0, bytes([rank]) * (5 << 20))
            assert large == [bytes([r]) * (5 << 20) for r in range(3)]
            wait_for_keys(empty + 2 * 3)  # an inbox for each rank of each world
            if rank:
                with start(store=dist.PrefixStore("pair", tcp), rank=2 - rank, size=2) as pair:
                    assert exercise(pair) == [1, 2]
            first.close()
            second.close()
            wait_for_keys(empty)
        with start(store=dist.HashStore(), rank=0, size=1) as alone:
            assert exercise(alone) == [rank]
        control.close()
    """
    done = run_job(source, 3, tmp_path / "store", launcher="bare", timeout=120).check()
    assert not done.stderr
