"""Real jobs with a planted fault, which the command must name."""

import importlib.util
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import two_hosts
from tests.support.cli import invoke
from tests.support.inspection import await_standstill, hung_job, inspect, line_of, site_at
from tests.support.jobs import checkout_environment, run_command, run_job

#: The last rank is late in each step, and rank 1 ends the job from a hang of its own.
PLANTED = """
    import os, signal, sys, time
    import numpy as np
    import collectives as cc

    def load():
        time.sleep(float(sys.argv[1]))  # stalls
        os.kill(os.getpid(), signal.SIGKILL)

    world = cc.init(backend="host")
    x, last = np.ones(1024, "float32"), world.size - 1
    for step in range(5):
        time.sleep(0.15 * (world.rank == last))
        world.all_reduce(x)  # late
        world.all_gather(x)  # prompt
    for step in range(4):
        time.sleep(0.15 * (world.rank == 0))
        if world.rank == 0:
            world.broadcast(x, root=0, async_op=True).wait()  # root
        else:
            world.broadcast(x, root=0, async_op=True).wait()  # others
    for step in range(4):
        time.sleep(0.15 * (world.rank == 1))
        if world.rank < 2:
            (world.send if world.rank else world.recv)(x, 1 - world.rank)  # message
    if world.rank == 1:
        load()
    world.barrier()  # hangs
"""


def assert_all_is_named(report):
    last = len(report["ranks"]) - 1
    late = site_at(report, PLANTED, "late")
    waits = [site["wait_s"] for site in report["sites"]]
    assert waits == sorted(waits, reverse=True)
    assert (late["late_rank"], late["calls"], late["bytes"]) == (last, 5, 5 * 4096)
    assert late["wait_s"] > 0.5 * last / (last + 1)
    assert site_at(report, PLANTED, "prompt")["wait_s"] < late["wait_s"] / 2
    assert site_at(report, PLANTED, "others")["late_rank"] == 0
    assert site_at(report, PLANTED, "message", "recv")["late_rank"] == 1
    assert report["awaited_ranks"] == [1]
    for rank in report["ranks"]:
        line = line_of(PLANTED, "message" if rank["rank"] == 1 else "hangs")
        assert rank["last_call"]["source"].endswith(f":{line}")
        assert rank["last_call"]["finished"] == (rank["rank"] == 1)
    assert f":{line_of(PLANTED, 'stalls')}: time.sleep" in report["ranks"][1]["stack"][-1]


def await_the_hang(folder):
    def holds(report):
        return report["ranks"][1]["stack"][1:] and report["verdict"][0].startswith("The job")

    return await_standstill(folder, holds=holds)


def test_a_hung_job_is_read_while_it_runs_and_after_it_is_killed(tmp_path):
    with hung_job(PLANTED, 3, tmp_path, "60"):
        running = await_the_hang(tmp_path)
        ranks = [psutil.Process(rank["pid"]) for rank in running["ranks"]]
        for stop in (psutil.Process.suspend, psutil.Process.kill):
            for rank in ranks:
                stop(rank)
        psutil.wait_procs(ranks, 30)
    killed = inspect(tmp_path)
    for report, state in ((running, "running"), (killed, "killed")):
        assert_all_is_named(report)
        assert [rank["state"] for rank in report["ranks"]] == [state] * 3
    assert running["verdict"][0].startswith(
        "The job is stuck: ranks 0, 2 wait for rank 1 in barrier"
    )
    assert invoke("inspect", tmp_path).stdout.startswith("The job has died: ranks 0, 2 waited for")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.record")} == {0o600}


