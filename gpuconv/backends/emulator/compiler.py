"""Compiles the emulator's runtime and kernels for the host, on demand, into a cache keyed by content."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock

from gpuconv.plan.structs import CSRC, KERNELS
from gpuconv.toolchain.includes import source_digest

EMULATOR = CSRC / "emulator"
_INCLUDES = (EMULATOR / "include", KERNELS)  # in this order, so that the emulator's ptx/ hides the real one
_FLAGS = ("-std=c++20", "-march=native", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-w")
# The sanitizer's instrumentation reports raw-pointer accesses; the runtime supplies its hooks.
_KERNEL_FLAGS = (
    "-O1", "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "-fvisibility-inlines-hidden",
    "-fno-tree-sra", "-fno-gnu-unique", "-fno-plt", "-gdwarf-4", "-g1", f"-ffile-prefix-map={CSRC}/=",
)  # fmt: skip


class CompileError(RuntimeError):
    """The compiler is missing, or it refused the source."""


def cache_directory() -> Path:
    return Path(os.environ.get("GPUCONV_CACHE_DIR") or Path.home() / ".cache" / "gpuconv")


def _run(*arguments: str | Path) -> str:
    name = os.environ.get("CXX", "g++")
    compiler = shutil.which(name)
    if compiler is None:
        raise CompileError(f"the emulator needs g++ 12 or newer, and {name!r} was not found; install it, or set CXX")
    result = subprocess.run([compiler, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(f"{name} could not compile for the emulator:\n{result.stderr}")
    return result.stdout


@cache
def _host() -> str:
    """The predefined macros name the compiler's version and this processor's instruction sets."""
    return "".join(sorted(_run(*_FLAGS, "-dM", "-E", "-xc++", os.devnull).splitlines()))


def _entry(*content: str) -> Path:
    directory = cache_directory() / "emulator"
    directory.mkdir(parents=True, exist_ok=True)
    return directory / f"{hashlib.sha256(''.join((_host(), *content)).encode()).hexdigest()[:24]}.so"


@cache
def runtime_library() -> Path:
    files = sorted([*EMULATOR.glob("*.cpp"), *EMULATOR.glob("*.h"), *EMULATOR.glob("include/*.h")])
    flags = (*_FLAGS, "-O3", "-fno-semantic-interposition", "-shared")
    library = _entry(*flags, *(file.read_text() for file in files))
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            _run(*flags, f"-I{_INCLUDES[0]}", *(file for file in files if file.suffix == ".cpp"), "-o", partial)
            partial.replace(library)
    return library


def kernel_library(source: str, name: str, includes: Sequence[Path] = ()) -> Path:
    """A library whose `entry` runs one thread of the kernel `name`."""
    unit = (
        f'#include "cuda_builtins.h"\n{source}\n'
        f'extern "C" void entry(const char* arguments) {{ emulator::invoke({name}, arguments); }}\n'
    )
    directories, runtime = (*_INCLUDES, *includes), runtime_library()
    flags = (*_FLAGS, *_KERNEL_FLAGS)
    library = _entry(*(flag for flag in flags if str(CSRC) not in flag), runtime.name, source_digest(unit, directories))
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            # From a file: reading standard input, the compiler would look for headers in the working directory first.
            text, compiled, linked = (Path(folder, f"kernel.{suffix}") for suffix in ("cpp", "o", "so"))
            text.write_text(unit)
            _run(*flags, *(f"-I{path}" for path in directories), "-c", text, "-o", compiled)
            _run("-shared", "-Wl,-Bsymbolic,-z,defs", compiled, runtime, "-o", linked)
            linked.replace(library)
    return library
