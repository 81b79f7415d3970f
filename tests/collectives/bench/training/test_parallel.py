"""Training steps under each kind of parallelism, in `collectives bench`."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest

from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.bench.results.display import Display
from collectives.bench.results.schema import Results, Row, save_json
from collectives.bench.training import parallel
from collectives.bench.training.memory import GpuMemory
from collectives.bench.training.shapes import PARALLELISMS, MlpShape
from collectives.reports.files import read_run
from collectives_runtime.errors import ArgumentError
from tests.support.cli import invoke
from tests.support.jobs import run_bench, run_job

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

STEPS = f"""\
parallelism: {list(PARALLELISMS)}
layers: 4
tokens: 16
rounds: 1
calls: 1
warmup: 0
"""
CASES = f"""\
{STEPS}
backend: host
algorithm: [dist-collectives, dist-gloo]
baseline: dist-gloo
cases:
  - {{name: broken, width: 4, parallelism: tensor}}
  - {{name: silent, width: 8, dtype: bfloat16}}
  - {{name: sound, width: 16, algorithm: [dist-collectives, dist-no-kernels, dist-gloo, alone]}}
  - {{name: no peer, width: 16, parallelism: tensor, algorithm: [dist-collectives, alone],
     baseline: alone}}
"""
# Our back end raises at a width of 4, and moves no data at 8.
WITH_FAULTS = """
    from collectives.bench.training import parallel, steps
    from collectives.cli import main

    right = steps.Step.__init__

    def faulty(self, shape, device, group_among):
        job, algorithm = group_among.args
        if algorithm == "dist-collectives" and shape.width == 4:
            raise NotImplementedError("no such call")
        if algorithm == "dist-collectives" and shape.width == 8:
            group_among = lambda groups: parallel._connected_group(job, "alone", groups)
        right(self, shape, device, group_among)

    steps.Step.__init__ = faulty
    main()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    (folder / "f.yaml").write_text(CASES)
    saved = folder / "r.json"
    done = run_job(WITH_FAULTS, 4, "bench", folder / "f.yaml", "--json", saved, timeout=500)
    assert saved.exists(), done.output
    return done, saved


def rows_of(run, case, algorithm):
    return [r for r in read_run(run[1]).rows if (r.case, r.algorithm) == (case, algorithm)]


@needs_torch
@pytest.mark.parametrize("algorithm", ["dist-collectives", "dist-no-kernels"])
def test_every_step_has_gloo_s_gradients_and_a_speed_over_gloo_s(run, algorithm):
    ours, gloo = rows_of(run, "sound", algorithm), rows_of(run, "sound", "dist-gloo")
    assert [(r.shape, r.checked, r.wrong) for r in ours] == [(p, True, 0) for p in PARALLELISMS]
    assert [row.speedups["dist-gloo"] for row in ours] == pytest.approx(
        [theirs.time_us / row.time_us for row, theirs in zip(ours, gloo, strict=True)]
    )
    assert "# sound: times as fast as dist-gloo" in run[0].stdout


@needs_torch
def test_a_back_end_that_moves_no_data_is_wrong_in_every_step(run):
    rows = rows_of(run, "silent", "dist-collectives")
    assert [row.shape for row in rows if row.wrong] == list(PARALLELISMS)


@needs_torch
def test_rows_that_nothing_was_compared_with_say_so(run):
    rows = [*rows_of(run, "sound", "alone"), *rows_of(run, "no peer", "dist-collectives")]
    assert [row.checked for row in rows] == [False] * (len(PARALLELISMS) + 1)


@needs_torch
def test_a_step_that_raises_fails_the_run_after_the_others_are_measured(run):
    done, saved = run
    assert (done.returncode != 0, read_run(saved).complete) == (True, True)
    failure = "broken: dist-collectives: it failed in tensor: NotImplementedError: no such call"
    assert failure in " ".join(done.stderr.split())
    assert len(rows_of(run, "broken", "dist-gloo")) == 1


@needs_torch
def test_steps_can_be_reported_and_compared(run, tmp_path):
    invoke("report", run[1], "-o", tmp_path / "r.html")
    for text in (invoke("compare", run[1], run[1]).output, (tmp_path / "r.html").read_text()):
        assert [name for name in PARALLELISMS if name in text] == list(PARALLELISMS)


