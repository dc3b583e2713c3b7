"""A network that is wired by a function, and the check that fusing it changes nothing."""

import torch
from torch import nn
from torch.utils._pytree import tree_map

import gpuconv
from gpuconv.models.conversion import clone
from tests.model_cases import Ops, assert_close, images, only_our_kernels, with_statistics


class Net(nn.Module):
    """Two convolutions, two norms and whatever else is given, wired by `wiring(self, x)`."""

    def __init__(self, wiring, **others):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 1, bias=False)
        self.norm, self.other_norm = nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False)
        self.relu = nn.ReLU(inplace=True)
        self.scale = nn.Parameter(torch.randn(2, 1, 1))
        self.wiring = wiring
        for name, value in others.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.wiring(self, x)


def check_fused(model, device, *inputs):
    """Compares outputs, their strides and the inputs afterwards, over two calls. Returns the ops of one call."""
    model = with_statistics(model).double()
    reference, fused = clone(model), gpuconv.fuse(model.to(device))
    inputs = inputs or (images(),)
    for _ in range(2):
        ours, theirs = (
            tree_map(lambda t, to=to: t if t is None else t.to(to, copy=True), inputs) for to in (device, "cpu")
        )
        with only_our_kernels(), Ops() as ops:
            got = fused(*ours)
        with torch.no_grad():
            want = reference(*theirs)
        assert_close((got, ours), (want, theirs))
        if isinstance(got, torch.Tensor):
            assert got.stride() == want.stride()
    return ops.names


def residual_block(net, x):
    y = net.norm(net.a(x))
    y += x
    return net.relu(y)


def projected_block(net, x):
    y = net.norm(net.a(x))
    y += net.other_norm(net.b(x))
    return net.relu(y)


def overwritten_alias(net, x):
    y = net.a(x)
    view = y[:, :1]
    y += net.b(x)
    return y, view
