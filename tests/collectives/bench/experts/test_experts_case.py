"""The benchmark of expert dispatch and combine."""

import pytest

from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.errors import ConfigError
from collectives.reports.files import read_run
from tests.support.jobs import run_job

ONE = "experts: [{tokens: 5, width: 64, top_k: 2, num_experts: 8}]"
CASES = f"""\
backend: host
rounds: 1
calls: 1
dtype: bfloat16
layout: [rank, expert]
algorithm: [auto, mpi, all-gather, flashinfer, dist-gloo]
{ONE}
"""
# Runs the command line with one element of one algorithm's result changed on one rank.
WITH_FAULT = """
    from collectives import MoeAllToAll
    from collectives.cli import main

    right = MoeAllToAll.combine

    def faulty(self, *arguments):
        y = right(self, *arguments)
        if self._experts.algorithm == "mpi" and self._group.rank == 1:
            y[-1, -1] += 1

    MoeAllToAll.combine = faulty
    main()
"""


def test_each_contender_is_checked_in_its_layouts_and_a_wrong_one_fails_the_run(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "f.yaml").write_text(CASES)
    done = run_job(WITH_FAULT, 2, "bench", tmp_path / "f.yaml", "--json", tmp_path / "r.json")
    results = read_run(tmp_path / "r.json")
    assert [(row.algorithm, row.wrong) for row in results.rows] == [
        *[("auto", 0), ("mpi", 1), ("all-gather", 0)],
        *[("auto", 0), ("mpi", 1), ("dist-gloo", 0)],
    ]
    assert "FlashInfer needs GPUs" in {skip.reason for skip in results.skipped}
    assert done.returncode != 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE.replace("64", "6"), "width: expected a multiple of 4, found 6"),
        (ONE.replace("top_k: 2", "top_k: 9"), "top_k: expected at most 8, found 9"),
        (ONE.replace("tokens: 5, ", ""), "the key 'tokens' is missing"),
        (f"{ONE}\nalgorithm: two-shot", "algorithm: unknown value 'two-shot'"),
    ],
)
def test_a_bad_case_is_explained(tmp_path, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_benchmarks(tmp_path / "f.yaml", Overrides())
