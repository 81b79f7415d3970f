"""Loading contenders from outside the package, and FlashInfer's."""

import importlib.util
import shutil

import pytest

from collectives.bench.contenders.shims import load_shim
from collectives_runtime.errors import ArgumentError


def test_a_shim_comes_from_the_named_folder_and_a_missing_one_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTIVES_CONTENDERS_DIR", str(tmp_path))
    with pytest.raises(ArgumentError, match="does not exist; set COLLECTIVES_CONTENDERS_DIR"):
        load_shim("other")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/__init__.py").write_text("from .part import ANSWER")
    (tmp_path / "other/part.py").write_text("ANSWER = 42")
    assert load_shim("other").ANSWER == 42


def test_another_release_of_flashinfer_is_refused_without_being_imported(tmp_path, monkeypatch):
    build = load_shim("flashinfer").build
    header = tmp_path / "flashinfer" / build.HEADER
    header.parent.mkdir(parents=True)
    (tmp_path / "flashinfer/__init__.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ArgumentError, match="this FlashInfer has no data/include"):
        build.build_norms_shim("bfloat16", 2, 90)
    header.write_text("while (!ready) {}")
    with pytest.raises(ArgumentError, match=r"differs where its waits .* flashinfer-python=="):
        build.build_norms_shim("bfloat16", 2, 90)


@pytest.mark.skipif(
    not (importlib.util.find_spec("flashinfer") and shutil.which("nvcc")),
    reason="needs the GPU library FlashInfer, and nvcc",
)
def test_the_shim_compiles_and_reports_what_flashinfer_throws():
    entry = load_shim("flashinfer").load_norm_entry("bfloat16", 2, 90)
    assert b"hidden_dim" in entry(*[None] * 7, 0, 2, 1, 4097, True, True, 1e-6)
