"""Finding CUDA's tools, and the flags that kernels are compiled with."""

import os
import shutil
import sys
from pathlib import Path

from gpuconv.plan.structs import KERNELS

FLAGS = ("-std=c++17", "-O3", f"-I{KERNELS}")


def find_tool(name: str) -> Path:
    """From CUDA_HOME if that has it, else from NVIDIA's PyPI packages, else from PATH."""
    folders = [Path(entry, "nvidia", "cu13", "bin") for entry in sys.path]
    if home := os.environ.get("CUDA_HOME"):
        folders.insert(0, Path(home, "bin"))
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")]))
    if found is None:
        raise FileNotFoundError(f"CUDA's {name} was not found; run `make setup`, or point CUDA_HOME at a CUDA toolkit")
    return Path(found)
