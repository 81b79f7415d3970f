import json

import numpy as np
import pytest

from collectives_runtime.algorithms.profiles import Choice, load_profile, profile_path, save_profile
from collectives_runtime.errors import ArgumentError

KEY = "cuda, 2 ranks, NVIDIA H100/PCIe"
CHOICE = {"collective": "all_reduce", "max_bytes": 1024, "algorithm": "one-shot@4x128"}
SOUND = {"format": 1, "key": KEY, "choices": [CHOICE]}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTIVES_PROFILE_DIR", str(tmp_path))
    return tmp_path


def test_a_saved_profile_gives_the_tightest_choice(directory):
    path = save_profile(KEY, [Choice("all_reduce", np.int64(4096), "nccl"), Choice(**CHOICE)])
    profile = load_profile(KEY)
    chosen = [profile.algorithm_for("all_reduce", nbytes) for nbytes in (1024, 1025, 4097)]
    assert chosen == ["one-shot@4x128", "nccl", "auto"]
    assert profile.algorithm_for("broadcast", 8) == "auto"
    assert path.parent == directory


@pytest.mark.parametrize("max_bytes", ["1024", "1024.0", "1.024e3"])
def test_format_1_stays_readable(max_bytes):
    profile_path(KEY).write_text(json.dumps(SOUND).replace("1024", max_bytes))
    assert load_profile(KEY).choices == (Choice(**CHOICE),)


@pytest.mark.filterwarnings("error")
def test_having_no_profile_is_silent():
    assert load_profile(KEY) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (json.dumps(SOUND).encode()[:-9], "line 1"),
        (b"\x80\x81", "decode"),
        (b"[" * 100_000, "deeper than 32"),
        ([], "not an object"),
        ({"format": 1, "key": KEY}, "lacks 'choices'"),
        (SOUND | {"format": 2}, "format is 2"),
        (SOUND | {"key": "cuda, 2 ranks, NVIDIA H100 PCIe"}, "measured on"),
        (SOUND | {"choices": [7]}, "choice 1 is not an object"),
        (SOUND | {"choices": [CHOICE, CHOICE | {"bytes": 1}]}, "choice 2 .* just collective"),
        (SOUND | {"choices": None}, "not a list"),
        (SOUND | {"choices": [CHOICE | {"max_bytes": "1K"}]}, "max_bytes"),
        (SOUND | {"choices": [CHOICE | {"algorithm": "ring"}]}, "unknown algorithm"),
        (SOUND | {"choices": [CHOICE | {"algorithm": "unchecked@1x32"}]}, "mismatch check"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_foreign_profile_is_ignored_and_kept(content, cause):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    profile_path(KEY).write_bytes(content)
    with pytest.warns(UserWarning, match=f"{cause}.*collectives tune"):
        assert load_profile(KEY) is None
    assert profile_path(KEY).read_bytes() == content


def test_a_choice_that_cannot_run_here_voids_the_profile():
    def refuse(choice):
        raise ArgumentError(f"no room for {choice.algorithm}")

    save_profile(KEY, [Choice(**CHOICE)])
    with pytest.warns(UserWarning, match="no room for one-shot@4x128"):
        assert load_profile(KEY, refuse) is None
