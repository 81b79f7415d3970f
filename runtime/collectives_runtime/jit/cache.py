"""Files that are private to the user, and safe to write while other ranks do the same."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

#: Every file ends with the SHA-256 of the rest, which loaders of shared libraries ignore.
_CHECKSUM_BYTES = 32
#: After this a rank takes the one that is compiling for stuck, and compiles too.
_LOCK_SECONDS = 30


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part. The mode is 0600."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    wanted = Path(os.environ.get("COLLECTIVES_CACHE_DIR") or Path(base, "collectives")).absolute()
    if not _private(wanted).is_dir():  # the user cleared the cache during the run
        _private.cache_clear()
    return _private(wanted)


def cached(name: str, key_parts: Iterable[str | bytes], build: Callable[[], bytes]) -> bytes:
    """`build()`'s result. `key_parts` must hold all that it depends on.

    One rank of a host builds while the others wait. A damaged file is built again."""
    return _read_or_build(_path(name, key_parts), build)


def cached_file(name: str, key_parts: Iterable[str | bytes], build: Callable[[], bytes]) -> Path:
    """The same for a shared library, which must be loaded from a file."""
    _read_or_build(path := _path(name, key_parts), build)
    return path


def _path(name: str, key_parts: Iterable[str | bytes]) -> Path:
    digest = hashlib.sha256(repr(list(key_parts)).encode()).hexdigest()[:32]
    return cache_directory() / f"{Path(name).stem}-{digest}{Path(name).suffix}"


def _read_or_build(path: Path, build: Callable[[], bytes]) -> bytes:
    if (content := _read(path)) is None:
        with _one_at_a_time(path):
            if (content := _read(path)) is None:
                content = build()
                # On NFS, replacing a file takes it from under the hosts that have it mapped.
                if _read(path) is None:
                    _write(path, content)
    return content


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def _write(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content + hashlib.sha256(content).digest())
    except OSError as error:
        _warn_of(path.parent, error.strerror)


@contextlib.contextmanager
def _one_at_a_time(path: Path) -> Iterator[None]:
    """On this host, since locks between hosts are slow or absent. It only saves work, so where no
    lock can be had, everyone goes ahead."""
    import filelock  # slow to import, and a warm cache never needs it

    name = path.with_name(f".{path.name}.{socket.gethostname()}.lock")
    lock = filelock.FileLock(name, timeout=_LOCK_SECONDS)
    with contextlib.suppress(OSError, NotImplementedError):
        lock.acquire(poll_interval=0.01)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            name.unlink()
        lock.release()


def _warn_of(directory: Path, problem: object) -> None:
    warnings.warn(
        f"cannot keep compiled kernels in {directory} ({problem}), so each run compiles them "
        "again; set COLLECTIVES_CACHE_DIR to a folder of your own",
        stacklevel=1,
    )


@functools.cache
def _private(directory: Path) -> Path:
    """We run the code in this folder, so nobody else may be able to write to it."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o022:
            raise PermissionError("other users can write to it")
        if not os.access(directory, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        _warn_of(directory, error)
        directory = Path(tempfile.mkdtemp(prefix="collectives-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
