"""Compiles kernels with CuPy's NVRTC, into a cache keyed by content. It needs no GPU.

`RawKernel(source)` would flush denormals to zero, could not ask for sm_90a, and would miss an edit to a header.
"""

import hashlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory
from cupy.cuda import nvrtc

from gpuconv.backends.emulator.compiler import CompileError, cache_directory
from gpuconv.plan.structs import KERNELS
from gpuconv.toolchain.includes import source_digest

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space")


def cuda_headers() -> list[Path]:
    """Where cuda_fp16.h and its like are, if anywhere. Only prototypes may include them."""
    return [Path(folder) for folder in [find_nvidia_header_directory("cudart")] if folder]


def _compile(source: str, options: Sequence[str], to_ptx: bool) -> bytes:
    # NVRTC looks for headers beside the program first. Under a bare name, that would be the current directory.
    program = nvrtc.createProgram(source, str(KERNELS / "kernel.cu"), (), ())
    try:
        nvrtc.compileProgram(program, options)
        # CuPy takes the last byte for a string's terminator and drops it, which would leave the ELF file incomplete.
        return bytes(nvrtc.getPTX(program) if to_ptx else nvrtc.getCUBIN(program) + b"\0")
    except nvrtc.NVRTCError as error:
        raise CompileError(f"NVRTC could not compile:\n{nvrtc.getProgramLog(program) or error}") from None
    finally:
        nvrtc.destroyProgram(program)


def compiled(source: str, arch: str, includes: Sequence[Path] = ()) -> Path:
    """A cubin for an `arch` such as sm_90a, or PTX for one such as compute_90a."""
    directories, options = (KERNELS, *includes), (*_OPTIONS, f"--gpu-architecture={arch}")
    to_ptx = arch.startswith("compute")
    key = hashlib.sha256(repr((nvrtc.getVersion(), options, source_digest(source, directories))).encode())
    binary = cache_directory() / "nvrtc" / f"{key.hexdigest()[:24]}.{'ptx' if to_ptx else 'cubin'}"
    if not binary.exists():
        code = _compile(source, (*options, *(f"--include-path={path}" for path in directories)), to_ptx)
        binary.parent.mkdir(parents=True, exist_ok=True)
        # Another process must never see half of the file.
        with tempfile.TemporaryDirectory(dir=binary.parent) as folder:
            partial = Path(folder, binary.name)
            partial.write_bytes(code)
            partial.replace(binary)
    return binary
