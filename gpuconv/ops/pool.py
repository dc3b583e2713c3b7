"""Pooling's ops. Each one's derivative is another of them, so gradients of any order follow."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpuconv.ops.conv import in_format, is_nhwc, shape_of
from gpuconv.ops.operator import Operator
from gpuconv.shapes import pool as shapes

_AVERAGE = "SymInt[] window, bool count_include_pad, int? divisor"


def readable(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tuned kernels read only the format that they write. A copy costs less than doing without them."""
    innermost = 1 if channels_last and shape_of(tensor)[1] > 1 else 3
    return tensor if tensor.stride(innermost) == 1 else in_format(tensor, channels_last)


def _remember_input(ctx: Any, x: Tensor, window: Sequence[int]) -> None:
    ctx.size, ctx.channels_last, ctx.window = tuple(x.shape[2:]), is_nhwc(x), tuple(window)


def _setup_max(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, window, indices = inputs
    _remember_input(ctx, x, window)
    ctx.set_materialize_grads(False)  # or autograd would make a zero gradient for the index
    # A graph that was captured for inference has no index, and finds it again should it be trained.
    ctx.has_index = indices != "none"
    ctx.save_for_backward(output[1] if ctx.has_index else x)


def _max_gradient(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None]:
    if gradient is None:
        return (None,)
    (saved,) = ctx.saved_tensors
    index = saved if ctx.has_index else max_forward(saved.detach(), ctx.window, "compact")[1]
    return (max_backward(readable(gradient, ctx.channels_last), index, ctx.size, ctx.window, ctx.channels_last),)


def _setup_max_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.window = tuple(inputs[3])
    ctx.save_for_backward(inputs[1])


def _max_backward_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return max_pick(gradient, *ctx.saved_tensors, ctx.window), None


def _setup_pick(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, index, window = inputs
    _remember_input(ctx, x, window)
    ctx.save_for_backward(index)


def _pick_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    return max_backward(gradient, *ctx.saved_tensors, ctx.size, ctx.window, ctx.channels_last), None


def _setup_avg(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, window, *ctx.options = inputs
    _remember_input(ctx, x, window)


def _avg_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    gradient = readable(gradient, ctx.channels_last)
    return (avg_backward(gradient, ctx.size, ctx.window, *ctx.options, ctx.channels_last),)


def _setup_avg_backward(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.options = tuple(inputs[2]), *inputs[3:5]


def _avg_backward_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor]:
    return (avg_forward(gradient, *ctx.options),)


max_forward = Operator(
    "max_pool2d(Tensor input, SymInt[] window, str indices) -> (Tensor, Tensor)",
    shapes.max_forward,
    _setup_max,
    _max_gradient,
)
max_backward = Operator(
    "max_pool2d_backward(Tensor gradient, Tensor index, SymInt[2] size, SymInt[] window, bool channels_last) -> Tensor",
    shapes.max_backward,
    _setup_max_backward,
    _max_backward_gradient,
)
max_pick = Operator(
    "max_pool2d_pick(Tensor input, Tensor index, SymInt[] window) -> Tensor",
    shapes.max_pick,
    _setup_pick,
    _pick_gradient,
)
avg_forward = Operator(f"avg_pool2d(Tensor input, {_AVERAGE}) -> Tensor", shapes.avg_forward, _setup_avg, _avg_gradient)
avg_backward = Operator(
    f"avg_pool2d_backward(Tensor gradient, SymInt[2] size, {_AVERAGE}, bool channels_last) -> Tensor",
    shapes.avg_backward,
    _setup_avg_backward,
    _avg_backward_gradient,
)
