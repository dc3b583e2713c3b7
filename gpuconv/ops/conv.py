"""Convolution's three ops. Each one's derivative is made of the others, so gradients of any order follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuconv.ops import activations
from gpuconv.ops.batching import AsGroups
from gpuconv.ops.operator import Operator
from gpuconv.shapes import conv as shapes
from gpuconv.shapes.view import is_channels_last

_GEOMETRY = "int[2] stride, SymInt[4] padding, int[2] dilation, int groups"


def shape_of(tensor: Tensor) -> torch.Size:
    """Sizes to branch on. Under `torch.jit.trace`, `tensor.shape` holds tensors, and each comparison of them warns."""
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        return tensor.shape
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return tensor.shape
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_nhwc(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return len(strides) == 4 and strides[1] <= strides[3] and is_channels_last(shape_of(tensor), strides)


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return tensor.contiguous()
    if torch._C._are_functorch_transforms_active():  # vmap takes no memory format
        return tensor.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return tensor.contiguous(memory_format=torch.channels_last)


def for_groups(tensor: Tensor, groups: int, channels_last: bool) -> Tensor:
    """Depthwise and narrow-group kernels read only the output's format. A copy costs less than doing without them."""
    if groups == 1 or tensor.stride(1 if channels_last else 3) == 1:
        return tensor
    return in_format(tensor, channels_last)


def _geometry(options: Sequence[Any]) -> shapes.Geometry:
    stride, padding, dilation, groups = options[:4]
    return tuple(stride), tuple(padding), tuple(dilation), groups


def _fold(gradient: Tensor, dimension: int, before: int, after: int, mode: str) -> Tensor:
    """The gradient of padding one dimension: each border is added to the cells that it was read from."""
    size = gradient.shape[dimension] - before - after
    head, body, tail = gradient.split([before, size, after], dimension)
    if mode == "reflect":
        borders = (head.flip(dimension), 1), (tail.flip(dimension), size - 1 - after)
    elif mode == "replicate":
        borders = (head.sum(dimension, keepdim=True), 0), (tail.sum(dimension, keepdim=True), size - 1)
    else:
        borders = (head, size - before), (tail, 0)
    folded: Tensor = body.clone()
    for border, start in borders:
        folded.narrow(dimension, start, border.shape[dimension]).add_(border)
    return folded


def _input_gradient(
    gradient: Tensor, w: Tensor, size: Sequence[int], geometry: shapes.Geometry, mode: str, channels_last: bool
) -> Tensor:
    stride, padding, dilation, groups = geometry
    result: Tensor
    if mode == "zeros":
        result = dgrad(gradient, w, None, tuple(size), *geometry, channels_last)
        return result
    result = dgrad(
        gradient, w, None, shapes.padded(size, padding), stride, (0, 0, 0, 0), dilation, groups, channels_last
    )
    return _fold(_fold(result, 2, padding[0], padding[1], mode), 3, padding[2], padding[3], mode)


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, geometry: shapes.Geometry, mode: str, nhwc: bool) -> Tensor:
    y: Tensor = fprop(x, w, bias, None, *geometry, mode, "none", 0.0, False, nhwc)
    return y


