"""Convolution on CuPy arrays, with the arguments of `torch.nn.functional`."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from gpuconv.backends.cupy.arrays import Array, run, view_of
from gpuconv.cupy.formats import any_channels_last, in_format, operands, output_gradient, readable
from gpuconv.shapes import conv as shapes
from gpuconv.shapes.arguments import IntOrPair


class Gradients(NamedTuple):
    """None for whatever was not wanted, and for a bias that was not given."""

    input: Array | None
    weight: Array | None
    bias: Array | None


_NUMPY_PADDING = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _operands(op: str, input: Any, weight: Any, bias: Any, **others: Any) -> list[Array]:
    """In the order given: the input batched, and the bias contiguous."""
    x, w, bias, *rest = operands(op, input=input, weight=weight, bias=bias, **others)
    shapes.require_ranks(op, x.shape, w.shape)
    return [x[None] if x.ndim == 3 else x, w, None if bias is None else in_format(bias, False), *rest]


def _unbatched(result: Array, input: Array) -> Array:
    return result[0] if input.ndim == 3 else result


def _for_groups(array: Array, geometry: shapes.Geometry, channels_last: bool) -> Array:
    """Depthwise and narrow-group kernels read only the output's format."""
    return array if geometry[3] == 1 else readable(array, channels_last)


def _require_known(op: str, wanted: Collection[str]) -> None:
    if isinstance(wanted, str) or not isinstance(wanted, Collection) or not set(wanted) <= set(Gradients._fields):
        raise ValueError(f"{op}: wanted is {wanted!r}; pass a tuple of some of {Gradients._fields}")


def _zeros(wanted: Collection[str], *arrays: Array | None) -> Gradients:
    """The gradients that an empty output gives, for which the other passes' shape rules do not always hold."""
    named = zip(Gradients._fields, arrays, strict=True)
    return Gradients(*(np.zeros_like(array) if array is not None and name in wanted else None for name, array in named))


def _widened(array: Array) -> Array:
    """In the dtype that sums are kept in."""
    return array if array.itemsize >= 4 else array.astype("float32")


def _channel_sums(gradient: Array) -> Array:
    return _widened(gradient).sum((0, 2, 3)).astype(gradient.dtype)


def _fold(gradient: Array, axis: int, before: int, after: int, mode: str) -> Array:
    """The gradient of padding one axis: each cell of the borders is added to the cell that it was read from."""
    cells = gradient.swapaxes(0, axis)
    size = len(cells) - before - after
    sources = np.pad(np.arange(size), (before, after), _NUMPY_PADDING[mode])  # type: ignore[call-overload]
    folded = cells[before : before + size].copy(order="K")
    for cell in (*range(before), *range(before + size, len(cells))):
        folded[int(sources[cell])] += cells[cell]
    return folded.swapaxes(0, axis)


def _input_gradient(gradient: Array, w: Array, x: Array, geometry: shapes.Geometry, mode: str) -> Array:
    stride, padding, dilation, groups = geometry
    channels_last = any_channels_last(x, w)
    if mode == "zeros":
        return run(shapes.dgrad, (gradient, w, None), (x.shape[2:], *geometry, channels_last))[0]
    options = shapes.padded(x.shape[2:], padding), stride, (0, 0, 0, 0), dilation, groups, channels_last
    (padded,) = run(shapes.dgrad, (gradient, w, None), options)
    return _fold(_fold(_widened(padded), 2, *padding[:2], mode), 3, *padding[2:], mode).astype(x.dtype, copy=False)


