"""Importing this registers `torch.ops.gpuconv`, which loading an exported program needs."""

from gpuconv.ops import conv

__all__ = ["conv"]
