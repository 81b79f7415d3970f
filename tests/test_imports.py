"""The rules on what may import what."""

import ast
import functools
import graphlib
import importlib.util
from collections import Counter

import pytest

from tests.support.jobs import ROOT, run_job, run_python

MPI_AND_CUDA = {"mpi4py.MPI", "cupy", "cuda.bindings", "triton", "torch", "jax"}
#: The runtime, from the bottom up.
LAYERS = ["errors", "arguments", "stored_json", "extensions", "jit", "ops", "algorithms", "memory"]
LAYERS += ["faults", "bootstrap", "execution", "backends", "groups"]
SOURCES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root, package in ((ROOT, "collectives"), (ROOT / "runtime", "collectives_runtime"))
    for path in (root / package).rglob("*.py")
}


@functools.cache
def tree_of(path):
    return ast.parse(path.read_bytes())


def nodes_that_run(node):
    """Late imports too, but not those that only a type checker sees."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports_of(module):
    path = SOURCES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in nodes_that_run(tree_of(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in SOURCES else base for name in names)


@pytest.fixture(scope="module")
def imports():
    return {module: set(imports_of(module)) & SOURCES.keys() for module in SOURCES}


def test_there_is_no_import_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_layer_of_the_runtime_imports_a_higher_one(imports):
    def height(module):
        return LAYERS.index(module.split(".")[1])

    runtime = [module for module in imports if module.startswith("collectives_runtime.")]
    assert [(a, b) for a in runtime for b in imports[a] if height(b) > height(a)] == []


def test_only_the_world_picks_a_bootstrap_or_a_back_end(imports):
    interfaces = {"bootstrap.interface", "backends.interface", "backends.world_info"}
    used = {name.partition(".")[2] for name in imports["collectives_runtime.groups.communicator"]}
    assert {name for name in used if name.startswith(("bootstrap", "backends"))} == interfaces


def test_only_a_group_touches_its_communicator():
    def reaches_in(node):
        is_private = isinstance(node, ast.Attribute) and node.attr == "_communicator"
        return is_private and ast.unparse(node.value) != "self"

    trees = {module: tree_of(path) for module, path in SOURCES.items()}
    culprits = {module for module, tree in trees.items() if any(map(reaches_in, ast.walk(tree)))}
    assert culprits <= {"collectives.api.group"}


def test_no_two_public_classes_share_a_name():
    bodies = (tree_of(path).body for path in SOURCES.values())
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def imported_packages(path):
    for node in ast.walk(tree_of(path)):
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


def test_a_job_under_mpirun_loads_no_pytorch():
    source = """
        import sys
        import collectives as cc

        with cc.init(backend="host") as world:
            world.all_reduce(world.xp.ones(3), algorithm="mpi")
        assert "torch" not in sys.modules
    """
    run_job(source, 2).check()