def fused_conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    residual: Array | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    padding_mode: str = "zeros",
) -> Array:
    """`activation(conv2d(...) + residual)` in one kernel; see `gpuconv.fused_conv2d`."""
    x, w, bias, residual = _operands("conv2d", input, weight, bias, residual=residual)
    geometry = shapes.conv_geometry(w.shape[2:], stride, padding, dilation, groups)
    activation, channels_last = "none" if activation is None else activation, any_channels_last(x, w)
    shapes.require_activation(activation)
    shapes.require_padding_mode(padding_mode)
    if residual is not None:
        residual = in_format(residual[None] if input.ndim == 3 else residual, channels_last)
    options = *geometry, padding_mode, activation, float(negative_slope), False, channels_last
    (y,) = run(shapes.fprop, (_for_groups(x, geometry, channels_last), w, bias, residual), options)
    return _unbatched(y, input)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
) -> Array:
    """`torch.nn.functional.conv2d`, plus the `padding_mode` of `torch.nn.Conv2d`."""
    return fused_conv2d(input, weight, bias, stride, padding, dilation, groups, padding_mode=padding_mode)


def conv2d_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    wanted: Collection[str] = Gradients._fields,
) -> Gradients:
    """The `wanted` gradients of `conv2d` with these arguments, given the gradient of its output."""
    op = "conv2d_backward"
    _require_known(op, wanted)
    x, w, bias, gradient = _operands(op, input, weight, bias, grad_output=grad_output)
    geometry = shapes.conv_geometry(w.shape[2:], stride, padding, dilation, groups)
    bias_view = None if bias is None else view_of(bias)
    output = shapes.fprop(view_of(x), view_of(w), bias_view, None, *geometry, padding_mode).y
    gradient = output_gradient(op, gradient, output, output.shape[-input.ndim :])
    if not gradient.size:
        return _zeros(wanted, input, w, bias)
    channels_last, wants_bias = any_channels_last(x, w), bias is not None and "bias" in wanted
    gradient = _for_groups(gradient, geometry, channels_last)
    dx = _unbatched(_input_gradient(gradient, w, x, geometry, padding_mode), input) if "input" in wanted else None
    if "weight" not in wanted:
        return Gradients(dx, None, _channel_sums(gradient) if wants_bias else None)
    options = w.shape[2:], *geometry, padding_mode, wants_bias, any_channels_last(w)
    return Gradients(dx, *run(shapes.wgrad, (_for_groups(x, geometry, channels_last), gradient), options))


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    output_padding: IntOrPair = 0,
    groups: int = 1,
    dilation: IntOrPair = 1,
) -> Array:
    """`torch.nn.functional.conv_transpose2d`."""
    y, w, bias = _operands("conv_transpose2d", input, weight, bias)
    geometry = shapes.transposed_geometry(stride, padding, output_padding, dilation, groups)
    channels_last = any_channels_last(y, w)
    (x,) = run(shapes.dgrad, (_for_groups(y, geometry, channels_last), w, bias), (None, *geometry, channels_last))
    return _unbatched(x, input)


def conv_transpose2d_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    output_padding: IntOrPair = 0,
    groups: int = 1,
    dilation: IntOrPair = 1,
    *,
    wanted: Collection[str] = Gradients._fields,
) -> Gradients:
    """The `wanted` gradients of `conv_transpose2d` with these arguments, given the gradient of its output."""
    op = "conv_transpose2d_backward"
    _require_known(op, wanted)
    y, w, bias, gradient = _operands(op, input, weight, bias, grad_output=grad_output)
    geometry = shapes.transposed_geometry(stride, padding, output_padding, dilation, groups)
    channels_last = any_channels_last(y, w)
    output = shapes.dgrad(view_of(y), view_of(w), None if bias is None else view_of(bias), None, *geometry).x
    gradient = output_gradient(op, gradient, output, output.shape[-input.ndim :])
    if not gradient.size:
        return _zeros(wanted, input, w, bias)
    gradient = _for_groups(gradient, geometry, channels_last)
    dy = dw = None
    if "input" in wanted:
        (dy,) = run(shapes.fprop, (gradient, w, None, None), (*geometry, "zeros", "none", 0.0, False, channels_last))
        dy = _unbatched(dy, input)
    if "weight" in wanted:
        options = w.shape[2:], *geometry, "zeros", False, any_channels_last(w)
        dw, _ = run(shapes.wgrad, (gradient, _for_groups(y, geometry, channels_last)), options)
    return Gradients(dy, dw, _channel_sums(gradient) if bias is not None and "bias" in wanted else None)
