"""gpuconv.nn, `convert` and `revert`."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import max_pool2d as aliased
from torch.overrides import _get_current_function_mode

import gpuconv
from tests.model_cases import (
    SMALL_NET_CALLS,
    SmallNet,
    assert_close,
    assert_trains_alike,
    images,
    only_our_kernels,
    twins,
)

LAYERS = [
    ("Conv2d", dict(in_channels=2, out_channels=4, kernel_size=(3, 2), stride=2, padding=1, groups=2)),
    ("Conv2d", dict(in_channels=2, out_channels=3, kernel_size=4, padding="same", padding_mode="reflect", bias=False)),
    ("ConvTranspose2d", dict(in_channels=2, out_channels=3, kernel_size=3, stride=2, output_padding=1, dilation=2)),
    ("MaxPool2d", dict(kernel_size=3, stride=2, padding=1, ceil_mode=True, return_indices=True)),
    ("AvgPool2d", dict(kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False)),
    ("AvgPool2d", dict(kernel_size=2, divisor_override=3)),
    ("AdaptiveMaxPool2d", dict(output_size=(4, None), return_indices=True)),
    ("AdaptiveAvgPool2d", dict(output_size=4)),
]


@pytest.mark.parametrize(("name", "arguments"), LAYERS)
def test_a_layer_has_the_repr_state_and_results_of_its_stock_base(device, name, arguments):
    ours, stock = (getattr(home, name)(**arguments).double() for home in (gpuconv.nn, nn))
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    x = images()
    assert_close(ours.to(device)(x.to(device)), stock(x))


def test_a_transposed_layer_takes_an_output_size(device):
    ours, stock = twins(nn.ConvTranspose2d(2, 2, 3, stride=2), device)
    x = images()
    assert_close(ours(x.to(device), output_size=(14, 13)), stock(x, output_size=(14, 13)))


@pytest.mark.parametrize(("name", "reduce"), [("GlobalAvgPool2d", torch.mean), ("GlobalMaxPool2d", torch.amax)])
def test_a_global_pool_survives_convert_and_reverts_to_an_adaptive_one(device, name, reduce):
    layer, x = gpuconv.convert(getattr(gpuconv.nn, name)()), images()
    assert repr(layer) == f"{name}()"
    assert_close(layer(x.to(device)), reduce(x, (2, 3), True))
    assert type(gpuconv.revert(layer)) is getattr(nn, name.replace("Global", "Adaptive"))
    assert_close(layer(x), reduce(x, (2, 3), True))


def classes(model):
    return [type(module) for module in model.modules()]


def launches_of(model, x):
    with gpuconv.trace() as launches:
        model(x)
    return len(launches)


def test_convert_keeps_parameters_strides_hooks_keys_and_the_optimiser(device):
    model = SmallNet().to(device, torch.float64, memory_format=torch.channels_last)
    optimiser, seen = torch.optim.SGD(model.parameters(), 0.1), []
    model.features[0].register_forward_hook(lambda module, *_: seen.append(module))

    def identity():
        parameters = [(id(p), p.data_ptr(), p.stride()) for p in model.parameters()]
        return (
            parameters,
            list(model.state_dict()),
            repr(model),
            list(model.modules()),
            inspect.signature(model.forward),
        )

    before, weight = identity(), model.up.weight.detach().clone()
    assert gpuconv.convert(model) is model
    assert identity() == before
    model(images().to(device)).sum().backward()
    optimiser.step()
    assert seen == [model.features[0]]
    assert_close(model.up.weight, weight - 0.1 * model.up.weight.grad)


def test_converting_twice_changes_nothing_and_revert_restores_every_class(device):
    model = SmallNet().to(device, torch.float64)
    stock, converted = classes(model), classes(gpuconv.convert(model))
    assert classes(gpuconv.convert(model)) == converted
    assert launches_of(model, images().to(device)) == SMALL_NET_CALLS
    assert classes(gpuconv.revert(model)) == stock
    assert launches_of(model, images().to(device)) == 0
    assert b"gpuconv" not in pickle.dumps(model)
    assert torch.jit.script(model)(images().to(device)).shape == (2, 4)


def test_a_converted_model_runs_on_pytorch_for_cpu_tensors():
    model, reference = twins(SmallNet(), "cpu")
    x = images()
    assert launches_of(model, x) == 0
    assert torch.equal(model(x), reference(x))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias)


class Padded(nn.MaxPool2d):
    def forward(self, x):
        return super().forward(F.pad(x, (0, 1, 0, 1)))


class Preset(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 1)


def through_a_helper(x):
    return torch.nn.functional.avg_pool2d(x, 2)


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class HeldAxes(nn.Module):
    axes = (2, 3)

    def forward(self, x):
        return x.mean(self.axes)


CALLERS = {
    "a subclass with its own forward": lambda: Standardised(2, 3, 3),
    "a subclass that calls super": lambda: Padded(2),
    "a subclass that only sets arguments": Preset,
    "a lazy layer": lambda: nn.LazyConv2d(3, 3),
    "a helper function": lambda: Holder(lambda x: through_a_helper(x)),
    "an alias": lambda: Holder(lambda x: aliased(x, 2)),
    "a partial": lambda: Holder(partial(F.adaptive_max_pool2d, output_size=2)),
    "torch.max_pool2d": lambda: Holder(lambda x: torch.max_pool2d(x, [2, 2])),
    "indices": lambda: Holder(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "adaptive indices": lambda: Holder(lambda x: torch.mul(*F.adaptive_max_pool2d_with_indices(x, 2))),
    "keywords": lambda: Holder(lambda x: F.conv2d(input=x, weight=x[:, :, :2, :2], padding="valid")),
    "a mean": lambda: Holder(lambda x: torch.mean(x, dim=[-1, -2], keepdim=True)),
    "a mean over held axes": HeldAxes,
    "an fx graph": lambda: torch.fx.symbolic_trace(SmallNet()),
}


@pytest.mark.parametrize("name", CALLERS)
def test_convert_catches(device, name):
    model = gpuconv.convert(nn.Sequential(nn.PReLU(), CALLERS[name]()).to(device, torch.float64))
    x = images()
    with only_our_kernels():
        model(x.to(device))
    assert_trains_alike(model, gpuconv.revert(copy.deepcopy(model)).cpu(), x, device)


def test_other_means_stay_on_pytorch(any_device):
    def means(x):
        return x.mean((1, 2)), x.mean(), x[None].mean((2, 3)), x[0].mean((-2, -1)), x.mean((2, 3), dtype=torch.float32)

    model, x = gpuconv.convert(Holder(means)), images().to(any_device)
    assert launches_of(model, x) == 0
    torch.testing.assert_close(model(x), means(x), rtol=0, atol=0)


def test_a_reverted_graph_keeps_its_padding_modes(device):
    model, reference = twins(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"), SmallNet()), device)
    graph, x = gpuconv.revert(torch.fx.symbolic_trace(model)), images()
    assert launches_of(graph, x.to(device)) == 0
    assert_close(graph(x.to(device)), reference(x))
    assert_trains_alike(gpuconv.convert(graph), reference, x, device)


def test_a_feature_extractor_stays_converted_in_both_modes(device):
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = gpuconv.convert(extraction.create_feature_extractor(SmallNet(), ["mean"]).to(device, torch.float64))
    for training in (True, False):
        assert launches_of(model.train(training), images().to(device)) == SMALL_NET_CALLS


def test_a_method_other_than_forward_is_redirected_too(device):
    class Headed(nn.Module):
        def forward_head(self, x):
            return F.adaptive_avg_pool2d(x, 1)

    with only_our_kernels():
        gpuconv.convert(Headed()).forward_head(images().to(device))


def test_the_function_mode_is_off_in_children_and_after_an_error(any_device):
    modes = []
    model = SmallNet().to(any_device, torch.float64)
    model.features.append(Holder(lambda x: modes.append(_get_current_function_mode()) or x))
    gpuconv.convert(model)(images().to(any_device))
    with pytest.raises(RuntimeError, match="channels"):
        model(images(c=3).to(any_device))
    assert [*modes, _get_current_function_mode()] == [None, None]


@pytest.mark.parametrize(
    ("skip", "left"), [(["up"], 1), ("features", 2), (["forward"], 2), ([nn.MaxPool2d, "features.0"], 2), ([""], 5)]
)
def test_skipped_layers_stay_on_pytorch(any_device, skip, left):
    model, reference = twins(SmallNet(), any_device)
    x = images()
    assert launches_of(gpuconv.convert(model, skip), x.to(any_device)) == SMALL_NET_CALLS - left
    assert launches_of(pickle.loads(pickle.dumps(model)), x.to(any_device)) == SMALL_NET_CALLS - left
    assert_close(model(x.to(any_device)), reference(x))


def test_skip_takes_one_module(device):
    model = SmallNet().to(device, torch.float64)
    assert launches_of(gpuconv.convert(model, model.up), images().to(device)) == SMALL_NET_CALLS - 1


@pytest.mark.parametrize(
    ("skip", "error", "message"),
    [(["up", "nowhere"], ValueError, "nowhere"), ([3], TypeError, "holds 3"), ([nn.ReLU()], ValueError, "ReLU")],
)
def test_a_bad_skip_changes_nothing(skip, error, message):
    model = SmallNet()
    stock = classes(model)
    with pytest.raises(error, match=message):
        gpuconv.convert(model, skip)
    assert classes(model) == stock


@pytest.mark.parametrize("function", ["convert", "revert", "fuse", "compare"])
def test_only_python_modules_are_taken(function):
    with pytest.raises(TypeError, match="not OrderedDict"):
        getattr(gpuconv, function)(SmallNet().state_dict())
    with pytest.raises(TypeError, match="TorchScript"):
        getattr(gpuconv, function)(torch.jit.script(nn.Conv2d(1, 1, 1)))
