"""Where ranks keep their records, and for how long."""

import contextlib
import fcntl
import os
import stat
import tempfile
from pathlib import Path

from .record_layout import SUFFIX

FOLDER_VARIABLE = "COLLECTIVES_RECORD_DIR"
#: In the default folder.
DEAD_JOBS_KEPT = 5
_CLEAN = f".clean{SUFFIX}"
#: Once a file has its blocks on one of these, no write to its mapping can fail. Elsewhere a full
#: disk would end the process, or other hosts would not see what it writes.
_SAFE_TO_MAP = {"tmpfs", "ext2", "ext3", "ext4", "xfs", "overlay"}


def chosen_folder() -> Path | None:
    return Path(name).absolute() if (name := os.environ.get(FOLDER_VARIABLE)) else None


def temporary_folder() -> Path:
    """Not `tempfile`'s, which passes over a disk that has filled up since a job has started."""
    names = *filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp", "/var/tmp"
    usable = (
        name
        for name in names
        if os.access(f"{name}/", os.W_OK) or os.path.isdir(f"{name}/{_prefix()}")
    )
    return Path(next(usable, "/tmp")).absolute()


def default_folders() -> list[Path]:
    """Those that are this user's alone. There is one, unless another user has taken its name."""
    return sorted(filter(_is_private, temporary_folder().glob(f"{_prefix()}*")))


def make_default_folder() -> Path:
    usual = temporary_folder() / _prefix()
    with contextlib.suppress(FileExistsError):
        usual.mkdir(0o700)
    if _is_private(usual):
        return usual
    if others := default_folders():
        return others[0]
    return Path(tempfile.mkdtemp(prefix=f"{usual.name}-", dir=usual.parent))


def _prefix() -> str:
    return f"collectives-records-{os.getuid()}"


def _is_private(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        found = folder.lstat()
        is_own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
        return is_own and not found.st_mode & 0o77
    return False


def file_name(job: str, rank: int) -> str:
    """With the pid, as another process may take a dead rank's place."""
    return f"{job}-rank{rank}.{os.getpid()}{SUFFIX}"


def create(path: Path, nbytes: int) -> int:
    """The descriptor of a new file with all its blocks. It is locked."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    lock(descriptor)
    try:
        os.posix_fallocate(descriptor, 0, nbytes)
    except OSError as error:
        os.close(descriptor)
        path.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    return descriptor


def lock(descriptor: int) -> None:
    """Until this process ends, or closes any descriptor of the file."""
    with contextlib.suppress(OSError):  # not every file system has locks
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(descriptor: int) -> bool:
    """By another process."""
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def is_safe_to_map(descriptor: int) -> bool:
    with contextlib.suppress(OSError, IndexError, StopIteration):
        facts = Path(f"/proc/self/fdinfo/{descriptor}").read_text()
        mount = facts.split("mnt_id:")[1].split()[0]
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        line = next(line for line in mounts if line.startswith(f"{mount} "))
        return line.partition(" - ")[2].split()[0] in _SAFE_TO_MAP
    return False


def remove_with_the_last(path: Path, job: str) -> None:
    """For a rank that exits cleanly. Its job may yet die, perhaps for want of that very rank."""
    path.rename(path.with_suffix(_CLEAN))
    paths = list(path.parent.glob(f"{job}-*{SUFFIX}"))
    if all(each.name.endswith(_CLEAN) for each in paths):
        for each in paths:
            each.unlink(missing_ok=True)


def remove_old_jobs(folder: Path, but: str) -> None:
    """All but the latest few that are dead. A job's name starts with its date."""
    jobs: dict[str, list[Path]] = {}
    for path in folder.glob(f"*{SUFFIX}"):
        jobs.setdefault(path.name.rpartition("-")[0], []).append(path)
    dead = [job for job in sorted(jobs) if job != but and not any(map(_is_in_use, jobs[job]))]
    for job in dead[:-DEAD_JOBS_KEPT]:
        for path in jobs[job]:
            path.unlink(missing_ok=True)


def _is_in_use(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return is_locked(file.fileno())
    return False
