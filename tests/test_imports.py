"""The rules on what may import what."""

import ast

import pytest

from tests.support.jobs import ROOT, run_python

MPI_AND_CUDA = {"mpi4py.MPI", "cupy", "cuda.bindings", "triton", "torch", "jax"}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("directory", "forbidden"), [("runtime", "collectives"), ("examples", "collectives_runtime")]
)
def test_imports_go_one_way(directory, forbidden):
    sources = list((ROOT / directory).rglob("*.py"))
    assert sources
    assert [path for path in sources if forbidden in imported_packages(path)] == []


def test_the_public_names_and_simulated_ranks_start_neither_mpi_nor_cuda():
    source = """
        import sys
        import collectives.cli
        assert "numpy" not in sys.modules, "--help would be slow"
        from collectives import *
        simulate(lambda world: world.all_reduce(world.xp.ones(3)), 2)
        print(*sys.modules)
    """
    assert not MPI_AND_CUDA & set(run_python(source).check().stdout.split())
