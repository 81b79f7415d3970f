"""The manual's Python blocks run, and its links lead somewhere."""

import re
import textwrap

import pytest

from tests.support.jobs import ROOT, run_python

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/*.md")])
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)")
HEADING = re.compile(r"^```.*?^```|^#+ ([^\n]*)", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)


def python_blocks():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in PYTHON_BLOCK.finditer(text):
            source = textwrap.dedent(block[2])
            line = text.count("\n", 0, block.start()) + 1
            marks = [pytest.mark.gpu] if source.startswith("# Needs a GPU.") else []
            yield pytest.param(source, id=f"{page.name}:{line}", marks=marks)


@pytest.mark.parametrize("source", list(python_blocks()))
def test_python_block_runs(source, tmp_path):
    for optional in re.findall(r"^(?:import|from) (jax|torch)\b", source, re.MULTILINE):
        pytest.importorskip(optional)
    if re.search(r"^def test_", source, re.MULTILINE):
        (tmp_path / "test_block.py").write_text(source, encoding="utf-8")
        run_python(["-m", "pytest", "-p", "collectives.pytest_plugin"], cwd=tmp_path).check()
    else:
        run_python(source, cwd=tmp_path, timeout=120).check()


def anchors(page):
    headings = HEADING.findall(page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in LOCAL_LINK.findall(CODE.sub("", page.read_text(encoding="utf-8"))):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)
