"""Builds gpuconv._C. The metadata is in pyproject.toml, and the build itself in gpuconv/toolchain/build.py."""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # Only now, so that reading the metadata needs none of the build's tools.
        sys.path.insert(0, str(ROOT))
        from gpuconv.plan.table import VARIANTS
        from gpuconv.toolchain import build, targets

        try:
            wanted = targets.requested()
            # Not in setuptools' temporary folder, so that the next build starts from this one.
            library = build.build(VARIANTS.values(), wanted, ROOT / "build" / "-".join(map(str, wanted)))
        except (build.BuildError, FileNotFoundError, ValueError) as error:
            raise CompileError(str(error)) from error
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, destination)


# CuPy and the emulator compile kernels on first use, and work without the extension.
without_extension = os.environ.get("GPUCONV_NO_EXTENSION") == "1"
setup(
    license="Apache-2.0",  # Here, as no way of writing it in pyproject.toml suits setuptools both before and after 77.
    ext_modules=[] if without_extension else [Extension("gpuconv._C", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
