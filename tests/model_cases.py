"""Small models, and checks that a model on gpuconv matches its float64 PyTorch twin."""

import copy
import re
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gpuconv


class SmallNet(nn.Module):
    """Every kind of call that `convert` has to catch: stock layers, a function and a mean."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2))
        self.up = nn.ConvTranspose2d(4, 4, 2, stride=2, groups=2)

    def forward(self, x):
        return F.avg_pool2d(self.up(self.features(x)), 2).square().mean((2, 3))


SMALL_NET_CALLS = 5


def with_statistics(model):
    """Fresh BatchNorm layers are nearly the identity, which would hide a wrong fold."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.6, 1.5)
            if module.weight is not None:
                module.weight.data.uniform_(0.6, 1.3)
                module.bias.data.normal_(0, 0.2)
    return model.eval()


def twins(model, device):
    """The model in float64, converted on the device, and a stock copy on the CPU."""
    model = model.double()
    reference = copy.deepcopy(model)
    return gpuconv.convert(model.to(device)), reference


def images(n=2, c=2, h=6, w=6):
    return torch.randn(n, c, h, w, dtype=torch.float64)


def assert_close(got, want):
    torch.testing.assert_close(got, want, check_device=False, rtol=1e-9, atol=1e-10)


class Ops(TorchDispatchMode):
    """Lists the ops that run, ours included."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def only_our_kernels():
    """Fails if PyTorch's own convolution or pooling runs, on any thread of autograd, or if no kernel of ours does."""
    with gpuconv.trace() as launches, torch.autograd.profiler.profile() as profile:
        yield launches
    names = {event.name() for event in profile.kineto_results.events()}
    theirs = {name for name in names if re.match(r"aten::.*(conv|_pool)", name)}
    assert not theirs, f"PyTorch ran {theirs}"
    assert launches, "no gpuconv kernel ran"


def assert_trains_alike(model, reference, x, device, parameters=None):
    """The same output and gradients, with our kernels running in both directions."""
    with only_our_kernels():
        got = model(x.to(device))
    with only_our_kernels():
        got.square().sum().backward()
    want = reference(x)
    want.square().sum().backward()
    assert_close(got, want)
    ours = dict(model.named_parameters()) if parameters is None else parameters
    assert_close({name: p.grad for name, p in ours.items()}, {name: p.grad for name, p in reference.named_parameters()})
    reference.zero_grad()
    for parameter in ours.values():
        parameter.grad = None
