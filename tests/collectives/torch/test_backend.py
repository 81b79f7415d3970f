"""From PyTorch 2.14 we are one of its `Backend`s. Before that, what needs one is refused."""

import json

import pytest

from collectives import ArgumentError
from tests.support.jobs import run_job

pytest.importorskip("torch")
import torch

from collectives.torch.releases import IS_BEFORE_2_14

SCRIPT = """
    import json, os, pickle, sys, time
    import torch
    import torch.distributed as dist

    def join(backend):
        store = dist.FileStore(f"{sys.argv[1]}/{backend}", 2)
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)

    def summed(group=None):
        dist.all_reduce(x := torch.ones(1), group=group)
        return x.item()

    def ours():
        return sum(call.collective == "all_reduce" for call in cct.group_of().recent_calls())

    rank, seen = int(os.environ["RANK"]), {"was registered": "COLLECTIVES" in dist.Backend._plugins}
    join("collectives")
    import collectives.torch as cct
    from tests.support import torch_features
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        summed()
    with torch._subclasses.fake_tensor.FakeTensorMode():
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.ones(1, device="meta"))
    seen["calls"] = [mode.get_total_counts(), ours()]
    if hasattr(dist.distributed_c10d, "_maybe_attach_flight_recorder"):
        trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(backend="collectives"))
        seen["recorded"] = [entry["profiling_name"] for entry in trace["entries"]]

    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    seen["result"] = work.result()[0].item()
    if torch.__version__ >= "2.16":
        parts = [dist.split_group(split_ranks=ranks) for ranks in ([[0], [1]], [[0, 1]])]
    else:  # the function wants a GPU in 2.14
        parts = [dist.group.WORLD.split_group(ranks) for ranks in ([rank], [0, 1])]
    seen["split"] = [*map(summed, parts)]
    for name in torch_features.FEATURES:
        if "inductor" not in name:  # which compiles for most of a minute
            torch_features.FEATURES[name]()
    dist.destroy_process_group()

    join("cpu:gloo,cuda:collectives")
    seen["source"] = dist.recv(torch.zeros(1)) if rank else dist.send(torch.ones(1), 1)
    seen["beside gloo"] = [summed(), summed(dist.new_group()), ours()]
    dist.destroy_process_group()
    if rank:
        print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if IS_BEFORE_2_14:
        pytest.skip("needs a PyTorch that takes a back end written in Python")
    environment = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    folder = tmp_path_factory.mktemp("stores")
    done = run_job(SCRIPT, 2, folder, launcher="bare", env=environment, timeout=200)
    return json.loads(done.check().stdout)


def test_pytorch_finds_the_name_when_it_is_asked_for(seen):
    assert not seen["was registered"]


def test_modes_see_a_call_and_fake_tensors_make_none(seen):
    assert seen["calls"] == [1, 1]


def test_the_flight_recorder_has_the_call(seen):
    if "recorded" not in seen:
        pytest.skip("this PyTorch records no other back end than its own")
    assert seen["recorded"] == ["collectives:all_reduce"]


def test_a_handle_answers_through_pytorch_s_own(seen):
    assert seen["result"] == 2


def test_groups_split(seen):
    assert seen["split"] == [1, 2]


def test_each_device_has_its_own_back_end(seen):
    assert (seen["source"], seen["beside gloo"]) == (0, [2, 2, 0])


@pytest.mark.skipif(not IS_BEFORE_2_14, reason="this PyTorch has a back end for each device")
def test_an_older_release_refuses_a_back_end_for_each_device():
    place = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    with pytest.raises(ArgumentError, match=r"needs PyTorch 2\.14"):
        torch.distributed.init_process_group("cpu:collectives,cuda:gloo", **place)
