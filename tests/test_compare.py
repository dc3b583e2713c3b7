"""`compare`."""

import copy

import pytest
import torch
from torch import nn

import gpuconv
from gpuconv.models import comparison, replacements
from tests.model_cases import SMALL_NET_CALLS, SmallNet, images


@pytest.fixture
def model(any_device):
    return SmallNet().to(any_device, torch.float64)


@pytest.mark.parametrize("converted", [False, True])
def test_every_call_is_reported_with_its_kernel_and_error(model, device, capsys, converted):
    report = gpuconv.compare(gpuconv.convert(model) if converted else model, images().to(device))
    assert [(layer.name, layer.op) for layer in report] == [
        ("features.0", "conv2d"), ("features.2", "max_pool2d"), ("up", "conv_transpose2d"),
        ("forward", "avg_pool2d"), ("forward", "mean"),
    ]  # fmt: skip
    assert all(layer.kernels and layer.error < 1e-14 for layer in report)
    assert all((layer.seconds is not None) == (device.type == "cuda") for layer in report)
    printed = capsys.readouterr().out
    assert all(layer.name in printed and layer.kernels[0] in printed for layer in report)


@pytest.mark.parametrize(("factor", "error"), [(1.25, 0.25), (torch.nan, torch.nan)])
def test_a_wrong_layer_shows_in_its_own_row_only(model, device, monkeypatch, factor, error):
    monkeypatch.setitem(replacements.FUNCTIONS, torch.conv2d, lambda *args: gpuconv.conv2d(*args) * factor)
    errors = [layer.error for layer in gpuconv.compare(model, images().to(device))]
    assert errors == pytest.approx([error, 0, 0, 0, 0], nan_ok=True)


def test_the_slower_layers_can_be_skipped(model, device, monkeypatch, capsys):
    times = iter([(1, 2), (3, 2), (1, 2), (1, 2), (4, 2)])
    monkeypatch.setattr(comparison, "_seconds", lambda *_: next(times))
    x = images().to(device)
    slower = gpuconv.compare(model, x).slower
    assert slower == ["features.2", "forward"]
    assert "0.50x" in capsys.readouterr().out
    with gpuconv.trace() as launches:
        gpuconv.convert(model, skip=slower)(x)
    assert len(launches) == SMALL_NET_CALLS - 3


def test_a_layer_that_gpuconv_refuses_is_listed_for_skipping(any_device):
    model = nn.Sequential(nn.Conv2d(2, 2, 1, dtype=torch.complex64, device=any_device))
    assert gpuconv.compare(model, images().to(any_device, torch.complex64)).slower == ["0"]


def test_a_compiled_model_is_compared_eagerly(model, device):
    assert len(gpuconv.compare(torch.compile(model), images().to(device))) == SMALL_NET_CALLS


def test_the_model_is_untouched(device):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).to(device, torch.float64)
    state = copy.deepcopy(model.state_dict())
    gpuconv.compare(model, images().to(device))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert type(model[0]) is nn.Conv2d
    assert not model[0]._forward_hooks
