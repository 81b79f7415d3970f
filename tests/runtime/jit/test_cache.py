import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from collectives_runtime.jit import cache
from collectives_runtime.jit.cache import cached, cached_file, write_atomically
from tests.support.jobs import run_python


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLECTIVES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_file_is_built_once_and_kept_private(directory):
    path = cached_file("kernel.cubin", ["source"], lambda: b"first")
    assert cached("kernel.cubin", ["source"], lambda: b"second") == b"first"
    assert (path.parent, path.suffix) == (directory, ".cubin")
    assert [p.stat().st_mode & 0o777 for p in (directory, path)] == [0o700, 0o600]


def test_different_keys_never_share_a_file():
    keys = [["ab", "c"], ["a", "bc"], ["abc"], [b"abc"], ["abc", ""]]
    assert len({cached_file("k", key, bytes) for key in keys}) == len(keys)


def test_one_of_several_processes_builds(directory, tmp_path):
    source = f"""
        import os, time
        from concurrent.futures import ProcessPoolExecutor
        from collectives_runtime.jit.cache import cached

        def build():
            with open("{tmp_path}/builds", "a") as log:
                log.write("x")
            time.sleep(0.5)
            return str(os.getpid()).encode()

        def get(_):
            return cached("k", [], build)

        with ProcessPoolExecutor(4) as pool:
            assert len(set(pool.map(get, range(4)))) == 1
    """
    run_python(source).check()
    assert ((tmp_path / "builds").read_text(), len(list(directory.iterdir()))) == ("x", 1)


def test_a_stuck_builder_is_overtaken_and_leaves_the_file_that_others_use(directory, monkeypatch):
    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.05)
    inodes = []

    def overtaken():
        with ThreadPoolExecutor(1) as pool:
            inodes.append(
                pool.submit(cached_file, "k", [], lambda: b"first").result().stat().st_ino
            )
        return b"second"

    path = cached_file("k", [], overtaken)
    assert (cached("k", [], bytes), [path.stat().st_ino]) == (b"first", inodes)
    assert list(directory.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"",
        lambda old: old[:-1],
        lambda old: old[:100],
        lambda old: b"?" + old[1:],
        lambda old: bytes(len(old)),
    ],
)
def test_a_damaged_file_is_built_again(damage):
    content = b"code" * 100
    path = cached_file("k", [], lambda: content)
    path.write_bytes(damage(path.read_bytes()))
    assert cached("k", [], lambda: content) == content == cached("k", [], bytes)


@pytest.mark.parametrize("lacking", ["fcntl.flock", "os.fsync"])
def test_a_disk_without_locks_or_space_stops_nobody(monkeypatch, recwarn, lacking):
    def refuse(*_):
        raise OSError(errno.ENOLCK if "lock" in lacking else errno.ENOSPC, "refused")

    monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.05)
    monkeypatch.setattr(lacking, refuse)
    assert cached("k", [], lambda: b"built") == b"built"
    assert any("each run compiles" in str(w.message) for w in recwarn) == ("sync" in lacking)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, b"old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_the_cache_may_be_cleared_during_a_run(directory):
    cached_file("k", [], lambda: b"first")
    shutil.rmtree(directory)
    assert cached("k", [], lambda: b"second") == b"second"


def test_a_relative_folder_gives_paths_that_outlive_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLLECTIVES_CACHE_DIR", "relative")
    assert cached_file("k", [], bytes).parent == tmp_path / "relative"


def test_a_folder_that_others_can_write_to_is_not_read(directory, tmp_path, monkeypatch):
    name = cached_file("k", [], lambda: b"theirs").name
    open_to_all = shutil.copytree(directory, tmp_path / "open")
    open_to_all.chmod(0o777)
    monkeypatch.setenv("COLLECTIVES_CACHE_DIR", str(open_to_all))
    with pytest.warns(UserWarning, match="other users.*COLLECTIVES_CACHE_DIR"):
        path = cached_file("k", [], lambda: b"ours")
    assert (path.name, path.read_bytes()[:4]) == (name, b"ours")


def test_a_folder_that_cannot_be_made_costs_only_a_warning(directory):
    directory.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="each run compiles"):
        assert cached("k", [], lambda: b"built") == b"built"
