"""The C extensions' sources, and the guard against a build that is older than they are."""

import runpy
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from collectives_runtime import extensions
from tests.support.jobs import run_command, run_python


@pytest.fixture
def copy(tmp_path):
    """Of the runtime as it is built, in a checkout of its own."""
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "build").touch()
    return shutil.copytree(
        Path(extensions.__file__).parent,
        tmp_path / "runtime" / "collectives_runtime",
        ignore=shutil.ignore_patterns("*.pyc"),
        copy_function=shutil.copyfile,
    )


def test_the_sources_compile_without_a_warning():
    sources = [file for name in extensions.FOLDERS for file in extensions.sources(name)]
    headers = ["-isystem", sysconfig.get_path("include"), "-isystem", np.get_include()]
    headers += ["-I", extensions.SHARED_HEADERS]
    command = ["cc", "-Wall", "-Wextra", "-fsyntax-only", *headers, *sources]
    assert run_command(command).check().output == ""


@pytest.mark.parametrize(
    ("edited", "outdated"),
    [
        ("backends/host/native/floats.h", {"shared_memory_kernels"}),
        ("backends/cuda/native/queue.c", {"cuda_runtime"}),
        ("execution/native/launcher.h", set(extensions.FOLDERS)),
        ("execution/plan.py", set()),
    ],
)
def test_an_edit_outdates_the_extensions_that_it_is_part_of(copy, edited, outdated):
    with open(copy / edited, "a") as file:
        file.write("\n")
    is_built = runpy.run_path(copy / "extensions.py")["is_built"]
    assert {name for name in extensions.FOLDERS if not is_built(name)} == outdated


def test_outdated_code_is_not_loaded(copy, tmp_path):
    (copy / "execution" / "native" / "new.c").write_text("int added;")
    source = "import collectives_runtime.execution.dispatcher"
    done = run_python(source, env={"PYTHONPATH": str(copy.parent)})
    assert f"not built for this Python; run {tmp_path}/scripts/build" in done.stderr
