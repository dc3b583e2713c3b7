"""`TensorMap` structs, held to the limits that the driver documents for cuTensorMapEncodeTiled."""

from collections.abc import Sequence
from typing import Any

from gpuconv.plan.cost import round_up
from gpuconv.plan.families.igemm.tiles import ROW_BYTES
from gpuconv.shapes.view import View

_ALIGNMENT, _MOST_STRIDE, _MOST_BOX = 16, 2**40, 256


def tensor_map(role: str, view: View, box: Sequence[int]) -> dict[str, Any] | None:
    """For a 5-D view given innermost first, and the box's four outer sizes; None if TMA cannot read it.

    The box's innermost size is one swizzled row.
    """
    if view.alignment % _ALIGNMENT or not view.run(0) or not all(0 < size <= _MOST_BOX for size in box):
        return None
    strides, covered = [], view.shape[0] * view.itemsize
    for size, stride in zip(view.shape[1:], view.strides[1:], strict=True):
        stride = stride * view.itemsize if size > 1 else round_up(covered, _ALIGNMENT)
        # Each stride is documented to span the dimensions before it.
        if stride % _ALIGNMENT or not covered <= stride < _MOST_STRIDE:
            return None
        strides.append(stride)
        covered = stride * size
    return {
        "address": role,
        "element_bytes": view.itemsize,
        **{f"stride{d}": stride for d, stride in enumerate(strides, 1)},
        **{f"size{d}": size for d, size in enumerate(view.shape)},
        **{f"box{d}": size for d, size in enumerate((ROW_BYTES // view.itemsize, *box))},
    }
