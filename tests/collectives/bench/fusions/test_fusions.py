import json
from pathlib import Path

import numpy as np
import pytest

from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.bench.fusions.kernel_clock import CALLS, busy_time
from collectives.bench.fusions.recipes import RECIPES, ProgramProblem
from tests.support.jobs import run_cli

F32 = np.dtype(np.float32)


def written(tmp_path, text):
    path = tmp_path / "programs.yaml"
    path.write_text(text)
    return path


def test_every_recipe_is_timed_and_checked(tmp_path):
    shapes = {name: "x".join(["12", "7", "9"][: len(r.dimensions)]) for name, r in RECIPES.items()}
    entries = "".join(
        f"  - {{program: {name}, shape: {shape}}}\n" for name, shape in shapes.items()
    )
    path = written(tmp_path, f"backend: host\nrounds: 1\nbaseline: unfused\nprograms:\n{entries}")
    run_cli("bench", path, "-n", 2, "--json", tmp_path / "out.json")
    rows = json.loads(Path(tmp_path, "out.json").read_text())["rows"]
    assert [row["algorithm"] for row in rows] == ["fused", "unfused"] * len(RECIPES)
    assert not any(row["wrong"] for row in rows)
    assert rows[2]["ran"] == "gemm-fusion + all-reduce"
    assert len({row["shape"] for row in rows}) == len(RECIPES)  # or they would share a baseline


def test_a_case_s_key_in_an_entry_is_not_ignored_in_silence(tmp_path):
    text = "rounds: 2\nprograms:\n  - {program: softmax, shape: 2x2, algorithm: copy}\n"
    with pytest.warns(UserWarning, match=":3: algorithm is ignored here") as warned:
        read_benchmarks(written(tmp_path, text), Overrides())
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{program: softmx, shape: 2x2}", ":2: program: .*did you mean 'softmax'"),
        ("{program: softmax, shape: 2x2x2}", ":2: shape: softmax takes ROWS x COLUMNS"),
        ("{program: softmax, shape: 2x0}", ":2: shape: .*at least 1"),
        ("{program: softmax}", "'shape' is missing"),
    ],
)
def test_a_bad_entry_gets_its_line_and_cause(tmp_path, entry, message):
    with pytest.raises(ConfigError, match=message):
        read_benchmarks(written(tmp_path, f"programs:\n  - {entry}\n"), Overrides())


def test_one_step_or_one_nan_counts_as_wrong():
    want = np.float32([10, 20, 30])
    product, softmax = (
        ProgramProblem(name, (), F32, F32) for name in ("quantised-product", "softmax")
    )
    assert product.count_wrong(np.float32([10, 21, 30]), want, ours=True) == 1
    assert product.count_wrong(np.float32([10, 21, 33]), want, ours=False) == 1
    assert softmax.count_wrong(np.float32([np.nan, 20.01, 30]), want, ours=True) == 2


def test_the_kernel_clock_counts_overlaps_once_and_gaps_not_at_all():
    kernels = [(10 * i + shift, 10 * i + shift + 4) for i in range(CALLS + 5) for shift in (0, 2)]
    assert busy_time(kernels, (0, 10 * CALLS)) == 6 * CALLS
    with pytest.raises(ConfigError, match="saw 0 kernels"):
        busy_time(kernels, (1e6, 2e6))
