"""Real architectures, with random weights and small images, after `convert` and after `fuse`.

float32 goes through the tuned kernels. Deep networks amplify rounding, so the bound on our error against float64 is
a multiple of PyTorch's own.
"""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuconv
from tests.model_cases import Ops, only_our_kernels, with_statistics

timm = pytest.importorskip("timm")
models = pytest.importorskip("torchvision.models")


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=10, **options)


def small_vgg():
    features = models.vgg.make_layers([16, "M", 32, 32, "M", 64, "M"], batch_norm=True)
    return torch.nn.Sequential(features, torch.nn.AdaptiveAvgPool2d(3))


def small_efficientnet():
    """As TensorFlow's, whose 'same' padding timm implements with a subclass of Conv2d."""
    blocks = [["ds_r1_k3_s1_e1_c16_se0.25"], ["ir_r2_k3_s2_e6_c24_se0.25"], ["ir_r2_k5_s2_e6_c40_se0.25"]]
    efficientnet = timm.models.efficientnet
    return efficientnet.EfficientNet(
        efficientnet.decode_arch_def(blocks), 10, 64, pad_type="same", act_layer=torch.nn.SiLU, drop_path_rate=0.1
    )


# How to build each, and how many BatchNorm layers `fuse` leaves. DenseNet's come before a convolution.
ARCHITECTURES = {
    "resnet18d": (from_timm("resnet18d", channels=(32, 32, 48, 64)), 0),
    "resnext": (
        from_timm("resnext50_32x4d", layers=(2, 1, 1, 1), channels=(16, 16, 32, 32), cardinality=8, base_width=16),
        0,
    ),
    "vgg_bn": (small_vgg, 0),
    "squeezenet1_1": (lambda: models.squeezenet1_1(num_classes=10), 0),
    "mobilenet_v2": (lambda: models.mobilenet_v2(num_classes=10, width_mult=0.25), 0),
    "mobilenet_v3_small": (lambda: models.mobilenet_v3_small(num_classes=10, width_mult=0.5), 0),
    "shufflenet_v2": (lambda: models.shufflenet_v2_x0_5(num_classes=10), 0),
    "densenet": (lambda: models.DenseNet(8, (2, 2), 16, num_classes=10), 6),
    "regnetx_002": (from_timm("regnetx_002"), 0),
    "efficientnet": (small_efficientnet, 0),
    "convnext": (from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 32, 48, 64)), 0),
    "nfnet": (from_timm("test_nfnet"), 0),
}
SHAPE = 3, 33, 35
KINKS = {"relu": (0,), "hardtanh": (0, 6), "hardswish": (-3, 3), "hardsigmoid": (-3, 3)}


@torch.no_grad()
def calibrated(model):
    """Untrained, a deep network forgets its input, and some blocks have no gain. Either would hide a wrong layer."""
    for parameter in model.parameters():
        if parameter.dim() < 2 and parameter.abs().max() < 1e-4:
            parameter.normal_(0, 0.2)
    for module in with_statistics(model).modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(torch.randn(8, *SHAPE))
    return model.eval()


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tree_leaves(tensors)])


def error(got, want):
    return float((got - want).norm() / want.norm())


def step(model, x):
    y = model(x)
    return flat(y), flat(torch.autograd.grad(y.sin().sum(), list(model.parameters())))


class Margin(TorchDispatchMode):
    """How near a forward pass comes to a kink of an activation, or to a tie in a maximum."""

    least = 1.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.rstrip("_")
        gaps = [args[0] - kink for kink in KINKS.get(name, ())]
        result = func(*args, **(kwargs or {}))
        if name == "max_pool2d_with_indices":
            others = args[0].flatten(2).scatter(2, result[1].flatten(2), -torch.inf).view_as(args[0])
            gaps = [result[0] - func(others, *args[1:])[0]]
        self.least = min([self.least, *(float(gap.abs().where(gap != 0, 1).min()) for gap in gaps)])
        return result


@torch.no_grad()
def image_far_from_kinks(model):
    """Where rounding can flip a ReLU or a maximum, no two implementations have the same gradient."""

    def margin(x):
        with Margin() as mode:
            model(x)
        return mode.least

    return max(torch.randn(12, 1, *SHAPE), key=margin)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_matches_pytorch(device, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    build, norms_left = ARCHITECTURES[name]
    model = calibrated(build())
    x = image_far_from_kinks(model)
    exact = step(copy.deepcopy(model).double(), x.double())
    bounds = [8 * max(error(*pair), 1e-6) for pair in zip(step(model, x), exact, strict=True)]
    assert max(bounds) < 1e-3
    model, x = model.to(device), x.to(device)

    fused = gpuconv.fuse(model)
    with only_our_kernels(), Ops() as ops:
        assert error(flat(fused(x)), exact[0]) < bounds[0]
    assert sum("batch_norm" in op for op in ops.names) == norms_left

    with only_our_kernels():
        output, gradients = step(gpuconv.convert(model), x)
    assert error(output, exact[0]) < bounds[0]
    assert error(gradients, exact[1]) < bounds[1]
