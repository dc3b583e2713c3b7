"""Which GPU architectures a build is for."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

OLDEST = 80  # cp.async and the bfloat16 mma.sync came with Ampere
HOPPER = 90
WITHOUT_A_CARD = "8.0+PTX 9.0"


class Target(NamedTuple):
    arch: int  # as in sm_90
    ptx: bool = False  # also embed PTX, which the driver compiles for later cards

    @property
    def machine(self) -> str:
        """wgmma exists only in sm_90a, which every Hopper card runs."""
        return f"sm_{self.arch}{'a' * (self.arch == HOPPER)}"

    def __str__(self) -> str:
        return self.machine + "+PTX" * self.ptx


def parse(text: str) -> list[Target]:
    """A list in the form of TORCH_CUDA_ARCH_LIST."""
    wants_ptx: dict[int, bool] = {}
    for entry in text.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if match is None:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; list compute capabilities, as in '8.0;9.0+PTX'")
        arch = int(match[1] + match[2])
        wants_ptx[arch] = wants_ptx.get(arch, False) or bool(match[3])
    targets = [Target(arch, ptx) for arch, ptx in sorted(wants_ptx.items()) if arch >= OLDEST]
    if not targets:
        raise ValueError(f"cannot build for {text!r}; set TORCH_CUDA_ARCH_LIST to compute capability 8.0 or newer")
    if len(targets) < len(wants_ptx):  # Container images preset the list to all that PyTorch supports.
        warnings.warn(f"gpuconv needs compute capability 8.0; leaving out the older entries of {text!r}", stacklevel=2)
    return targets


def _visible_cards() -> str:
    import torch  # noqa: PLC0415  (slow to load, and of no use when the list is given)

    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return " ".join(f"{major}.{minor}" for major, minor in capabilities) if torch.cuda.is_available() else ""


def requested() -> list[Target]:
    """TORCH_CUDA_ARCH_LIST, else this machine's cards, else a pair that serves every supported card."""
    return parse(os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or _visible_cards() or WITHOUT_A_CARD)


def gencode(targets: Sequence[Target], hopper_only: bool = False) -> list[str]:
    """nvcc's flags for these targets; none if the kernel needs Hopper and that is not among them."""
    flags = []
    for target in targets:
        if target.arch == HOPPER or not hopper_only:
            flags.append(f"-gencode=arch={target.machine.replace('sm', 'compute')},code={target.machine}")
        if target.ptx and not hopper_only:
            flags.append(f"-gencode=arch=compute_{target.arch},code=compute_{target.arch}")
    return flags
