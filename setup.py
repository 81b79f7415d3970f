"""Builds the C extensions. All else is in setup.cfg."""

import hashlib
import os
import runpy
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit("error: collectives runs only on Linux")
native = runpy.run_path("runtime/collectives_runtime/extensions.py")


class BuildWhatChanged(build_ext):
    """Goes by the files' contents, because git and tar set their times as they please."""

    def build_extension(self, extension: Extension) -> None:
        sources = list(map(Path, extension.sources))
        stamp = f"-Wl,-soname,{native['digest'](sources)}"
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(self.compiled, sources))
        self.force = self.compiler.force = True
        library = self.get_ext_fullpath(extension.name)
        self.compiler.link_shared_object(objects, library, extra_postargs=[stamp])

    def copy_file(self, source: str, target: str, **_: object) -> None:
        """So that a process which starts meanwhile never loads half a library."""
        os.replace(shutil.copy(source, f"{target}.{os.getpid()}.so"), target)

    def compiled(self, source: Path) -> str:
        key = repr([native["digest"]([source]), self.compiler.compiler_so, sys.version])
        # Not in `build_temp`, which pip makes anew for each editable install.
        target = Path("build", "objects", f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.o")
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # A build that is killed, or runs beside another, must leave no half of an object.
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                headers = [numpy.get_include(), str(native["SHARED_HEADERS"])]
                (made,) = self.compiler.compile(
                    [str(source)], folder, None, headers, extra_postargs=list(native["FLAGS"])
                )
                os.replace(made, target)
        return str(target)


setup(
    packages=[*find_packages(include=["collectives", "collectives.*"]), *find_packages("runtime")],
    ext_modules=[
        Extension(native["module_name"](name), list(map(str, native["sources"](name))))
        for name in native["FOLDERS"]
    ],
    cmdclass={"build_ext": BuildWhatChanged},
)
