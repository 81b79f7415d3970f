"""`import torch` registers the back end, and a script for torchrun needs nothing else."""

import importlib.metadata

import pytest

from collectives.torch_plugin import register
from tests.support.jobs import run_cli, run_python

dist = pytest.importorskip("torch.distributed")
needs_installing = pytest.mark.skipif(
    not importlib.metadata.entry_points(group="torch.backends", name="collectives"),
    reason="needs the package to be installed",
)


@needs_installing
def test_importing_torch_registers_the_name_and_starts_nothing():
    source = """
        import sys, threading
        import torch.distributed as dist

        ours = ("collectives", "mpi4py", "cupy")
        print(*sorted(name for name in sys.modules if name.startswith(ours)))
        print(dist.is_backend_available("collectives"), threading.active_count())
        print(*map(dist.Backend.default_device_backend_map.get, ["cpu", "cuda"]))
    """
    modules, state, defaults = run_python(source).check().stdout.splitlines()
    assert modules.split() == [f"collectives{end}" for end in ("", ".torch_plugin")]
    assert (state, defaults) == ("True 1", "gloo nccl")


def test_a_pytorch_that_refuses_the_name_still_imports(monkeypatch):
    refused = []

    def refuse(name, *args, **options):
        refused.append(name)
        raise TypeError("a later PyTorch has other arguments")

    monkeypatch.setattr(dist.Backend, "backend_list", [])
    monkeypatch.setattr(dist.Backend, "register_backend", refuse)
    register()
    assert refused == ["collectives"]


@needs_installing
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_script_for_torchrun_runs_under_collectives_run(device, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import os, sys, torch, torch.distributed as dist\n"
        "device = torch.device(sys.argv[1], int(os.environ['LOCAL_RANK']))\n"
        "if device.type == 'cuda':\n"
        "    torch.cuda.set_device(device)\n"
        "dist.init_process_group('collectives')\n"
        "x = torch.tensor([int(os.environ['RANK']) + 1], device=device)\n"
        "dist.all_reduce(x)\n"
        "sys.stdout.write(f'{dist.get_rank()} of {dist.get_world_size()}: {x.item()}\\n')\n"
        "dist.destroy_process_group()\n"
    )
    environment = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = run_cli("run", "-n", 2, script, device, env=environment).check()
    assert sorted(done.stdout.splitlines()) == ["0 of 2: 3", "1 of 2: 3"]
