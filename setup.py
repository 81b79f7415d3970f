"""Builds the C extensions. All else is in setup.cfg."""

import hashlib
import os
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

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
        folder = Path("build", "objects", hashlib.sha256(key.encode()).hexdigest()[:16])
        (target,) = self.compiler.object_filenames([str(source)], output_dir=str(folder))
        if not Path(target).exists():
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            self.compiler.compile(
                [str(source)],
                output_dir=str(folder),
                include_dirs=[numpy.get_include(), str(native["SHARED_HEADERS"])],
                extra_postargs=list(native["FLAGS"]),
            )
        return target


setup(
    packages=[*find_packages(include=["collectives", "collectives.*"]), *find_packages("runtime")],
    ext_modules=[
        Extension(native["module_name"](name), list(map(str, native["sources"](name))))
        for name in native["FOLDERS"]
    ],
    cmdclass={"build_ext": BuildWhatChanged},
)
