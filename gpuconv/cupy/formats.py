"""Memory formats of arrays. Shapes are always (N, C, H, W), whatever the order in memory."""

from typing import Any

from gpuconv.backends.cupy.arrays import Array, operand
from gpuconv.shapes.view import View, is_channels_last


def any_channels_last(*arrays: Array) -> bool:
    return any(is_channels_last(array.shape, array.strides) for array in arrays)


def in_format(array: Array, channels_last: bool) -> Array:
    """The array itself if the format's innermost dimension is contiguous, and else a copy in that format."""
    if array.ndim != 4 or array.strides[1 if channels_last else 3] == array.itemsize:
        return array
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if channels_last else array.copy()


def output_gradient(op: str, gradient: Any, output: View, returned: tuple[int, ...]) -> Array:
    """`gradient` in the 4-D shape of `output`, once it is known to have the shape that the forward call `returned`."""
    gradient = operand(op, "grad_output", gradient)
    if gradient.shape != returned or gradient.dtype != output.dtype:
        raise RuntimeError(
            f"{op}: grad_output is {gradient.dtype} {gradient.shape}; it needs the output's, {output.dtype} {returned}"
        )
    return gradient.reshape(output.shape)
