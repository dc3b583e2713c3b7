"""Hand-written CUDA kernels for convolution and pooling, as drop-in PyTorch ops.

Names load on first use, so that `gpuconv.cupy` never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuconv.backends.emulator.switch import emulate as emulate
    from gpuconv.functional.conv import *  # noqa: F403
    from gpuconv.functional.pool import *  # noqa: F403
    from gpuconv.models import *  # noqa: F403
    from gpuconv.plan.tracing import trace as trace

__version__ = "0.1.0"

_SUBPACKAGES = ("cupy", "nn", "ops")
_NAMES = {
    "backends.emulator.switch": ("emulate",),
    "functional.conv": ("conv2d", "conv_transpose2d", "fused_conv2d"),
    "functional.pool": (
        "max_pool2d", "avg_pool2d", "adaptive_max_pool2d", "adaptive_avg_pool2d",
        "global_max_pool2d", "global_avg_pool2d",
    ),
    "models": ("convert", "revert", "fuse", "compare"),
    "plan.tracing": ("trace",),
}  # fmt: skip
_HOMES = {name: module for module, names in _NAMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBPACKAGES, "__version__"]