def test_run_gives_the_summary_when_it_is_told_to_end_the_job(tmp_path):
    (script := tmp_path / "job.py").write_text(textwrap.dedent(PLANTED).replace("range(4)", "()"))
    command = [sys.executable, "-m", "collectives", "run", "-n", "2", script, "60"]
    environment = checkout_environment({"TMPDIR": str(tmp_path)})
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as run:
        try:
            await_the_hang(tmp_path)
        finally:
            run.terminate()
        said = run.communicate(timeout=30)[1]
    assert run.returncode == 128 + signal.SIGTERM
    assert "The job is stuck: rank 0 waits for rank 1 in barrier at job.py" in said
    assert f"Rank 1 keeps rank 0 waiting in all_reduce at job.py:{line_of(PLANTED, 'late')}" in said


def test_two_hosts_read_as_one_job(tmp_path):
    if not shutil.which("ip") or run_command([*two_hosts.UNSHARE.split(), "true"]).returncode:
        pytest.skip("needs network namespaces, and ip")
    on_each_host = (
        'os.environ["COLLECTIVES_RECORD_DIR"] = f"{sys.argv[2]}/{os.uname()[1]}"; world ='
    )
    program = textwrap.dedent(PLANTED).replace("world =", on_each_host)
    program = program.replace("world.barrier()", "world.timeout = 1; world.barrier()")
    (script := tmp_path / "job.py").write_text(program)
    command = [sys.executable, "-m", "tests.support.two_hosts", "mpirun", tmp_path, script]
    done = run_command([*two_hosts.UNSHARE.split(), *command, 60, tmp_path], timeout=120)
    report = inspect(tmp_path)
    assert [rank["host"] for rank in report["ranks"]] == ["alpha", "alpha", "beta", "beta"]
    assert_all_is_named(report)
    stack = "\n      ".join(["its stack, innermost last:", *report["ranks"][1]["stack"]])
    assert stack in report["failure"]
    assert stack in done.stderr
    assert inspect(tmp_path / "beta")["missing_ranks"] == [0, 1]


DDP = """
    import os, signal, time
    import torch
    import torch.distributed as dist
    import collectives.torch

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(7):
        loss = model(torch.ones(4)).sum()
        if step == 6 and dist.get_rank() == 0:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.15 * dist.get_rank())
        loss.backward()  # gradients
"""


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_ddp_in_place_of_gloo(tmp_path):
    variables = {"COLLECTIVES_REPLACE": "gloo", "COLLECTIVES_RECORD_DIR": str(tmp_path)}
    run_job(
        DDP,
        2,
        launcher="bare",
        env=variables | {"CUDA_VISIBLE_DEVICES": "", "PRELOAD": "torch._dynamo"},
    )
    report = inspect(tmp_path)
    site = site_at(report, DDP, "gradients")
    assert (site["collective"], site["calls"], site["late_rank"]) == ("all_reduce", 6, 1)
    assert report["awaited_ranks"] == [0]
    stuck = {"collective": "all_reduce", "source": site["source"], "finished": False}
    assert report["ranks"][1]["last_call"] == stuck


BALANCED = """
    import time
    import numpy as np
    import collectives as cc

    world = cc.init(backend="host")
    x, big = np.ones(4), np.ones(1 << 22)
    for step in range(20):
        time.sleep(0.05 * (step % 2 == world.rank))
        world.all_reduce(x)  # in turns
    for step in range(3):
        world.all_gather(big)  # slow
    for step in range(3000):
        world.all_reduce(x)  # many
"""


def test_a_balanced_job_has_no_culprit_and_its_slow_line_is_named(tmp_path):
    run_job(BALANCED, 2, env={"COLLECTIVES_RECORD_DIR": str(tmp_path)}).check()
    report = inspect(tmp_path)
    assert [rank["state"] for rank in report["ranks"]] == ["exited"] * 2
    assert site_at(report, BALANCED, "many")["calls"] == 3000
    # These have left the ring, and each rank has waited in half of them.
    site = site_at(report, BALANCED, "in turns")
    assert (site["calls"], site["late_rank"]) == (20, None)
    assert site["wait_s"] > 0.35 > site["transfer_s"]
    assert site_at(report, BALANCED, "slow")["transfer_s"] > site["transfer_s"]
