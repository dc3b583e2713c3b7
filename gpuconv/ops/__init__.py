"""Importing this registers `torch.ops.gpuconv`, which loading an exported program needs."""

from gpuconv.ops import conv, pool

__all__ = ["conv", "pool"]