def _setup_fprop(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, w, bias, residual, *ctx.options = inputs
    activation, slope = ctx.options[5:7]
    ctx.channels_last, ctx.size = is_nhwc(output), x.shape[2:]
    if activation == "none":
        extra: tuple[Tensor, ...] = ()
    else:
        extra = (output,) if activations.output_gives_derivative(activation, slope) else (bias, residual)
    # With a frozen filter, nothing needs the input's values.
    ctx.save_for_backward(x if ctx.needs_input_grad[1] or len(extra) == 2 else None, w, *extra)
    ctx.channels = x.shape[1]


def _fprop_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, w, *extra = ctx.saved_tensors
    geometry, (mode, activation, slope, pool) = _geometry(ctx.options), ctx.options[4:8]
    needs_x, needs_w, needs_bias, needs_residual = ctx.needs_input_grad[:4]
    if pool:
        raise NotImplementedError("a convolution fused with pooling is for inference only; run it under no_grad()")
    if extra:
        value = extra[0] if len(extra) == 1 else fprop(x, w, *extra, *geometry, mode, "none", 0.0, False, None)
        gradient = activations.backward(gradient, value, activation, slope)
    dx = dw = dbias = None
    if ctx.channels == 0:  # The output has no channels either, so the ops' shape rules do not hold.
        dx, dw, dbias = gradient.new_zeros(gradient.shape[0], 0, *ctx.size), torch.zeros_like(w), w.new_zeros(len(w))
        return dx, dw, dbias if needs_bias else None, gradient if needs_residual else None
    gradient = for_groups(gradient, geometry[3], ctx.channels_last)
    if needs_x:
        dx = _input_gradient(gradient, w, ctx.size, geometry, mode, ctx.channels_last)
    if needs_w:
        dw, dbias = wgrad(x, gradient, tuple(w.shape[2:]), *geometry, mode, needs_bias, is_nhwc(w))
    elif needs_bias:
        dbias = gradient.sum((0, 2, 3))
    return dx, dw, dbias if needs_bias else None, gradient if needs_residual else None


def _setup_dgrad(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    y, w = inputs[:2]
    ctx.geometry, ctx.channels_last, ctx.shape = _geometry(inputs[4:]), is_nhwc(output), y.shape
    ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, w)


def _dgrad_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    y, w = ctx.saved_tensors
    needs_y, needs_w, needs_bias = ctx.needs_input_grad[:3]
    if 0 in ctx.shape[2:]:  # An empty batch may have empty planes, for which the ops' shape rules do not hold.
        return gradient.new_zeros(ctx.shape), torch.zeros_like(w), gradient.sum((0, 2, 3)) if needs_bias else None
    gradient = for_groups(gradient, ctx.geometry[3], ctx.channels_last)
    return (
        _convolve(gradient, w, None, ctx.geometry, "zeros", ctx.channels_last) if needs_y else None,
        wgrad(gradient, y, tuple(w.shape[2:]), *ctx.geometry, "zeros", False, is_nhwc(w))[0] if needs_w else None,
        gradient.sum((0, 2, 3)) if needs_bias else None,
    )


def _setup_wgrad(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.geometry, (ctx.mode, ctx.bias) = _geometry(inputs[3:]), inputs[7:9]
    ctx.save_for_backward(*inputs[:2])


def _wgrad_backward(ctx: Any, w: Tensor, bias: Tensor) -> tuple[Tensor | None, ...]:
    x, y = ctx.saved_tensors
    needs_x, needs_y = ctx.needs_input_grad[:2]
    return (
        _input_gradient(y, w, x.shape[2:], ctx.geometry, ctx.mode, is_nhwc(x)) if needs_x else None,
        _convolve(x, w, bias.contiguous() if ctx.bias else None, ctx.geometry, ctx.mode, is_nhwc(y))
        if needs_y
        else None,
    )


fprop = Operator(
    f"conv2d(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, {_GEOMETRY}, str padding_mode, "
    "str activation, float negative_slope, bool pool, bool? channels_last) -> Tensor",
    shapes.fprop,
    _setup_fprop,
    _fprop_backward,
    AsGroups(channel_axes=(1, 0, 0, 1), output_axis=1, groups=7),
)
dgrad = Operator(
    f"conv2d_dgrad(Tensor gradient, Tensor weight, Tensor? bias, SymInt[2]? size, {_GEOMETRY}, bool? channels_last) "
    "-> Tensor",
    shapes.dgrad,
    _setup_dgrad,
    _dgrad_backward,
    AsGroups(channel_axes=(1, 0, 0), output_axis=1, groups=7),
)
wgrad = Operator(
    f"conv2d_wgrad(Tensor input, Tensor gradient, SymInt[2] kernel, {_GEOMETRY}, str padding_mode, bool bias, "
    "bool channels_last) -> (Tensor, Tensor)",
    shapes.wgrad,
    _setup_wgrad,
    _wgrad_backward,
    AsGroups(channel_axes=(1, 1), output_axis=0, groups=6),
)
for _operator in (fprop, dgrad, wgrad):
    _operator.count_flops()
