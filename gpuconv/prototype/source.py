"""An author's .cu file: the kernel that it declares, and the text that the compilers get."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpuconv.plan.types import CPP_TYPES

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_BOUNDS = re.compile(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)")
_KERNEL = re.compile(r"__global__\s+(?:void\s+)?(\w+)\s*\(([^)]*)\)")
_QUALIFIER = re.compile(r"\b(const|volatile|__restrict__|__restrict|__grid_constant__)\b|\bgpuconv::")
_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__align__\([^)]*\)\s+)?__shared__\s+(?:__align__\([^)]*\)\s+)?([^;\[]+?)\s*\b(\w+)\s*(\[\][^;]*);"
)


class Parameter(NamedTuple):
    name: str
    type: str  # of the value, or of what it points to
    is_pointer: bool


class Signature(NamedTuple):
    name: str
    parameters: tuple[Parameter, ...]


def _parameter(path: Path, text: str) -> Parameter:
    match = re.fullmatch(r"([\w:\s]+?)\s*(\*|\s)\s*(\w+)", _QUALIFIER.sub(" ", text).strip())
    if match is None:
        raise ValueError(f"{path}: cannot read the parameter {text.strip()!r}; write it as `int n` or `float* output`")
    return Parameter(match[3], " ".join(match[1].split()), match[2] == "*")


def find_kernel(path: Path, name: str | None = None) -> Signature:
    """The `__global__` function of this name, or the file's only one."""
    kernels = dict(_KERNEL.findall(_BOUNDS.sub(" ", _COMMENT.sub(" ", path.read_text(errors="replace")))))
    if not kernels:
        raise ValueError(f'{path} declares no kernel; it needs an `extern "C" __global__ void` function')
    if name is None and len(kernels) == 1:
        (name,) = kernels
    if name is None or name not in kernels:
        raise ValueError(f"{path} declares {', '.join(kernels)}; choose one with --kernel")
    return Signature(name, tuple(_parameter(path, text) for text in kernels[name].split(",") if text.strip()))


def translation_unit(path: Path, dtype: str, defines: Mapping[str, str]) -> str:
    """The file under its own name and line numbers, so that errors point into it."""
    element = re.sub(r"^(Half|BFloat16|int64)$", r"gpuconv::\1", CPP_TYPES[dtype])
    macros = "".join(f"#define {name} {value}\n" for name, value in {"GPUCONV_ELEMENT": element, **defines}.items())
    return f'#include "common/numbers.cuh"\n{macros}#line 1 "{path}"\n{path.read_text(errors="replace")}\n'


def for_emulator(unit: str) -> str:
    """The host compiler has no `extern __shared__`: such an array becomes a reference to the block's memory."""

    def reference(match: re.Match[str]) -> str:
        element, name, extents = (" ".join(part.split()) for part in match.groups())
        lines = "\n" * match[0].count("\n")
        return f"auto& {name} = *reinterpret_cast<{element}(*){extents}>(emulator::dynamic_shared());{lines}"

    return _DYNAMIC_SHARED.sub(reference, unit)
