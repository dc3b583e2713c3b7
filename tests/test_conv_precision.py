"""Rounding, long sums and non-finite values, on the dense tensor-core kernels."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

import gpuconv
from gpuconv.plan.planner import restrict
from tests.conv_cases import LAYOUTS, arrange, precision_of

EPS = torch.finfo(torch.float32).eps


@pytest.fixture(params=["igemm", "hopper"])
def target(request, device):
    """A device, with the planner held to one main loop. Hopper's runs on the emulator: see test_hopper.py."""
    with restrict(request.param), gpuconv.emulate():
        yield device if request.param == "igemm" else torch.device("cpu")


def all_passes(convolve, x, w, gradient):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = convolve(x, w, padding=1)
    return [y.detach(), *torch.autograd.grad(y, (x, w), gradient)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strict_float32_keeps_long_positive_sums_to_a_few_ulps(device, layout):
    tensors = [1 + torch.rand(shape) for shape in ((2, 256, 20, 20), (16, 256, 3, 3), (2, 16, 20, 20))]
    with precision_of("float32"):
        got = all_passes(gpuconv.conv2d, *(arrange(tensor.to(device), layout) for tensor in tensors))
    for result, want in zip(got, all_passes(F.conv2d, *(tensor.double() for tensor in tensors)), strict=True):
        torch.testing.assert_close(result.cpu().double(), want, rtol=8 * EPS, atol=0)


def test_strict_float32_is_accurate_from_the_smallest_to_the_largest_values(target):
    x = torch.tensor([torch.finfo(torch.float32).max, -3.1e38, 1e-30, 1 / 3, 16777215.0]).view(1, 1, 1, 5)
    x, w = x.expand(1, 8, 1, 5) * torch.eye(8)[0].view(1, 8, 1, 1), torch.full((8, 8, 1, 1), 0.7)
    with precision_of("float32"):
        y = gpuconv.conv2d(x.to(target), w.to(target))
    torch.testing.assert_close(y.cpu().double(), F.conv2d(x.double(), w.double()), rtol=8 * EPS, atol=0)


@pytest.mark.parametrize("precision", ["float16", "tf32", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_infinities_and_nans_reach_only_their_own_windows(target, precision, layout):
    with precision_of(precision) as dtype:
        # Thirds give every filter a low part, of either sign.
        x, w = torch.randint(1, 4, (3, 24, 7, 7)).double(), (torch.randint(1, 3, (24, 24, 3, 3)) / 3).to(dtype).double()
        x[0, 23, 6, 6], x[1, 0, 0, 0], x[1, 5, 0, 2], x[2, 3, 3, 3] = torch.nan, torch.inf, -torch.inf, torch.inf
        y = gpuconv.conv2d(arrange(x.to(target, dtype), layout), w.to(target, dtype), padding=1).cpu()
    want = F.conv2d(x, w, padding=1)
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(y), kind(want))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_nan_reaches_only_the_weights_that_meet_it(target, layout):
    # The last column is read by the last taps only, and lies next to pixels that a tile has but the image lacks.
    x, gradient = torch.ones(3, 24, 9, 13), torch.ones(3, 24, 7, 11)
    x[1, 4, 8, 12] = torch.nan
    options = (3, 3), (1, 1), (0, 0, 0, 0), (1, 1), 1, "zeros", False, False
    got, _ = gpuconv.ops.conv.wgrad(*(arrange(t.to(target, torch.float16), layout) for t in (x, gradient)), *options)
    assert got.isnan().cpu().nonzero()[:, 1:].unique(dim=0).tolist() == [[4, 2, 2]]


def test_tf32_rounds_its_operands_to_nearest(target):
    x, w = torch.full((1, 8, 2, 2), 1 + 0.75 * 2**-10), torch.eye(8).view(8, 8, 1, 1) * (1 + 0.75 * 2**-10)
    with precision_of("tf32"):
        y = gpuconv.conv2d(x.to(target), w.to(target))
    assert y.unique().tolist() == [(1 + 2**-10) ** 2]


def test_tf32_keeps_the_largest_float_finite(target):
    x, w = torch.full((1, 8, 2, 2), torch.finfo(torch.float32).min), torch.eye(8).view(8, 8, 1, 1)
    with precision_of("tf32"):
        y = gpuconv.conv2d(x.to(target), w.to(target))
    torch.testing.assert_close(y.cpu(), x, rtol=2**-10, atol=0)


@contextmanager
def setting(owner, name, value):
    backends = torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    outer = torch.backends.cudnn.allow_tf32, [backend.fp32_precision for backend in backends]
    setattr(owner, name, value)
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = outer[0]
        for backend, precision in zip(backends, outer[1], strict=True):
            backend.fp32_precision = precision


@pytest.mark.parametrize(
    ("owner", "name", "value", "suffix"),
    [
        ("cudnn", "allow_tf32", True, "_tf32"),
        ("cudnn", "allow_tf32", False, "_float32"),
        ("conv", "fp32_precision", "tf32", "_tf32"),
        ("conv", "fp32_precision", "ieee", "_float32"),
    ],
)
def test_both_of_pytorchs_settings_choose_the_precision(device, owner, name, value, suffix):
    owner = torch.backends.cudnn if owner == "cudnn" else torch.backends.cudnn.conv
    with setting(owner, name, value), gpuconv.trace() as launches:
        gpuconv.conv2d(torch.ones(1, 16, 4, 4, device=device), torch.ones(16, 16, 1, 1, device=device))
    assert launches[-1].kernel.endswith(suffix)
