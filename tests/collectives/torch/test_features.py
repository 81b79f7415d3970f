"""What PyTorch builds on a process group works on ours."""

import json

import pytest

from tests.support.jobs import ROOT, run_job

pytest.importorskip("torch")
from tests.support.torch_features import FEATURES

ON_CPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PRELOAD": "torch._inductor.compile_fx torch.distributed.fsdp torch.distributed.pipelining",
}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_feature_passes(device, ranks, tmp_path):
    on_gpu = device == "cuda"
    script = ["-m", "tests.support.torch_features", tmp_path]
    launcher, environment = ("torchrun", {}) if on_gpu else ("bare", ON_CPUS)
    done = run_job(
        script, ranks, launcher=launcher, gpus=on_gpu, env=environment, cwd=ROOT, timeout=300
    )
    done.check()
    due = [name for name in FEATURES if on_gpu or name != "cuda_graphs"]
    for rank in range(ranks):
        verdicts = json.loads((tmp_path / f"{rank}.json").read_text())
        assert verdicts == dict.fromkeys(due, "passed"), done.stdout
