"""Arrays in the memory formats that the kernels read. Shapes are always (N, C, H, W), whatever the order in memory."""

from typing import Any

from gpuconv.backends.cupy.arrays import Array, require_array, require_current_card
from gpuconv.shapes.view import View, is_channels_last

_OPTIONAL = ("bias", "residual")


def any_channels_last(*arrays: Array) -> bool:
    return any(is_channels_last(array.shape, array.strides) for array in arrays)


def _copy(array: Array, channels_last: bool) -> Array:
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) if channels_last else array.copy()


def _ascending(array: Array) -> Array:
    """The tuned kernels walk memory upwards, so a reversed view is copied."""
    if min(array.strides, default=0) >= 0:
        return array
    return _copy(array, is_channels_last(array.shape, [abs(stride) for stride in array.strides]))


def operands(op: str, **arrays: Any) -> list[Array]:
    """All of a call's arrays, as `run` takes them. Checks come first: a copy would quietly change an array's card."""
    given = {name: array for name, array in arrays.items() if array is not None or name not in _OPTIONAL}
    for name, array in given.items():
        require_array(op, name, array)
    require_current_card(op, given)
    return [None if array is None else _ascending(array) for array in arrays.values()]


def in_format(array: Array, channels_last: bool) -> Array:
    """The array itself if it is dense in that format, and else a copy that is. Only 4-D arrays have channels last."""
    channels_last = channels_last and array.ndim == 4
    stored = array.transpose(0, 2, 3, 1) if channels_last else array
    return array if stored.flags.c_contiguous else _copy(array, channels_last)


def readable(array: Array, channels_last: bool) -> Array:
    """Most tuned kernels read only the format that they write, though not always densely."""
    return array if array.strides[1 if channels_last else 3] == array.itemsize else in_format(array, channels_last)


def output_gradient(op: str, gradient: Array, output: View, returned: tuple[int, ...]) -> Array:
    """`gradient` in the 4-D shape of `output`, once it is known to have the shape that the forward call `returned`."""
    if gradient.shape != returned or gradient.dtype != output.dtype:
        raise RuntimeError(
            f"{op}: grad_output is {gradient.dtype} {gradient.shape}; it needs the output's, {output.dtype} {returned}"
        )
    return gradient.reshape(output.shape)
