"""Tuning profiles: what `collectives tune` measured, stored by the topology that it holds for."""

import glob
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from collectives_runtime.arguments import as_int
from collectives_runtime.jit.cache import write_atomically
from collectives_runtime.ops.specs import spec_of
from collectives_runtime.stored_json import parse_document

from .catalog import parse_algorithm

FORMAT = 1


@dataclass(frozen=True)
class Choice:
    """Use `algorithm` for inputs of up to `max_bytes` on each rank."""

    collective: str
    max_bytes: int
    algorithm: str

    def __post_init__(self) -> None:
        spec = spec_of(self.collective)
        object.__setattr__(self, "max_bytes", as_int(self.max_bytes, "max_bytes", minimum=0))
        kernel = parse_algorithm(self.algorithm, spec).kernel
        if kernel and not kernel.is_checked:
            raise ValueError("a profile cannot switch the mismatch check off")


@dataclass(frozen=True)
class Profile:
    choices: tuple[Choice, ...]

    def algorithm_for(self, collective: str, nbytes: int) -> str:
        """The tightest choice that covers `nbytes`; "auto" beyond what was measured."""
        covering = [c for c in self.choices if c.collective == collective and nbytes <= c.max_bytes]
        return min(covering, key=lambda c: c.max_bytes).algorithm if covering else "auto"


def profile_path(key: str) -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    directory = os.environ.get("COLLECTIVES_PROFILE_DIR") or Path(base, "collectives", "profiles")
    return Path(directory, re.sub(r"[^A-Za-z0-9]+", "-", key).strip("-") + ".json")


def save_profile(key: str, choices: Iterable[Choice]) -> Path:
    path = profile_path(key)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    document = {"format": FORMAT, "key": key, "choices": [asdict(choice) for choice in choices]}
    write_atomically(path, json.dumps(document, indent=1).encode() + b"\n")
    return path


def read_profiles() -> dict[str, bytes | OSError]:
    """Each saved file by name, or why it cannot be read."""
    files: dict[str, bytes | OSError] = {}
    for name in glob.glob("*.json", root_dir=(directory := profile_path("any").parent)):
        try:
            files[name] = (directory / name).read_bytes()
        except OSError as error:
            files[name] = error
    return files


def load_profile(
    key: str,
    check: Callable[[Choice], object] = id,
    files: Mapping[str, bytes | OSError] | None = None,
    *,
    warns: bool = True,
) -> Profile | None:
    """The profile for `key`, if a sound one exists. `check` raises for a choice that cannot run."""
    path = profile_path(key)
    content = (read_profiles() if files is None else files).get(path.name)
    if content is None:
        return None
    try:
        if isinstance(content, OSError):
            raise OSError(str(content))
        document = parse_document(content, FORMAT)
        if document["key"] != key:
            raise ValueError(f"it was measured on {document['key']!r}, not {key!r}")
        choices = _read_choices(document["choices"])
        for choice in choices:
            check(choice)
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        if warns:
            warnings.warn(
                f"ignoring the tuning profile {path}: {cause}; run `collectives tune` again",
                stacklevel=1,
            )
        return None
    return Profile(choices)


def _read_choices(entries: object) -> tuple[Choice, ...]:
    names = [field.name for field in fields(Choice)]
    if not isinstance(entries, list):
        raise ValueError("its choices are not a list")
    for number, entry in enumerate(entries, start=1):
        if not isinstance(entry, dict) or entry.keys() != set(names):
            raise ValueError(f"choice {number} is not an object of just {', '.join(names)}")
    return tuple(Choice(**entry) for entry in entries)
