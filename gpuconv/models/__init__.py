"""Whole models: moving them to gpuconv's kernels and back, fusing them, and comparing them layer by layer."""

from gpuconv.models.comparison import compare
from gpuconv.models.conversion import convert, revert
from gpuconv.models.fusion import fuse

__all__ = ["compare", "convert", "fuse", "revert"]
