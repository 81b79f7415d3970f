import os
import shutil
import sys

import pytest

from collectives.launch import prepared_job
from tests.support.jobs import run_command

EVERY_KERNEL = """
import numpy as np, collectives as cc
with cc.init(backend="cuda") as world:
    cupy, mapped = world.xp, world.empty(4096, "int16")
    cupy.cuda.set_allocator(None)  # exact allocations, so that one byte too many shows
    start = cupy.asarray(np.int32(99))
    for count in (4096, 1002):
        ones = np.ones(count, "int16")
        mapped[:count].set(ones)
        for x in (cupy.asarray(ones), mapped[:count]):
            for algorithm in ("one-shot", "pull"):
                assert (world.reduce_scatter(x, algorithm=algorithm).get() == x.get()[0] * 2).all()
                assert (world.all_to_all(x, algorithm=algorithm).get() == 1).all()
                world.permute(x, [(0, 1)], algorithm=algorithm)
            for algorithm in ("one-shot", "two-shot-push", "two-shot"):
                world.all_reduce(x, out=x, algorithm=algorithm)
            window = cc.dynamic_slice(x.reshape(2, -1), (0, start), (2, 5))
            assert (world.all_reduce(window).get() == 16).all()
    for width in (301, 4400):  # several rows in a block, and several blocks on a row
        x, residual, weight = (cupy.asarray(np.ones(s, "f4")) for s in [(5, width)] * 2 + [width])
        for algorithm in ("one-shot@3x640", "two-shot@3x640", "one-shot@1x32"):
            summed = world.all_reduce_rms_norm(x, residual, weight, algorithm=algorithm)[1]
            assert (summed.get() == 3).all()
print("all ran")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    sanitizer = shutil.which("compute-sanitizer")
    if not sanitizer:
        pytest.skip("needs the GPU toolkit's compute-sanitizer")
    # NCCL probes the driver with calls that are meant to fail.
    command = [sanitizer, f"--tool={tool}", "--report-api-errors=no", "--error-exitcode=9"]
    command += [sys.executable, "-c", EVERY_KERNEL]
    wrapper = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    with prepared_job(2, ["-c", wrapper, *command], gpus=False) as job:
        # The sanitizer does not work under MPS.
        environment = {**job.environment, "CUDA_MPS_PIPE_DIRECTORY": os.devnull}
        done = run_command(job.command, env=environment, timeout=120).check()
    assert done.stdout.count("all ran") == 2
    assert done.stdout.count("SUMMARY: 0 ") == 2
