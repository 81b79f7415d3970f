"""The scripts, the package's list of files, and the suite's own guard against skips."""

import configparser
import runpy
import shutil
import sys
from fnmatch import fnmatch

import pytest

from tests.support.jobs import ROOT, run_command, run_job, run_python


def test_a_python_that_has_everything_is_used_as_it_is():
    show = "import sys; print(sys.executable)"
    done = run_python(ROOT / "scripts" / "environment.py", "--tests", "-c", show).check()
    assert (done.stdout.strip(), done.stderr) == (sys.executable, "")


def test_requirements_are_compared_as_versions():
    is_met = runpy.run_path(ROOT / "scripts" / "environment.py")["is_met"]
    assert is_met("pytest>=8.4") and is_met(f"pytest>={pytest.__version__}")
    assert is_met(f"pytest!={pytest.__version__}") and not is_met("no-such-distribution!=1")
    assert not is_met("pytest>=100") and not is_met("no-such-distribution>=1")


@pytest.mark.parametrize(
    ("gpus", "stages"), [(1, "2 3 4 8 single"), (2, "2 single"), (6, "2 3 4 single")]
)
def test_ranks_share_a_gpu_only_where_there_is_one(gpus, stages):
    default_stages = runpy.run_path(ROOT / "scripts" / "gpu_stages.py")["default_stages"]
    assert default_stages(gpus) == stages.split()


def test_the_gpu_tests_do_not_pass_for_want_of_a_gpu():
    env = {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = run_command([ROOT / "scripts" / "test-gpu"], env=env)
    assert done.returncode == 1
    assert "no GPU is visible" in done.stderr


def test_a_stage_with_no_tests_keeps_its_status_under_torchrun():
    status = pytest.ExitCode.NO_TESTS_COLLECTED
    assert run_job(f"raise SystemExit({status:d})", 2, launcher="torchrun").returncode == status


def test_every_file_in_the_packages_is_shipped():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    patterns = ["*.py", "*.pyc", "*.[ch]", "*.so", ".*"]
    patterns += setup["options.package_data"]["*"].split(", ")
    files = [*ROOT.glob("collectives/**/*.*"), *ROOT.glob("runtime/collectives_runtime/**/*.*")]
    assert [file for file in files if not any(fnmatch(file.name, p) for p in patterns)] == []


def test_an_unexpected_skip_fails(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_allowed(): pytest.skip('needs a GPU')\n"
        "def test_refused(): pytest.skip('needs Triton')\n"
    )
    options = [
        "-p",
        "collectives.pytest_plugin",
        "--allow-skips=GPU",
        "--continue-on-collection-errors",
    ]
    assert (
        "1 failed, 1 skipped, 1 error"
        in run_python(["-m", "pytest", *options], cwd=tmp_path).stdout
    )


def test_a_second_run_takes_just_what_the_first_skipped(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    needs_extra = "pytest.importorskip('extra')"
    (tmp_path / "test_module.py").write_text(f"import pytest\n{needs_extra}\ndef test_a(): pass")
    (tmp_path / "test_functions.py").write_text(
        f"import pytest\ndef test_b(): pass\ndef test_c(): {needs_extra}"
    )
    command = ["-m", "pytest", "-p", "collectives.pytest_plugin", "-n", "2"]
    first = run_python([*command, "--list-skips", "skipped"], cwd=tmp_path)
    (tmp_path / "extra.py").touch()
    second = run_python([*command, "@skipped"], cwd=tmp_path)
    assert "1 passed, 2 skipped" in first.stdout and " 2 passed in" in second.stdout


def test_an_old_python_is_told_so_before_anything_that_it_lacks():
    script = ROOT / "scripts" / "environment.py"
    old = "import sys; sys.version_info = 3, 6; sys.modules['importlib.metadata'] = None"
    assert "too old" in run_python(f"{old}; exec(open('{script}').read())").stderr


def test_a_compiler_that_dies_leaves_nothing_for_the_next_build(tmp_path):
    for name in ("runtime", "collectives", "setup.py", "setup.cfg", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    (cc := tmp_path / "cc").write_text('until [ "$1" = -o ]; do shift; done; echo >"$2"; exit 9')
    build = ["env", "-C", tmp_path, sys.executable, "setup.py", "build_ext"]
    assert run_command(build, env={"CC": f"sh {cc}"}).returncode
    assert (tmp_path / "build" / "objects").exists()
    assert not list((tmp_path / "build").rglob("*.o"))


def test_a_command_runs_with_its_output_closed():
    command = [sys.executable, "-m", "collectives", "--version"]
    run_command(["sh", "-c", '"$@" >&-', "-", *command]).check()
