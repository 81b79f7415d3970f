"""The Hugging Face examples reach Gloo's losses with only the back end's name changed."""

import json
import re

import pytest

from tests.support.jobs import ROOT, run_job
from tests.support.pretrained import pretrained_folder

MODEL, STEPS = "distilbert/distilgpt2", 3
SCRIPTS = {
    "ddp": ["train_gpt2.py", "--parallel", "ddp"],
    "fsdp2": ["train_gpt2.py", "--parallel", "fsdp2"],
    "trainer": ["train_with_trainer.py"],
}
RUNS = [(script, backend) for script in SCRIPTS for backend in ("gloo", "collectives")]
# One job runs them all, since the imports take longer than the training. Each has a fresh store.
IN_TURN = """
    import gc, json, os, runpy, sys
    import torch.distributed as dist

    # If DDP drops the last reference to a Gloo group, it joins threads that may need its GIL.
    groups, destroy = [], dist.destroy_process_group
    dist.destroy_process_group = lambda: (groups.append(dist.group.WORLD), destroy())

    for port, command in json.loads(sys.argv[1]):
        os.environ["MASTER_PORT"], sys.argv = str(port), command
        runpy.run_path(command[0], run_name="__main__")
        gc.collect()
"""
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "PRELOAD": "transformers.trainer transformers.models.gpt2.modeling_gpt2",
    # Or the kernel clears fresh pages for every large tensor, which takes as long as the training.
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 32}",
}


@pytest.fixture(scope="module")
def model_folder():
    return pretrained_folder(MODEL, "accelerate")


@pytest.fixture(scope="module")
def losses(model_folder):
    from torch.distributed import TCPStore

    stores = [TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in RUNS]
    commands = []
    for store, (script, backend) in zip(stores, RUNS, strict=True):
        name, *flags = SCRIPTS[script]
        flags += ["--backend", backend, "--model", model_folder, "--steps", str(STEPS)]
        commands.append((store.port, [str(ROOT / "examples" / name), *flags]))
    done = run_job(IN_TURN, 2, json.dumps(commands), launcher="bare", env=ENVIRONMENT, timeout=300)
    printed = re.findall(r"^step \d+ on (\w+): loss (\S+)$", done.check().stdout, re.MULTILINE)
    steps = [run for run in RUNS for _ in range(STEPS)]
    assert [backend for backend, _ in printed] == [backend for _, backend in steps]
    found = {run: [] for run in RUNS}
    for run, (_, loss) in zip(steps, printed, strict=True):
        found[run].append(float(loss))
    return found


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_loss_falls_as_it_does_on_gloo(losses, script):
    ours = losses[script, "collectives"]
    assert ours == pytest.approx(losses[script, "gloo"], abs=1e-4)
    assert ours[-1] < ours[0] - 0.5


def test_sharding_does_not_change_the_losses(losses):
    assert losses["fsdp2", "collectives"] == pytest.approx(losses["ddp", "collectives"], abs=1e-4)
