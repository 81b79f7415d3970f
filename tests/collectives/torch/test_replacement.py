"""COLLECTIVES_REPLACE puts scripts that never name us on our back end."""

import importlib.metadata
import importlib.util
import json

import pytest

from tests.support.jobs import ROOT, run_job, run_python

pytest.importorskip("torch")
from collectives.torch.releases import IS_BEFORE_2_14

NOTICE = "run on collectives (COLLECTIVES_REPLACE)"
PLAIN = """
    import datetime, json, os, sys
    import torch
    import torch.distributed as dist
    import collectives.torch as cct

    def describe(group):
        device = "cuda" if "nccl" in dist.get_backend_config(group) and on_gpu else "cpu"
        dist.all_reduce(x := torch.ones(1, device=device), group=group)
        try:
            calls = [call.collective for call in cct.group_of(group).recent_calls(1)]
        except ValueError:
            calls = "not ours"
        return dist.get_backend(group), x.item(), calls

    if on_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(sys.argv[1] or None)
    seen = [describe(group) for group in (None, dist.new_group(), dist.new_group(backend="gloo"))]
    if not on_gpu:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).sum().backward()
    dist.all_gather_object([None] * 2, seen)
    gloo = dist.new_group(backend="gloo")
    dist.monitored_barrier(gloo, datetime.timedelta(seconds=60), wait_all_ranks=True)
    if dist.get_rank() == 0:
        try:
            dist.monitored_barrier(gloo, datetime.timedelta(seconds=0.2))
        except RuntimeError as error:
            print(json.dumps([seen, str(error)]))
    dist.barrier()
    dist.destroy_process_group()
"""
ON_US, ON_GLOO = [2, ["all_reduce"]], ["gloo", 2, "not ours"]


def run(program, replaced, *arguments, on_gpu=False, **environment):
    environment |= {"COLLECTIVES_REPLACE": replaced, "OMP_NUM_THREADS": "1"}
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    options = {"launcher": "torchrun" if on_gpu else "bare", "gpus": on_gpu, "timeout": 300}
    return run_job(program, 2, *arguments, env=environment, **options).check()


def test_groups_keep_their_name_and_gloo_s_barrier():
    done = run(PLAIN, "gloo", "gloo")
    seen, error = json.loads(done.stdout)
    assert seen == [["gloo", *ON_US]] * 3
    assert "rank 1 did not arrive" in error
    assert done.stderr.count(NOTICE) == 1


def test_a_name_that_is_not_replaced_stays_pytorch_s():
    done = run(PLAIN, "nccl", "gloo")
    assert json.loads(done.stdout)[0] == [ON_GLOO] * 3
    assert NOTICE not in done.stderr


def test_a_back_end_for_each_device_is_replaced():
    asked = "cpu:gloo,cuda:nccl"
    seen, _ = json.loads(run(PLAIN, "nccl,gloo", asked).stdout)
    assert [each[:2] for each in seen] == [[asked, 2], [asked, 2], ["gloo", 2]]
    assert "not ours" not in [calls for *_, calls in seen]


@pytest.mark.gpu
@pytest.mark.parametrize("asked", ["nccl", "", "cpu:gloo,cuda:nccl"])
def test_nccl_is_replaced(asked):
    seen, _ = json.loads(run(PLAIN, "nccl", asked, on_gpu=True).stdout)
    assert seen == [[asked or "undefined", *ON_US]] * 2 + [ON_GLOO]


def test_what_cannot_be_replaced_is_refused():
    source = """
        import torch.distributed as dist
        import collectives.torch
        dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    """
    assert "names 'ncl'" in run_python(source, env={"COLLECTIVES_REPLACE": "ncl"}).stderr
    if IS_BEFORE_2_14:
        assert "from PyTorch 2.14" in run_python(source, env={"COLLECTIVES_REPLACE": "gloo"}).stderr


@pytest.mark.skipif(
    not importlib.metadata.entry_points(group="torch.backends", name="collectives"),
    reason="needs the package to be installed",
)
def test_frameworks_train_unchanged(tmp_path):
    for package in ("accelerate", "lightning", "transformers"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    from torch.distributed import TCPStore

    stores = [TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in range(3)]
    script, path = ROOT / "tests/support/torch_frameworks.py", tmp_path / "results.json"
    run(
        script, "gloo", path, *(store.port for store in stores), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    results = json.loads(path.read_text())
    assert [*results] == ["accelerate", "trainer", "lightning"]
    for name, found in results.items():
        assert found["backend"] == "gloo" and found["our calls"] >= 3, name
        assert found["error"] < 1e-6, name
