"""A fault under DDP names the rank, and the line in the user's script."""

import json
import re

import pytest

from tests.support.jobs import run_job

# Each fault has a process group of its own, since it takes that with it.
SCRIPT = """
    import datetime, json, pathlib, sys, time
    import torch
    import torch.distributed as dist
    from collectives.torch_plugin import register

    def train(group, fault):
        dtype = torch.float64 if fault == "model" else torch.float32
        layer = torch.nn.Linear(4, 4, device=device, dtype=dtype)
        model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
        for step in range(3):
            loss = model(layer.weight.detach()).sum()
            if (fault, step) == ("stall", 2):
                time.sleep(seconds + 2.5)
            if (fault, step) != ("skip", 2):
                loss.backward()
        dist.barrier(group)
        loss.item()
        dist.barrier(group)

    register()
    dist.init_process_group("collectives")
    rank, device, errors = dist.get_rank(), sys.argv[1], {}
    seconds = 1.5 if device == "cpu" else 6  # making a group on GPUs takes some
    train(None, None)  # so that no rank is late for loading something
    for fault in ("model", "skip", "stall"):
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=seconds))
        try:
            train(group, fault if rank == 1 else None)
        except Exception as error:
            errors[fault] = str(error)
            dist.destroy_process_group(group)
    if rank == 0:
        pathlib.Path(sys.argv[2]).write_text(json.dumps(errors))
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def errors(request, tmp_path_factory):
    path, on_gpu = tmp_path_factory.mktemp("faults") / "errors.json", request.param == "cuda"
    environment = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    launcher = "torchrun" if on_gpu else "bare"
    run_job(SCRIPT, 2, request.param, path, launcher=launcher, gpus=on_gpu, env=environment).check()
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("fault", "of_rank_0", "of_rank_1"),
    [
        (
            "model",
            r"broadcast\(float32.* at LINE model = ",
            r"broadcast\(float64.* at LINE model = ",
        ),
        ("skip", r"all_reduce.* at LINE loss.backward", r"barrier\(\) at LINE dist.barrier"),
        ("stall", r"all_reduce.* at LINE loss.backward", r"is at LINE time.sleep"),
    ],
)
def test_the_error_shows_each_rank_at_its_line(errors, fault, of_rank_0, of_rank_1):
    for rank, place in enumerate((of_rank_0, of_rank_1)):
        assert re.search(f"rank {rank}: {place}".replace("LINE", r"\S+job.py:\d+:"), errors[fault])
