"""The C extensions: what they are made of, and loading them. The build runs this file alone."""

import hashlib
import importlib
import platform
import re
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).parent
#: By name, the folder that holds each one's C files, and the module once it is built.
FOLDERS = {
    "timing": "faults/native",
    "dispatcher": "execution/native",
    "shared_memory_kernels": "backends/host/native",
    "cuda_runtime": "backends/cuda/native",
}
#: For launcher.h and record.h, which tie the back ends to the dispatcher and the recorder.
SHARED_HEADERS = _ROOT / FOLDERS["dispatcher"]
FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-ftree-vectorize", "-fvisibility=hidden"),
    *("-fpeel-loops", "-fno-builtin"),  # or GCC moves each tile through the stack with memcpy
    "-ffp-contract=off",  # a fused multiply-add would round differently from the contract
    "-fno-trapping-math",  # lets comparisons of floats vectorise, and changes no result
    *(["-mprfchw"] if platform.machine() == "x86_64" else []),  # older processors ignore it
)


def module_name(name: str) -> str:
    return ".".join(["collectives_runtime", *FOLDERS[name].split("/"), name])


def sources(name: str) -> list[Path]:
    """A wheel has none."""
    return sorted((_ROOT / FOLDERS[name]).glob("*.c"))


def digest(files: list[Path]) -> str:
    """Of the flags, these files, and all our headers that they include."""
    files, total = list(files), hashlib.sha256(repr(FLAGS).encode())
    for file in files:
        total.update(text := file.read_bytes())
        for name in map(bytes.decode, re.findall(rb'#include "(.+)"', text)):
            header = file.with_name(name)
            if (header := header if header.exists() else SHARED_HEADERS / name) not in files:
                files.append(header)
    return total.hexdigest()[:32]


def is_built(name: str) -> bool:
    """From the sources as they are now. The build writes their digest into the library."""
    library = _ROOT / FOLDERS[name] / f"{name}{EXTENSION_SUFFIXES[0]}"
    files = sources(name)
    return library.exists() and (not files or digest(files).encode() in library.read_bytes())


def load(name: str) -> ModuleType:
    """Old C under new Python could do anything, so in a checkout that is refused."""
    if not is_built(name):
        build = _ROOT.parents[1] / "scripts" / "build"
        remedy = f"run {build}" if build.exists() else "install collectives-runtime again"
        raise ImportError(f"our {name} is out of date, or not built for this Python; {remedy}")
    return importlib.import_module(module_name(name))
