"""Comparing convolutions with float64 PyTorch.

Operands are small integers, so every sum is exact in float32, and a result must equal the reference rounded once.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import gpuconv
from gpuconv.ops import conv as ops
from gpuconv.plan.planner import restrict
from gpuconv.shapes.conv import conv_geometry

TUNED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LAYOUTS = ("nchw", "nhwc")


def arrange(tensor, layout):
    """`nchw` or `nhwc`, optionally with `+offset` (misaligned), `+slice` (of the channels) or `+gaps` (everywhere).

    The memory around a view holds NaN, so that a stray read shows.
    """
    order, _, view = layout.partition("+")
    n, c, h, w = tensor.shape

    def allocate(*shape, offset=0):
        stored = (shape[0], *shape[2:], shape[1]) if order == "nhwc" else shape
        memory = tensor.new_full((torch.Size(shape).numel() + offset,), torch.nan)[offset:].view(stored)
        return memory.permute(0, 3, 1, 2) if order == "nhwc" else memory

    if view == "slice":
        return allocate(n, c + 24, h, w)[:, 8 : 8 + c].copy_(tensor)
    if view == "gaps":
        return allocate(2 * n, 2 * c, 2 * h, 2 * w)[1::2, 1::2, 1::2, 1::2].copy_(tensor)
    return allocate(n, c, h, w, offset=view == "offset").copy_(tensor)


def integers(*shape):
    return torch.randint(-3, 4, shape).double()


def assert_exact(got, want):
    torch.testing.assert_close(got.cpu(), want.to(got.dtype), rtol=0, atol=0, equal_nan=True)


@dataclass(frozen=True)
class Conv:
    input: tuple  # n, c, h, w
    filters: int
    kernel: tuple
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    groups: int = 1
    padding_mode: str = "zeros"
    bias: bool = True

    @property
    def geometry(self):
        return conv_geometry(self.kernel, self.stride, self.padding, self.dilation, self.groups)

    def reference(self, x, w, bias):
        stride, (top, bottom, left, right), dilation, groups = self.geometry
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.conv2d(F.pad(x, (left, right, top, bottom), mode), w, bias, stride, 0, dilation, groups)


def check_pass(case, pass_, device, dtype, layout, only=(), residual=False, activation="none", pool=False):
    """Run one pass with the planner restricted to `only`, compare it exactly, and return the launches.

    dgrad runs as a transposed convolution does, with a bias, and takes zero padding only.
    """
    x = integers(*case.input).requires_grad_()
    w = integers(case.filters, case.input[1] // case.groups, *case.kernel).requires_grad_()
    bias = integers(case.input[1] if pass_ == "dgrad" else case.filters) if case.bias else None
    y = case.reference(x, w, bias if pass_ == "fprop" else None)
    other = integers(*y.shape)  # the residual, or the output's gradient
    nhwc = layout.startswith("nhwc")

    def ours(tensor, layout=layout):
        if tensor is None:
            return None
        tensor = tensor.detach().to(device, dtype)
        return arrange(tensor, layout) if tensor.dim() == 4 else tensor

    with restrict(*only), gpuconv.trace() as launches:
        if pass_ == "fprop":
            added = ours(other, layout[:4]) if residual else None
            options = case.padding_mode, activation, 0.25, pool, nhwc
            got = [ops.fprop(ours(x), ours(w, layout[:4]), ours(bias), added, *case.geometry, *options)]
            y = ops.activations.activate(y + other if residual else y, activation, 0.25)
            want = [F.max_pool2d(y, 2) if pool else y]
        elif pass_ == "dgrad":
            got = [ops.dgrad(ours(other), ours(w, layout[:4]), ours(bias), case.input[2:], *case.geometry, nhwc)]
            want = [torch.autograd.grad(y, x, other)[0] + (bias.view(-1, 1, 1) if case.bias else 0)]
        else:
            got = ops.wgrad(ours(x), ours(other), case.kernel, *case.geometry, case.padding_mode, case.bias, nhwc)
            want = [torch.autograd.grad(y, w, other)[0], other.sum((0, 2, 3))][: 1 + case.bias]
    for result, expected in zip(got, want, strict=False):
        assert_exact(result, expected.detach())
    return launches
