"""Runs the real CUDA sources on CPU threads, with the runtime's own packed arguments."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from collectives_runtime.cache import cached_file
from collectives_runtime.cuda.compiler import SOURCES

PRIMITIVES = Path(__file__).parents[1] / "runtime/cuda/emulator/primitives.cuh"
FLAGS = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-w"]


@functools.cache
def load(module, kernel=None, edit=None):
    """`launch(blocks, threads, *ctypes arguments)`. `edit` is (file, old text, new text)."""
    files = {path.name: path.read_text() for path in sorted(SOURCES.iterdir())}
    files = {n: text for n, text in files.items() if n.endswith(".cuh") or n == f"{module.name}.cu"}
    files["primitives.cuh"] = PRIMITIVES.read_text()
    if edit:
        name, old, new = edit
        assert files[name].count(old) == 1, f"{name} no longer holds {old!r} once"
        files[name] = files[name].replace(old, new)
    files["main.cpp"] = f"""
        #include "primitives.cuh"
        #include "{module.name}.cu"
        extern "C" void launch(u32 blocks, u32 threads, void** arguments) {{
          run_grid(&::{kernel or module.name}, blocks, threads, arguments);
        }}"""

    def build():
        with tempfile.TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            command = ["c++", *FLAGS, *module.macros, "-pthread", "main.cpp", "-o", "main.so"]
            subprocess.run(command, cwd=folder, check=True)
            return Path(folder, "main.so").read_bytes()

    library = ctypes.CDLL(
        cached_file("emulated.so", [*FLAGS, *module.macros, *files.values()], build)
    )

    def launch(blocks, threads, *arguments):
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        library.launch(blocks, threads, pointers)

    return launch
