"""Our CUDA sources, compiled on demand with NVRTC. This needs no GPU."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from collectives_runtime.algorithms.catalog import MAX_THREADS
from collectives_runtime.errors import CollectiveError
from collectives_runtime.jit.cache import cached
from collectives_runtime.ops.epilogues import Epilogue
from collectives_runtime.ops.numerics import simplest_form

from .abi import CONSTANTS
from .epilogue_source import epilogue_macros, type_name

SOURCES = Path(__file__).with_name("sources")
#: The first architecture on which a kernel can be launched while the one before it drains.
HOPPER = 90


class TokenShape(NamedTuple):
    """What the kernels of expert dispatch and combine are compiled for."""

    top_k: int
    experts_per_rank: int
    row_bytes: int
    scale_bytes: int
    #: Whether its rows are whole packets, and all its arrays are aligned.
    is_whole: bool
    #: Whether the grid has a thread for each packet that could be pushed.
    sweeps_once: bool
    posts: bool

    @property
    def macros(self) -> dict[str, int]:
        return {f"TOKEN_{name.upper()}": int(value) for name, value in self._asdict().items()}


@dataclass(frozen=True)
class KernelVariant:
    """sources/`name`.cu, with the macros that specialise it."""

    name: str
    ranks: int = 1
    element: str = "u8"
    operator: str = "SUM"
    #: The type to which sums of tokens are rounded.
    result: str = "float"
    scatter: bool = False
    checked: bool = True
    #: Whether it takes the members of a bucket.
    listed: bool = False
    #: Of a ragged call: the slices for each peer, and the types of its four index arrays.
    per_peer: int = 1
    indices: tuple[str, ...] = ("i64",) * 4
    #: The only one that it serves, or -1 for any.
    position: int = -1
    #: Whether its results would not stay in the L2 cache anyway, and whether its input would not.
    streams: bool = False
    streams_input: bool = False
    #: Whether 16 bytes reach a peer whole. Pushes run only where they do.
    peer_atomics: bool = True
    #: In a block. Fewer may each have more registers.
    most_threads: int = MAX_THREADS
    epilogue: Epilogue | None = None
    #: Whether the threads that share one of its rows lie in several blocks.
    spans_blocks: bool = False
    token: TokenShape | None = None

    @classmethod
    def reducing(cls, name: str, dtype: np.dtype, op: str, **options: Any) -> "KernelVariant":
        dtype, op = simplest_form(dtype, op)
        return cls(name, element=type_name(dtype), operator=op.upper(), **options)

    @property
    def macros(self) -> list[str]:
        own = {
            "RANKS": self.ranks,
            "POSITION": self.position,
            "MOST_THREADS": self.most_threads,
            "STREAMS": int(self.streams),
            "STREAMS_INPUT": int(self.streams_input),
            "PEER_ATOMICS": int(self.peer_atomics),
            "ELEMENT": self.element,
            "OPERATOR": self.operator,
            "RESULT": self.result,
            "SCATTER": int(self.scatter),
            "CHECKED": int(self.checked),
            "LISTED": int(self.listed),
            "PER_PEER": self.per_peer,
            **{f"INDEX_{column}": kind for column, kind in enumerate(self.indices)},
            "FUSED": int(bool(self.epilogue)),
            "SPANS_BLOCKS": int(self.spans_blocks),
            **(epilogue_macros(self.epilogue) if self.epilogue else {"TEAM": 1}),
            **(self.token.macros if self.token else {}),
        }
        return [f"-D{name}={value}" for name, value in {**CONSTANTS, **own}.items()]


def compile_module(module: KernelVariant, architecture: int) -> bytes:
    """The cubin for compute capability `architecture`, such as 90."""
    from cuda.bindings import nvrtc

    options = [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--fmad=false",
        *module.macros,
    ]
    files = {**_headers(), "": (SOURCES / f"{module.name}.cu").read_bytes()}
    key: list[str | bytes] = [str(nvrtc.nvrtcVersion()[1:]), *options, *files.values()]
    return cached(f"{module.name}.cubin", key, lambda: _compile(module, files[""], options))


def compile_ahead(modules: Iterable[KernelVariant], architecture: int) -> None:
    """Into the cache, side by side and in the background. `compile_module` reports any failure."""
    pool = ThreadPoolExecutor(thread_name_prefix="collectives-nvrtc")
    for module in modules:
        pool.submit(compile_module, module, architecture)
    pool.shutdown(wait=False)


@functools.cache
def _headers() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}


def _compile(module: KernelVariant, source: bytes, options: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    def fetch(get_size: Any, get: Any) -> bytes:
        content = bytearray(get_size(program)[1])
        get(program, content)
        return bytes(content)

    headers = _headers()
    names = [name.encode() for name in headers]
    _, program = nvrtc.nvrtcCreateProgram(
        source, f"{module.name}.cu".encode(), len(names), list(headers.values()), names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
            raise CollectiveError(
                f"NVRTC (12.4 or later is needed) cannot compile {module}:\n{log}"
            )
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