def test_a_contender_s_memory_is_its_own_tensors_and_all_that_its_back_end_has_taken():
    gpu = SimpleNamespace(free=9000, reserved=500, pooled=100, current=300, peak=400)
    cuda = SimpleNamespace(
        synchronize=lambda: None,
        mem_get_info=lambda: (gpu.free, 10000),
        memory_reserved=lambda: gpu.reserved,
        memory_stats=lambda: {f"active_bytes.all.{k}": vars(gpu)[k] for k in ("current", "peak")},
    )
    pool = SimpleNamespace(free_bytes=lambda: gpu.pooled)
    kept = {"tensors": SimpleNamespace(torch=SimpleNamespace(cuda=cuda))}
    job = SimpleNamespace(
        world=SimpleNamespace(
            topology=SimpleNamespace(ranks_per_gpu=2),
            xp=SimpleNamespace(get_default_memory_pool=lambda: pool),
        ),
        barrier=lambda: None,
        gather=lambda value: [value, value],
        once=lambda key, make: kept[key] if key in kept else kept.setdefault(key, make()),
    )

    def measure(algorithm, tensors, from_driver=0, from_pool=0, stale=0):
        memory = GpuMemory(job, algorithm, lambda: setattr(gpu, "current", gpu.current - stale))
        gpu.peak = gpu.current + tensors
        gpu.current += tensors // 2
        gpu.reserved += 2 * tensors
        gpu.pooled -= from_pool
        gpu.free -= 2 * (2 * tensors + from_driver)  # for both ranks
        return memory.columns()

    assert measure("ours", 200, 30, 10) == {"peak_bytes": 240, "backend_bytes": 40}
    assert measure("theirs", 200, 70) == {"peak_bytes": 270, "backend_bytes": 70}
    assert measure("ours", 100, stale=50) == {"peak_bytes": 140, "backend_bytes": 40}


def test_peak_memory_is_shown_in_the_rows_the_summary_and_the_report(tmp_path, capsys):
    figures = dict.fromkeys(("bytes", "time_us", "algbw", "busbw"), 1)
    names = {"collective": "training_step", "dtype": "float32", "algorithm": "a", "ran": "b"}
    row = Row(**figures, **names, wrong=0, shape="ddp", peak_bytes=777 << 20, peak_share=1.02)
    results = Results(rows=[row], complete=True)
    with Display(1, active=True, progress=False) as display:
        display.step([row], [])
        display.conclude(results)
    assert {"peak(MiB)", "777", "102%"} <= set(capsys.readouterr().out.split())
    save_json(results, tmp_path / "r.json")
    assert invoke("report", tmp_path / "r.json", "-o", tmp_path / "r.html").exit_code == 0
    assert "<td>777</td>" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("parallelism", "layers", "tokens", "possible"),
    [
        ("ddp", 1, 1, [2, 3, 4, 6, 16]),
        ("hsdp", 1, 1, [4, 6, 16]),
        ("pipeline", 16, 8, [2, 4]),
        ("pipeline", 16, 12, []),
    ],
)
def test_a_step_runs_only_on_ranks_that_can_share_it(parallelism, layers, tokens, possible):
    shape = MlpShape(parallelism, layers, 8, tokens, np.dtype("float32"))
    assert [n for n in (1, 2, 3, 4, 6, 16) if not shape.obstacle(n)] == possible


def test_the_limit_that_lets_hsdp_run_on_a_shared_gpu_may_be_in_nccl_s_file(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "resident_blocks", lambda topology: 32)
    monkeypatch.delenv("NCCL_MAX_CTAS", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    (tmp_path / "nccl.conf").write_text("NCCL_MAX_CTAS=16\n")
    parallel._check_room_for_two_groups(SimpleNamespace(ranks_per_gpu=4))
    (tmp_path / "nccl.conf").write_text("NCCL_MAX_CTAS=17\n")
    with pytest.raises(ArgumentError, match="needs NCCL_MAX_CTAS=16 or less"):
        parallel._check_room_for_two_groups(SimpleNamespace(ranks_per_gpu=4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STEPS, "the key 'width' is missing"),
        (STEPS.replace("fsdp2", "fsdp") + "width: 8", "yaml:1: parallelism: .* mean 'fsdp2'"),
        (STEPS + "width: 8\ndtype: int8", "yaml:8: dtype: unknown value 'int8'"),
    ],
)
def test_a_bad_case_is_explained(tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_benchmarks(tmp_path / "f.yaml", Overrides())


@needs_torch
@pytest.mark.gpu
def test_steps_on_a_gpu_have_nccl_s_gradients_and_a_peak_of_memory(tmp_path):
    algorithms = "[dist-collectives, dist-no-kernels, dist-nccl, alone]"
    _, saved = run_bench(f"{STEPS}width: 64\nalgorithm: {algorithms}", 2, tmp_path)
    ours = [row for row in read_run(saved).rows if row.checked]
    assert [(row.wrong, row.peak_share > 0) for row in ours] == [(0, True)] * 10
