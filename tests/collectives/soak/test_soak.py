import re

import numpy as np
import pytest

import collectives as cc
from collectives.soak import runner
from collectives.soak.kinds import KINDS
from collectives.soak.runner import run_soak
from collectives.soak.script import stretches
from tests.support.cli import invoke
from tests.support.gpu import cupy_of
from tests.support.jobs import ROOT, run_cli, run_job


def script(calls, seed=0, on_gpu=False):
    return list(stretches(seed, calls, 4, on_gpu=on_gpu, has_kernels=on_gpu))


def soak_with(monkeypatch, method, faulty, **options):
    """Each simulated rank's outcome, when rank 1 makes `faulty` in place of a blocking call."""
    sound = getattr(cc.Group, method)

    def call(group, x, *more, **given):
        is_plain = isinstance(x, np.ndarray) and "algorithm" in given and "async_op" not in given
        if is_plain and group.members[group.rank] == 1:
            return faulty(lambda x: sound(group, x, *more, **given), x, given["out"])
        return sound(group, x, *more, **given)

    with monkeypatch.context() as patch:
        patch.setattr(cc.Group, method, call)
        return cc.simulate(lambda world: run_soak(world, seed=3, **options), 2)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("calls", [1, 499, 50_501, 1_234_567])
def test_the_script_has_exactly_the_calls_asked_for(calls, on_gpu):
    assert sum(len(s.steps) * s.passes for s in script(calls, on_gpu=on_gpu)) == calls


def test_the_seed_decides_the_script_and_the_count_only_cuts_it():
    assert script(60_000)[1].steps == script(200_000)[1].steps != script(60_000, seed=1)[1].steps


def test_the_script_mixes_everything_also_in_graphs():
    whole = script(3_000_000, on_gpu=True)
    steps = [step for stretch in whole for step in stretch.steps]
    assert {step.kind for step in steps} == set(KINDS)
    assert {step.members for step in steps} == {(0, 1, 2, 3), (3, 2, 1), (0, 3)}
    assert {step.lag for step in steps} == {None, 0, 1, 2, 3}
    sizes = [step.elements * step.dtype.itemsize for step in steps]
    assert np.median(sizes) < 1024 and max(sizes) > 1 << 20
    captured = {step.kind for stretch in whole if stretch.is_graph for step in stretch.steps}
    assert captured == set(KINDS)


@pytest.mark.ranks(2, 4)
def test_a_short_soak_finds_nothing_wrong(world):
    calls, in_graphs = (30_000, 19_500) if world.backend == "cuda" else (1007, 0)
    assert run_soak(world, calls=calls, seed=0) == (calls, in_graphs, None)


def test_one_wrong_bit_is_found_on_all_ranks_and_again_by_the_advice(monkeypatch):
    def flipping():
        seen = []

        def faulty(call, x, out):
            call(x)
            seen.append(out.size)
            if len(seen) == 200:
                out.view(np.uint8)[-1] ^= 1

        return faulty

    first, second = soak_with(monkeypatch, "all_reduce", flipping(), calls=1500)
    assert first == second and first.wrong.calls_to_repeat == 1000
    assert script(500, seed=3)[0].steps[first.wrong.call - 501].kind == "all_reduce"
    assert re.match(r"all_reduce on ranks .* On rank 1, .* of an output", first.wrong.description)
    assert soak_with(monkeypatch, "all_reduce", flipping(), calls=1000)[0].wrong == first.wrong


def test_an_input_of_the_pass_before_is_found(monkeypatch):
    earlier = {}

    def stale(call, x, out):
        call(earlier.setdefault(id(x), x.copy()))

    wrong = soak_with(monkeypatch, "all_gather", stale, calls=1000)[0].wrong
    assert wrong.call > 500 and "all_gather" in wrong.description


def test_a_write_past_the_end_is_found(monkeypatch):
    def overrunning(call, x, out):
        call(x)
        np.lib.stride_tricks.as_strided(out, (out.size + 1,))[-1] = 0

    wrong = soak_with(monkeypatch, "permute", overrunning, calls=500)[0].wrong
    assert re.match(r"permute .* just outside an array", wrong.description)


@pytest.mark.ranks(2)
def test_the_gpu_finds_a_wrong_byte_in_a_graph(world, monkeypatch):
    cupy = cupy_of(world)
    from collectives.soak.gpu import GpuSoaker

    class Damaging(GpuSoaker):
        def check(self, pass_number):
            if (world.rank, pass_number) == (1, 23):  # only a graph has so many passes
                stream = cupy.cuda.get_current_stream().ptr
                cupy.cuda.runtime.memsetAsync(self._buffers[0][0].data.ptr + 8, 0xEE, 16, stream)
            super().check(pass_number)

    monkeypatch.setattr(runner, "_soaker_for", lambda world: Damaging())
    wrong = run_soak(world, calls=30_000, seed=0).wrong
    assert wrong.calls_to_repeat == 10_000 + 24 * 500
    assert re.search(r"in a graph. On rank 1, .*0xee", wrong.description)


def test_the_gpu_kernels_compile():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source = (ROOT / "collectives/soak/kernels.cu").read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS


def test_the_command_stops_at_its_time_limit_and_says_how_far_it_came():
    done = run_cli("soak", "-n", 2, "--backend", "host", "--seconds", 1e-9).check()
    assert re.search(r"^5,000 calls in .* ran out before all 10,000,000", done.stdout, re.M)


def test_the_command_fails_on_a_wrong_result():
    source = """
        import collectives as cc
        from collectives.cli import main

        cc.Group.permute = lambda group, x, pairs, **options: group.broadcast(x, **options)
        main()
    """
    done = run_job(source, 2, "soak", "--backend", "host", "--seed", 7)
    assert done.returncode == 1 and "all right" not in done.stdout
    advice = "collectives soak -n 2 --backend host --seed 7 --calls 500"
    assert re.search(rf"call \d+ is wrong: permute .* {advice}$", done.stderr, re.M)


@pytest.mark.parametrize(
    "option", ["--ranks=1", "--calls=0", "--seconds=0", "--seconds=nan", "--backend=tpu"]
)
def test_a_bad_option_is_named(option):
    result = invoke("soak", option)
    assert result.exit_code == 2 and option.partition("=")[0] in result.output


def test_a_world_of_one_is_refused():
    with pytest.raises(cc.ArgumentError, match="at least two"):
        cc.simulate(lambda world: run_soak(world, calls=1, seed=0), 1)


def test_a_second_rank_count_is_refused_without_advice_that_is_for_bench(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(cc.CollectiveError, match=r"a job of 2 ranks; drop it$"):
        invoke("soak", "-n", 4)
