"""python -m gpuconv info"""

import argparse
import platform
from importlib import metadata

import torch

import gpuconv
from gpuconv.backends import extension
from gpuconv.plan.device import Device
from gpuconv.plan.table import FAMILIES, VARIANTS
from gpuconv.plan.types import Tier


def card(backend: str = "torch") -> Device:
    """The current GPU, as that backend's planner sees it."""
    if backend == "torch":
        return extension.device(torch.cuda.current_device())
    from gpuconv.backends.cupy import kernels  # noqa: PLC0415  (CuPy is optional)

    return kernels.device(torch.cuda.current_device())


def _extension() -> str:
    try:
        module = extension.module()
    except RuntimeError as error:
        return str(error)
    major, minor = divmod(module.cuda_version // 10, 100)
    built = set(module.kernels())
    stale = sum(name not in built and not variant.hopper for name, variant in VARIANTS.items())
    remark = f"; {stale} more are missing, so rebuild it" if stale else ""
    return f"{len(built)} kernels for {module.architectures}, built with CUDA {major}.{minor}{remark}"


def _gpu() -> str:
    if not torch.cuda.is_available():
        return "none found; kernels run only on the emulator"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"


def _cudnn() -> str:
    version = torch.backends.cudnn.version()
    return "none" if version is None else f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def environment() -> dict[str, str]:
    cupy = [entry.version for entry in metadata.distributions() if (entry.name or "").startswith("cupy")]
    return {
        "gpuconv": gpuconv.__version__,
        "Extension": _extension(),
        "GPU": _gpu(),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "PyTorch": f"{torch.__version__}, {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU only'}",
        "cuDNN": _cudnn(),
        "CuPy": ", ".join(cupy) or "not installed",
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--variants", action="store_true", help="list every kernel variant")


def main(options: argparse.Namespace) -> None:
    for name, value in environment().items():
        print(f"{name:<10} {value}")
    unproven = {family.name for family in FAMILIES if family.tier == Tier.UNPROVEN}
    families = dict.fromkeys(variant.family for variant in VARIANTS.values())
    print(f"{'Kernels':<10} {len(VARIANTS)} variants")
    for family in families:
        names = [name for name, variant in VARIANTS.items() if variant.family == family]
        print(f"  {family}: {len(names)}" + (", which the planner does not offer yet" if family in unproven else ""))
        if options.variants:
            print(*(f"    {name}" for name in names), sep="\n")
