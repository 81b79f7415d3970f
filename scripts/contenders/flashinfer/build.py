"""Compiling the shims against the installed FlashInfer's sources. This needs no GPU."""

import importlib.util
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from collectives_runtime.errors import ArgumentError
from collectives_runtime.jit.cache import cached_file

from .compilers import CompilerFailure, run_compiler

_ELEMENTS = {"float16": "half", "bfloat16": "__nv_bfloat16", "float32": "float"}
_NORMS_SHIM, _EXPERTS_SHIM = (
    Path(__file__).with_name(f"{n}_shim.cu") for n in ("norms", "experts")
)
_INTERNAL = "data/csrc/nv_internal"
_EXPERTS_SOURCE = f"{_INTERNAL}/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"
HEADER = "data/include/flashinfer/comm/trtllm_allreduce_fusion.cuh"
_KNOWN_RELEASE = "0.7.8"
# It optimises as FlashInfer's own build does.
_FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-use_fast_math", "--expt-relaxed-constexpr")
_LIBRARY_FLAGS = ("-shared", "-Xcompiler=-fPIC,-fvisibility=hidden")
_COMPILER_SECONDS = 600
#: A pattern, what replaces it, and how often it must occur.
_EDITS = (
    # Every wait gets a bound.
    (
        r"while \((!done|ld_flag\(.*|.*volatile.*)\) \{",
        r"for (shim::SpinBound bound; \1; bound.count()) {",
        4,
    ),
    # Its heuristics see the rank's share of the GPU.
    (r"= get_sm_count\(\);", "= get_sm_count() / shim::ranks_per_gpu;", 1),
    (
        r"std::min\(sm_count,",
        "std::min(shim::most_blocks(sm_count, block_size, registers_per_thread, "
        "oneshot && !params.trigger_completion_at_end),",
        1,
    ),
    # It logs nothing, and the logging library is slow to compile.
    (r'#include "\.\./logging\.h"', "", 1),
)


def build_norms_shim(dtype: str, ranks: int, architecture: int) -> Path:
    """Return the shared library for a compute capability such as 90, or raise ArgumentError."""
    header = _installed(HEADER)
    text = _edited(header)
    flags = [*_FLAGS, *_LIBRARY_FLAGS, f"-arch=sm_{architecture}"]
    flags += [f"-DELEMENT={_ELEMENTS[dtype]}", f"-DRANKS={ranks}"]
    sources = [_NORMS_SHIM.read_text(), text, *_included(text, header.parent).values()]

    def inputs(folder: str) -> list[str | Path]:
        # One level down, or its includes of "../" would be sought where anyone can write.
        copy = Path(folder, "comm", header.name)
        copy.parent.mkdir()
        copy.write_text(text)
        return [f"-I{copy.parent}", f"-I{header.parent}", _NORMS_SHIM]

    return _cached_library(flags, sources, inputs)


def build_experts_shim(architecture: int) -> Path:
    """The same. It includes FlashInfer's source as it is, and takes about two minutes."""
    source, internal, data = map(_installed, (_EXPERTS_SOURCE, _INTERNAL, "data"))
    target = f"-arch=sm_{architecture}a"
    flags = [*_FLAGS, *_LIBRARY_FLAGS, target, "-DENABLE_BF16", "-DENABLE_FP8"]
    folders = internal, internal / "include", data / "include", data / "cutlass/include"
    helpers = [internal / f"cpp/common/{n}.cpp" for n in ("tllmException", "stringUtils", "logger")]
    inputs = [*(f"-I{folder}" for folder in folders), _EXPERTS_SHIM, *helpers]
    sources = [path.read_text() for path in (_EXPERTS_SHIM, source, source.with_suffix(".h"))]
    return _cached_library(flags, sources, lambda folder: inputs)


def _cached_library(
    flags: Sequence[str], sources: Sequence[str], inputs: Callable[[str], Sequence[str | Path]]
) -> Path:
    """`inputs` gives the compiler's other arguments, and may use a temporary folder."""

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            _nvcc(*flags, *inputs(folder), "-o", library := Path(folder, "shim.so"))
            return library.read_bytes()

    release = re.findall(r"release [\d.]+", _nvcc("--version"))
    return cached_file(
        "flashinfer_shim.so", [platform.machine(), *release, *flags, *sources], build
    )


def _installed(name: str) -> Path:
    """Importing the package would load PyTorch, and much else that the shims do not need."""
    spec = importlib.util.find_spec("flashinfer")
    if spec is None or not spec.submodule_search_locations:
        raise ArgumentError(f"FlashInfer is not installed; {_way_out()}")
    path = Path(next(iter(spec.submodule_search_locations)), name)
    if not path.exists():
        raise ArgumentError(f"this FlashInfer has no {name}; {_way_out()}")
    return path


def _edited(header: Path) -> str:
    text = header.read_text()
    for pattern, replacement, expected in _EDITS:
        text, count = re.subn(pattern, replacement, text)
        if count != expected:
            raise ArgumentError(
                f"this FlashInfer's {header.name} differs where its waits and grids must be "
                f"bounded; {_way_out()}"
            )
    return text


def _included(text: str, folder: Path) -> dict[Path, str]:
    """Return the package's headers that `text` includes, directly or not."""
    found: dict[Path, str] = {}
    pending = [(text, folder)]
    while pending:
        text, folder = pending.pop()
        for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
            if (path := (folder / name).resolve()) not in found and path.is_file():
                found[path] = path.read_text()
                pending.append((found[path], path.parent))
    return found


def _nvcc(*arguments: str | Path) -> str:
    if not shutil.which("nvcc"):
        raise ArgumentError("FlashInfer needs nvcc on PATH")
    try:
        return run_compiler(["nvcc", *arguments], _COMPILER_SECONDS)
    except CompilerFailure as problem:
        raise ArgumentError(f"nvcc cannot compile FlashInfer ({problem}); {_way_out()}") from None


def _way_out() -> str:
    return f"`pip install flashinfer-python=={_KNOWN_RELEASE}` gives a release that works"
