"""Spin finds no fault in any protocol, and finds one once a fence or a wait is taken out."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import ROOT

MODELS = Path(__file__).parent
GUARDS = yaml.safe_load((MODELS / "guards.yaml").read_text())
FAULTS = {"race": "assertion violated (?!- invalid array index)", "deadlock": "invalid end state"}

pytestmark = pytest.mark.parametrize("model", GUARDS)
needs_spin = pytest.mark.skipif(not shutil.which("spin"), reason="needs Spin")


def search(model, folder, optimisation):
    """What Spin's verifier prints. It leaves the trail of a fault in `folder`."""
    # Whole states would take 7 GB, so it keeps a hash of each.
    options = "-DSAFETY", "-DNOFAIR", "-DVECTORSZ=2048", "-DHC4"
    for command in (
        ["spin", "-a", f"{model}.pml"],
        ["cc", "-w", optimisation, *options, "-o", "pan", "pan.c"],
        ["./pan", "-n", "-b", "-w24"],
    ):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_source_has_every_guard_of_its_model(model):
    for name, guard in GUARDS[model].items():
        file, *pieces = guard["source"]
        (path,) = (ROOT / "runtime/collectives_runtime/backends").rglob(file)
        code = " ".join(path.read_text().split())
        assert all(piece in code for piece in pieces), f"{file} has lost the {name}"


@needs_spin
def test_a_full_search_finds_no_fault(model, tmp_path):
    report = search(model, shutil.copytree(MODELS, tmp_path / model), "-O1")
    print(report)
    assert "errors: 0" in report and "Search not completed" not in report


@needs_spin
def test_each_guard_is_needed(model, tmp_path):
    def survives(name):
        guard = GUARDS[model][name]
        file, old, new = guard["mutant"]
        path = shutil.copytree(MODELS, tmp_path / name) / file
        assert path.read_text().count(old) == 1, name
        path.write_text(path.read_text().replace(old, new))
        fault = FAULTS[guard.get("finds", "race")]
        return not re.search(f"pan:1: {fault}", search(model, path.parent, "-O0"))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert list(compress(GUARDS[model], pool.map(survives, GUARDS[model]))) == []
