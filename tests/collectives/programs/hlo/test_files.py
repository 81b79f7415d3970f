"""Dumps as people save them, read by both commands that take one."""

import os
from pathlib import Path

import numpy as np
import pytest

import collectives as cc
from collectives import ops
from collectives.bench.config.files import read_files
from collectives.bench.config.keys import Overrides
from collectives.programs.hlo.syntax import MAX_CHARACTERS, MAX_INSTRUCTIONS
from tests.support.cli import invoke

DUMP = str(cc.trace(lambda x: ops.all_reduce(x), np.zeros(8, np.float32), ranks=2))


@pytest.fixture(params=["explain", "bench"])
def read(request, tmp_path):
    def read(content, size=None):
        path = tmp_path / "model.hlo"
        path.write_bytes(content)
        os.truncate(path, size or len(content))
        if request.param == "explain":
            return invoke("explain", path, "--json").output
        return read_files([path], Overrides())

    return read


@pytest.mark.parametrize(
    "content",
    [
        DUMP.encode("utf-8-sig"),
        DUMP.replace("\n", "\r\n").encode(),
        f"// é\n{DUMP}".encode("latin-1"),
    ],
    ids=["byte order mark", "CRLF", "Latin-1"],
)
def test_a_dump_saved_another_way_is_the_same(read, content):
    assert read(content) == read(DUMP.encode())


def test_a_byte_order_mark_may_be_left_in_the_text():
    assert str(cc.Program.from_hlo("\ufeff" + DUMP)) == str(cc.Program.from_hlo(DUMP))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DUMP.encode("utf-16"), "UTF-16 or binary data.*saved as UTF-8"),
        (f"```\n{DUMP}```".encode(), "this starts with '```'"),
        (repr(DUMP).encode(), "this starts with .+HloModule"),
        (b"\n", "this is empty"),
    ],
    ids=["UTF-16", "Markdown", "repr", "empty"],
)
def test_other_content_gets_its_cause(read, content, cause):
    with pytest.raises(cc.CollectiveError, match=f"model.hlo: HLO line 1: .*{cause}"):
        read(content)


def test_a_file_over_the_limit_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(Path, "read_text", lambda *_, **__: pytest.fail("the file was read"))
    with pytest.raises(cc.CollectiveError, match="over the limit of 1,073,741,824"):
        read(DUMP.encode(), size=MAX_CHARACTERS + 1)


def test_too_many_instructions_are_refused_before_any_is_parsed():
    text = "HloModule m\nENTRY e {" + "\n x = unreadable" * (MAX_INSTRUCTIONS + 1) + "\n}"
    with pytest.raises(cc.ArgumentError, match=r"line 2000003: .* over 2,000,000 instructions"):
        cc.Program.from_hlo(text)
