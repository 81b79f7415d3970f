import json

import numpy as np
import pytest

import collectives as cc
from collectives import ops
from tests.support.cli import invoke
from tests.support.jobs import run_python


def neighbour(x):
    start = (ops.partition_id() + 1) % 4 * 1024
    return ops.all_reduce(ops.dynamic_slice(ops.all_gather(x), [start], [1024]))


@pytest.fixture
def dump(tmp_path):
    path = tmp_path / "neighbour.hlo"
    path.write_text(str(cc.trace(neighbour, np.zeros(1024, np.float32), ranks=4)))
    return path


def test_json_lists_thunks_with_the_runtime_s_launch_dimensions(dump):
    report = json.loads(invoke("explain", dump, "--json").output)
    permute, reduce = report["thunks"]
    planned = cc.launch_dimensions(1024, "float32", [[0, 1, 2, 3]])
    assert (permute["kind"], reduce["kind"]) == ("collective-permute", "all-reduce")
    assert (reduce["blocks"], reduce["threads"]) == (planned.blocks, planned.threads)
    assert report["rewrites"][0]["offset_map"]["readers"][0]["0"] == [3]


def test_text_shows_the_rewrite_and_what_it_saves(dump):
    text = invoke("explain", dump).output
    assert "and its slice became a collective-permute" in text
    assert "readers by offset {0: 3  1024: 0  2048: 1  3072: 2}" in text
    assert "Bytes received per rank: 18,432 before, 10,240 after" in text


def test_options(dump):
    text = invoke("explain", dump, "--no-optimize", "--backend", "host").output
    assert "planned for host" in text
    assert "  all-gather %" in text
    assert "threads" not in text


def test_errors_name_the_file_and_the_line(dump):
    dump.write_text(dump.read_text()[:-40])
    with pytest.raises(cc.ArgumentError, match=r"neighbour\.hlo: HLO line \d+: .*cut off"):
        invoke("explain", dump)


def test_it_needs_neither_mpi_nor_gpu_packages(dump):
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["mpi4py", "cupy", "triton", "cuda", "torch", "jax"]))
        from collectives.cli import app
        app(["explain", sys.argv[1]])
    """
    assert "planned for cuda" in run_python(source, dump).check().stdout
