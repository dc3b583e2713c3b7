"""A case as a call to gpuconv or to PyTorch.

A binder does whatever must come first, such as the forward pass of a gradient, and returns the call itself.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuconv
from gpuconv.functional.conv import convolve
from gpuconv.layers.case import Case
from gpuconv.layers.layer import Layer
from gpuconv.ops.activations import activate

Operands = dict[str, Tensor]  # x, and where the case has them w, bias, residual and gradient
Call = Callable[[], tuple[Tensor, ...]]
Binder = Callable[[Case, Operands], Call]
Forward = Callable[[Layer, Operands], tuple[Tensor, ...]]

NEGATIVE_SLOPE = 0.01  # leaky_relu's default


def positional(layer: Layer, operands: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments of `layer.op`, which PyTorch, gpuconv and gpuconv.cupy all take in this order."""
    x, window = operands["x"], (layer.kernel, layer.stride, layer.padding)
    if layer.convolves:
        common = x, operands["w"], operands.get("bias"), layer.stride, layer.padding
        if layer.transposed:
            return *common, (layer.oh, layer.ow), layer.groups, layer.dilation
        return *common, layer.dilation, layer.groups
    if layer.adaptive:
        return x, layer.kernel
    if layer.takes_maximum:
        return x, *window, layer.dilation, layer.ceil_mode
    return x, *window, layer.ceil_mode, layer.count_include_pad, layer.divisor_override or None


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def library_forward(library: Any, layer: Layer, operands: Mapping[str, Any]) -> tuple[Any, ...]:
    keywords: dict[str, Any] = {"return_indices": True} if layer.return_indices else {}
    if layer.padding_mode != "zeros":
        keywords["padding_mode"] = layer.padding_mode
    if layer.has_epilogue:
        keywords |= {"residual": operands.get("residual"), "activation": layer.activation}
    function = getattr(library, "fused_conv2d" if layer.has_epilogue else layer.op)
    return as_tuple(function(*positional(layer, operands), **keywords))


def our_forward(layer: Layer, operands: Operands) -> tuple[Tensor, ...]:
    if not layer.pool:
        return library_forward(gpuconv, layer, operands)
    x, w, bias, *options = positional(layer, operands)  # Users reach this one through `gpuconv.fuse`.
    return (convolve(x, w, bias, tuple(options), layer.padding_mode, None, layer.activation, pool=True),)


def torch_forward(layer: Layer, operands: Operands) -> tuple[Tensor, ...]:
    if layer.op != "conv2d":
        return library_forward(F, layer, operands)
    x, w, bias, stride, padding, dilation, groups = positional(layer, operands)
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, (layer.pw, layer.pw, layer.ph, layer.ph), layer.padding_mode), (0, 0)
    y = F.conv2d(x, w, bias, stride, padding, dilation, groups)
    y = activate(y + operands["residual"] if layer.residual else y, layer.activation, NEGATIVE_SLOPE)
    return (F.max_pool2d(y, 2) if layer.pool else y,)


def differentiating(forward: Forward) -> Binder:
    """Gradients come from autograd, as they do in training."""

    def bind(case: Case, operands: Operands) -> Call:
        if not case.differentiated:
            return lambda: forward(case.layer, operands)
        leaves = {role: operands[role].detach().requires_grad_() for role in case.differentiated}
        (y,) = forward(case.layer, operands | leaves)
        return lambda: torch.autograd.grad(y, list(leaves.values()), operands["gradient"], retain_graph=True)

    return bind


ours = differentiating(our_forward)
pytorch = differentiating(torch_forward)
