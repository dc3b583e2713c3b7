"""`fuse`: what joins a convolution's kernel, and what must not."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_map

import gpuconv
from gpuconv.models.conversion import clone
from gpuconv.models.fused import FusedConv2d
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


WHOLLY_FUSED = {
    "BatchNorm": (lambda n, x: n.norm(n.a(x)), 1),
    "a residual block": (residual_block, 1),
    "a projected shortcut": (projected_block, 2),
    "the residual first": (lambda n, x: F.silu(torch.add(x, n.b(x))), 1),
    "a pool": (lambda n, x: F.max_pool2d(n.norm(n.a(x)).relu_(), 2), 1),
    "a pool before ReLU": (lambda n, x: F.relu(F.max_pool2d(n.a(x), 2)), 1),
    "scales and shifts": (lambda n, x: (n.scale.exp() * n.b(x) - n.scale) / 3 + 1, 1),
    "a slope": (lambda n, x: F.leaky_relu(F.dropout(n.a(x), training=n.training), 0.3), 1),
    "a shared layer": (lambda n, x: n.other_norm(n.a(n.a(n.norm(n.a(x))))), 3),
    "a computed filter": (lambda n, x: n.norm(F.conv2d(x, n.a.weight - n.a.weight.mean())), 1),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", WHOLLY_FUSED)
def test_only_convolutions_are_left_of(device, name, memory_format):
    wiring, count = WHOLLY_FUSED[name]
    x = images(h=7).contiguous(memory_format=memory_format)
    assert check_fused(Net(wiring), device, x) == ["conv2d"] * count


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(),
        nn.ReLU6(),
        nn.LeakyReLU(0.2),
        nn.SiLU(True),
        nn.GELU(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.Sigmoid(),
    ],
    ids=repr,
)
def test_an_activation_joins_the_kernel(device, activation):
    convolution = nn.Conv2d(2, 4, 3, padding=1, groups=2, padding_mode="reflect")
    model = nn.Sequential(convolution, nn.BatchNorm2d(4), nn.Identity(), nn.Dropout(), activation)
    assert check_fused(model, device, 8 * images()) == ["conv2d"]


def test_batch_norm_folds_into_a_grouped_transposed_convolution(device):
    model = nn.Sequential(nn.ConvTranspose2d(2, 6, 3, 2, groups=2), nn.BatchNorm2d(6))
    assert check_fused(model, device) == ["conv2d_dgrad"]


def test_a_parametrised_filter_is_computed_once(device):
    model = nn.Sequential(parametrizations.weight_norm(nn.Conv2d(2, 2, 3)), nn.BatchNorm2d(2))
    assert check_fused(model, device) == ["conv2d"]


def overwritten_input(net, x):
    x += net.a(x)
    return x.relu()


def overwritten_alias(net, x):
    y = net.a(x)
    view = y[:, :1]
    y += net.b(x)
    return y, view


def residual_changed_on_the_way(net, x):
    y = net.a(x)
    x.mul_(2)
    return y + x


def activation_as_a_statement(net, x):
    y = net.a(x)
    net.relu(y)
    return net.norm(y)


def shape_before_the_pool(net, x):
    y = net.a(x)
    return F.interpolate(F.max_pool2d(y, 2), y.shape[2:])


def assigned_slice(net, x):
    y = net.a(x)
    y[:, 0] = 1
    return net.norm(y)


def accumulator(net, x):
    total = net.scale * 0
    total += x[:1, :, :1, :1].sum(0)
    return net.a(x) * total


def type_check(net, x):
    y = net.a(x)
    return net.norm(y) if isinstance(y, torch.Tensor) else -y


def counter(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    return net.a(x) * net.calls


def running_buffer(net, x):
    net.norm.running_mean.add_(1)
    return net.norm(net.a(x))


def autocast_block(net, x):
    with torch.autocast(net.a._parameters["weight"].device.type, torch.bfloat16):
        mixed = x.float() @ x.float().mT
    return net.a(x), mixed.element_size()


HAZARDS = {
    "a second reader before BatchNorm": lambda n, x: (n.norm(y := n.a(x)), y),
    "a second reader before the activation": lambda n, x: (y := n.norm(n.a(x))).relu() + y,
    "an output added to itself": lambda n, x: (y := n.a(x)) + y,
    "a broadcast residual": lambda n, x: (x[:, :, :1] + n.a(x)).relu(),
    "a residual that widens the output": lambda n, x: (lambda small: n.b(small) + x)(x[:, :, :1]),
    "a number as residual": lambda n, x: (lambda size: n.a(x) + size)(x.shape[0]),
    "a residual of another dtype": lambda n, x: x.float() + n.a(x),
    "a residual in the other format": lambda n, x: x.contiguous(memory_format=torch.channels_last) + n.a(x),
    "a scaled add": lambda n, x: torch.add(n.a(x), x, alpha=2),
    "a constant along the width": lambda n, x: n.a(x)[..., :2].clone() * n.b(x[..., :2]).mul(n.scale.flatten()),
    "a subtraction from a constant": lambda n, x: 1 - n.a(x),
    "BatchNorm after the activation": lambda n, x: n.norm(n.a(x).relu()),
    "a pool before SiLU": lambda n, x: F.silu(F.max_pool2d(n.a(x), 2)),
    "another pool": lambda n, x: F.max_pool2d(n.a(x), 2, ceil_mode=True),
    "the tanh form of GELU": lambda n, x: F.gelu(n.a(x), approximate="tanh"),
    "a filter made from the input": lambda n, x: n.norm(F.conv2d(x, x[:, :, :3, :3])),
    "a branch on values": lambda n, x: n.norm(n.a(x)) if x.sum() > 0 else n.b(x),
    **{
        function.__name__.replace("_", " "): function
        for function in (
            overwritten_input, overwritten_alias, residual_changed_on_the_way, activation_as_a_statement,
            shape_before_the_pool, assigned_slice, accumulator, type_check, counter, running_buffer, autocast_block,
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("name", HAZARDS)
def test_results_survive(device, name):
    check_fused(Net(HAZARDS[name]), device, images(h=7))


def test_batch_statistics_are_not_folded(device):
    check_fused(nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, track_running_stats=False)), device)


def test_fresh_random_numbers_stay_fresh(device):
    fused = gpuconv.fuse(Net(lambda n, x: n.a(x) + torch.randn_like(n.scale)).to(device, torch.float64).eval())
    x = images().to(device)
    assert not torch.equal(fused(x), fused(x))


def test_a_fold_that_would_overflow_float16_is_left_out(device):
    model = nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)).eval()
    nn.init.constant_(model[0].weight, 1024)
    nn.init.constant_(model[1].weight, 1024)
    fused = gpuconv.fuse(model.to(device, torch.float16))
    assert fused(torch.full((1, 1, 1, 1), 2.0**-12, dtype=torch.float16, device=device)).item() == 256


def test_an_untraceable_model_is_fused_part_by_part_and_keeps_its_structure(device):
    def wiring(net, x):
        assert isinstance(net.blocks[0], Net)
        assert net.blocks[0].a.out_channels == len(x)
        return net.blocks(x)

    model = Net(wiring, blocks=nn.Sequential(Net(residual_block), Net(projected_block)))
    assert check_fused(model, device) == ["conv2d"] * 3


def test_blocks_that_untraceable_code_calls_one_by_one_are_fused_and_stored_once(device):
    def wiring(net, x):
        return [x := block(x) for block in net.blocks[: len(x)]]

    model = Net(wiring, blocks=nn.Sequential(Net(residual_block), Net(projected_block)))
    assert check_fused(model, device) == ["conv2d"] * 3
    folded = [m for m in gpuconv.fuse(model).modules() if isinstance(m, FusedConv2d) and m.tail.add]
    assert len(folded) == 2


def test_an_untraceable_child_does_not_stop_its_parent(device):
    child = Net(lambda n, x: n.block(x) if len(x) else x, block=Net(residual_block))
    assert check_fused(Net(lambda n, x: residual_block(n, n.child(x)), child=child), device) == ["conv2d"] * 2


def padded_to_even(x):
    return F.pad(x, (0, 0, 0, 1)) if x.shape[2] % 2 else x


class Even(nn.Conv2d):
    def forward(self, x):
        return super().forward(padded_to_even(x))


@pytest.mark.parametrize("height", [6, 7])
def test_an_untraceable_helper_function_does_not_stop_its_layer(device, height):
    model, x, helper = nn.Sequential(Even(2, 2, 3), nn.BatchNorm2d(2)), images(h=height), padded_to_even
    assert check_fused(model, device, x) == ["constant_pad_nd"] * (height % 2) + ["conv2d"]
    assert padded_to_even is helper
    assert_close(pickle.loads(pickle.dumps(gpuconv.fuse(model)))(x.to(device)), model(x.to(device)))


def test_a_list_that_the_model_fills_gets_real_tensors(device):
    model = Net(lambda n, x: n.seen.append(y := n.a(x)) or n.norm(y), seen=[])
    fused = gpuconv.fuse(model.to(device, torch.float64).eval())
    fused(images().to(device))
    assert [type(item) for item in fused.model.seen] == [torch.Tensor]


def test_an_attribute_set_by_the_parent_is_read_on_every_call(device):
    class Parent(Net):
        def forward(self, x):
            self.child.gain = len(x)
            return self.child(x)

    check_fused(Parent(None, child=Net(lambda n, x: n.a(x) * n.gain, gain=1)), device)


@pytest.mark.parametrize("extra", [(None,), (images(),), (images(), images())], ids=["None", "required", "optional"])
def test_arguments_that_were_not_traced_are_honoured(device, extra):
    class Optional(Net):
        def forward(self, x, shift, mask=None):
            y = self.norm(self.a(x))
            y = y if shift is None else y + shift
            return y if mask is None else y * mask

    check_fused(Optional(None), device, images(), *extra)


def test_hooks_still_run(device):
    model = Net(residual_block)
    model.a.register_forward_hook(lambda module, inputs, output: output * 2)
    model.relu.register_forward_pre_hook(lambda module, inputs: inputs[0] - 1)
    check_fused(model, device)


def test_a_pruned_model_fuses(device):
    model = Net(residual_block)
    prune.l1_unstructured(model.a, "weight", 0.5)
    check_fused(model, device)


def test_an_input_that_requires_a_gradient_gets_it(device):
    model = with_statistics(Net(WHOLLY_FUSED["a pool"][0])).double()
    x = images().requires_grad_()
    want = torch.autograd.grad(model(x).sum(), x)
    assert_close(torch.autograd.grad(gpuconv.fuse(model.to(device))(x.to(device)).sum(), x), want)


def test_the_original_is_untouched_and_shares_nothing(device):
    model = with_statistics(Net(projected_block)).to(device, torch.float64)
    state, classes, x = copy.deepcopy(model.state_dict()), [type(m) for m in model.modules()], images().to(device)
    fused, want = gpuconv.fuse(model), model(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [type(m) for m in model.modules()] == classes
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.a.weight.data.zero_()
    assert_close(fused(x), want)


@pytest.mark.parametrize("wiring", [projected_block, overwritten_alias])
def test_a_fused_model_is_copied_pickled_and_moved(device, wiring):
    model = with_statistics(Net(wiring))
    fused, x = gpuconv.fuse(model), images()
    for twin in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        with Ops() as ops:
            got = twin.to(device, torch.float64)(x.to(device))
        torch.testing.assert_close(got, model.double()(x), check_device=False, rtol=1e-5, atol=1e-6)
        assert not any("batch_norm" in name for name in ops.names)


def test_on_the_cpu_a_fused_model_keeps_the_output_contiguous():
    model, x = with_statistics(Net(residual_block)).double(), images()
    got = gpuconv.fuse(model)(x)
    assert got.is_contiguous()
    assert_close(got, model(x))


def test_a_dense_layer_is_one_launch_with_nothing_to_repack(device):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).to(device, torch.float16).eval()
    with gpuconv.trace() as launches:
        gpuconv.fuse(model)(images(c=16).to(device, torch.float16))
    assert len(launches) == 1


def test_skipped_layers_stay_on_pytorch(device):
    model, x = with_statistics(Net(projected_block)).to(device, torch.float64), images().to(device)
    with gpuconv.trace() as launches:
        assert_close(gpuconv.fuse(model, skip=["a"])(x), model(x))
    assert len(launches) == 1


@pytest.mark.parametrize("layer", [nn.LazyConv2d(2, 1), nn.Conv2d(2, 2, 1, device="meta")], ids=["lazy", "meta"])
def test_weights_without_values_are_refused(layer):
    with pytest.raises(ValueError, match="weight has no values"):
        gpuconv.fuse(layer.eval())


def test_a_fused_model_cannot_be_reverted():
    with pytest.raises(TypeError, match="fused already"):
        gpuconv.revert(gpuconv.fuse(Net(residual_block).eval()))


def test_under_autocast_a_float32_residual_still_promotes_the_sum(device):
    model, x = with_statistics(Net(lambda n, x: n.norm(n.a(x)) + x)).to(device), images().to(device, torch.float32)
    fused = gpuconv.fuse(model)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(fused(x), model(x), rtol=0, atol=0.05)


def test_training_mode_is_refused():
    model = Net(residual_block).eval()
    with pytest.raises(RuntimeError, match="inference only"):
        gpuconv.fuse(model).train()
    model.norm.train()
    with pytest.raises(ValueError, match=r"norm is in training mode; call model\.eval\(\)"):
        gpuconv.fuse(model)
