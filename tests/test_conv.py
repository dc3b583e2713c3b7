"""conv2d, conv_transpose2d and fused_conv2d as users call them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuconv
from gpuconv.plan.planner import restrict
from gpuconv.shapes.conv import ACTIVATIONS
from tests.conv_cases import LAYOUTS, arrange, assert_exact, integers, precision_of


@pytest.fixture(params=["general", "igemm", None])
def kernels(request, device):
    """The general kernels, the implicit GEMM, and whatever tuned kernel the planner prefers."""
    with restrict(*filter(None, [request.param])), gpuconv.trace() as launches:
        yield device
    assert all((launch.family == "general") == (request.param == "general") for launch in launches)


@pytest.mark.parametrize("bias", [0, 1])
def test_the_worked_example_of_a_plus_shaped_filter(kernels, bias):
    x = torch.arange(1.0, 37, device=kernels).view(1, 1, 6, 6)
    w = x.new_tensor([[0, 1, 0], [1, 2, 1], [0, 1, 0]]).view(1, 1, 3, 3)
    y = gpuconv.conv2d(x, w, x.new_ones(1) if bias else None)
    assert (y[0, 0] - bias).tolist() == [
        [48, 54, 60, 66],
        [84, 90, 96, 102],
        [120, 126, 132, 138],
        [156, 162, 168, 174],
    ]


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "side"),
    [(1, 0, 1, 5), (2, 0, 1, 3), (1, 1, 1, 7), (2, 1, 1, 4), (1, 0, 2, 3), (1, 0, 3, 1)],
)
def test_the_worked_example_of_stride_padding_and_dilation(kernels, stride, padding, dilation, side):
    x, w = torch.arange(1.0, 50).view(1, 1, 7, 7), torch.ones(1, 1, 3, 3)
    y = gpuconv.conv2d(x.to(kernels), w.to(kernels), None, stride, padding, dilation)
    assert y.shape == (1, 1, side, side)
    assert_exact(y, F.conv2d(x.double(), w.double(), None, stride, padding, dilation))


@pytest.mark.parametrize(("dilation", "span"), [(1, 3), (2, 5), (3, 7)])
def test_a_dilated_filter_needs_exactly_its_span(kernels, dilation, span):
    x, w = torch.ones(1, 1, span, span, device=kernels), torch.ones(1, 1, 3, 3, device=kernels)
    assert gpuconv.conv2d(x, w, dilation=dilation).tolist() == [[[[9]]]]
    with pytest.raises(RuntimeError, match=f"spans {span}x{span}, more than the padded {span - 1}x{span} input"):
        gpuconv.conv2d(x[:, :, 1:], w, dilation=dilation)


def assert_matches_with_gradients(ours, theirs, tensors, device, dtype=torch.float32, layouts=("nchw", "nchw")):
    """Values, gradients and memory format, on small integers. `layouts` are the input's and all the others'."""

    def place(tensor, layout):
        tensor = tensor.to(device, dtype)
        return (arrange(tensor, layout) if tensor.dim() == 4 else tensor).requires_grad_()

    wide = [tensor.clone().requires_grad_() for tensor in tensors]
    given = [place(tensor, layouts[min(i, 1)]) for i, tensor in enumerate(tensors)]
    want, got = theirs(*wide), ours(*given)
    gradient = integers(*want.shape)
    assert_exact(got.detach(), want.detach())
    pairs = torch.autograd.grad(got, given, place(gradient, layouts[1])), torch.autograd.grad(want, wide, gradient)
    for result, expected in zip(*pairs, strict=True):
        assert_exact(result, expected)
    return got


@pytest.mark.parametrize("layouts", [("nchw", "nchw"), ("nhwc", "nhwc"), ("nchw", "nhwc"), ("nhwc+gaps", "nchw")])
@pytest.mark.parametrize(
    "options",
    [{"padding": "same", "dilation": (1, 3)}, {"padding": "valid", "stride": 2}, {"stride": [2], "padding": [4, 5]}],
)
def test_options_and_formats_follow_pytorch(device, options, layouts):
    tensors = integers(2, 10, 9, 11), integers(6, 10, 4, 2), integers(6)
    y = assert_matches_with_gradients(
        lambda *t: gpuconv.conv2d(*t, **options), lambda *t: F.conv2d(*t, **options), tensors, device, layouts=layouts
    )
    assert y.is_contiguous(memory_format=torch.channels_last if "nhwc" in "".join(layouts) else torch.contiguous_format)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", (3, 0), (4, 5)])
def test_padding_modes_match_the_module(device, mode, padding):
    module = torch.nn.Conv2d(9, 6, (4, 3), padding=padding, padding_mode=mode)
    tensors = integers(2, 9, 5, 6), integers(6, 9, 4, 3), integers(6)
    assert_matches_with_gradients(
        lambda *t: gpuconv.conv2d(*t, padding=padding, padding_mode=mode), module._conv_forward, tensors, device
    )


@settings(max_examples=40)
@given(data=st.data())
def test_any_transposed_convolution_agrees_with_pytorch(device, data):
    def two(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    kernel, stride, dilation, padding, size = two(1, 4), two(1, 4), two(1, 3), two(0, 2), two(5, 8)
    extra = tuple(data.draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation, strict=True))
    groups, channels, filters = (data.draw(st.sampled_from(choices)) for choices in ((1, 1, 3), (1, 8, 37), (2, 8, 35)))
    options = stride, padding, extra, groups, dilation
    tensors = (
        integers(2, channels * groups, *size),
        integers(channels * groups, filters, *kernel),
        integers(filters * groups),
    )
    with gpuconv.trace() as launches:
        assert_matches_with_gradients(
            lambda *t: gpuconv.conv_transpose2d(*t, *options), lambda *t: F.conv_transpose2d(*t, *options), tensors,
            device, torch.float16, (data.draw(st.sampled_from(LAYOUTS)),) * 2,
        )  # fmt: skip
    assert "general" not in [launch.family for launch in launches]


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("shape", [(4, 5, 6), (0, 4, 5, 6)], ids=["unbatched", "empty"])
def test_unbatched_and_empty_inputs(device, name, shape):
    tensors = integers(*shape), integers(4, 4, 3, 3), integers(4)
    assert_matches_with_gradients(getattr(gpuconv, name), getattr(F, name), tensors, device)


@pytest.mark.parametrize(("name", "padding"), [("conv2d", 2), ("conv_transpose2d", 0)])
def test_an_empty_batch_may_have_empty_planes(any_device, name, padding):
    functions = (partial(getattr(owner, name), padding=padding) for owner in (gpuconv, F))
    assert_matches_with_gradients(*functions, (integers(0, 2, 0, 0), integers(2, 2, 3, 3), integers(2)), any_device)


def test_one_output_channel_in_channels_last(device):
    tensors = integers(2, 64, 8, 8), integers(1, 64, 1, 1), integers(1)
    assert_matches_with_gradients(gpuconv.conv2d, F.conv2d, tensors, device, torch.float16, ("nhwc", "nhwc"))


@pytest.mark.parametrize(
    ("name", "shape", "kernel", "options"),
    [
        ("conv2d", (2, 34, 7, 17), 3, {"stride": (2**24, 1)}),
        ("conv2d", (1, 34, 8, 8), 3, {"stride": 1000}),
        ("conv_transpose2d", (1, 34, 2, 1), 1, {"stride": (131, 1), "dilation": (2**25, 1)}),
    ],
)
def test_huge_strides_and_dilations(device, name, shape, kernel, options):
    functions = (partial(getattr(owner, name), **options) for owner in (gpuconv, F))
    with gpuconv.trace() as launches:
        assert_matches_with_gradients(*functions, (integers(*shape), integers(34, 34, kernel, kernel)), device)
    assert max(launch.blocks for launch in launches) < 10_000


def test_no_input_channels_give_no_output_channels(any_device):
    tensors = integers(2, 0, 5, 5), integers(4, 0, 3, 3), integers(4)
    assert assert_matches_with_gradients(gpuconv.conv2d, F.conv2d, tensors, any_device).shape == (2, 0, 3, 3)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_activations_match_the_separate_ops(device, activation, dtype):
    wide = [(integers(*shape) / 4).requires_grad_() for shape in ((2, 8, 6, 7), (12, 8, 3, 3), (12,), (2, 12, 6, 7))]
    given = [tensor.detach().to(device, dtype).requires_grad_() for tensor in wide]
    want = getattr(F, activation)(F.conv2d(*wide[:3], padding=1) + wide[3])
    with precision_of("float32"):
        with torch.no_grad():
            inferred = gpuconv.fused_conv2d(*given[:3], padding=1, residual=given[3], activation=activation)
        trained = gpuconv.fused_conv2d(*given[:3], padding=1, residual=given[3], activation=activation)
        gradients = torch.autograd.grad(trained.sum(), given)
    torch.testing.assert_close([inferred.cpu(), trained.cpu()], [want.to(dtype)] * 2)
    for got, expected in zip(gradients, torch.autograd.grad(want.sum(), wide), strict=True):
        # The sums are exact; the activation's derivative has a float's error, in every one of up to 108 terms.
        torch.testing.assert_close(got.cpu(), expected.to(dtype), rtol=0, atol=108 * torch.finfo(torch.float32).eps)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_fused_activations_keep_a_nan(device, activation):
    x = torch.tensor([torch.nan, torch.inf, -100.0, 100.0], device=device).view(1, 1, 1, 4)
    y = gpuconv.fused_conv2d(x, torch.ones(1, 1, 1, 1, device=device), activation=activation)
    torch.testing.assert_close(y.cpu(), getattr(F, activation)(x.cpu().double()).float(), equal_nan=True)


def test_cpu_tensors_run_pytorch_outside_the_emulator():
    x, w = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)
    with gpuconv.trace() as launches:
        y = gpuconv.fused_conv2d(x, w, padding=1, activation="relu", padding_mode="reflect")
    assert launches == []
    assert torch.equal(y, F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), w).relu())


BAD = [
    ({"input": (1, 4, 6, 6)}, "input has 4 channels"),
    ({"input": (6, 6)}, r"input has shape \(6, 6\)"),
    ({"input": (2, 2, 0, 5), "padding": 2}, "only the batch and the channels may be empty"),
    ({"input": (1, 2, 2, 6), "stride": 2}, "add padding or lower the dilation"),
    ({"weight": (2, 2, 3)}, "needs 4 dimensions"),
    ({"weight": (0, 2, 3, 3)}, r"weight has shape \(0, 2, 3, 3\)"),
    ({"weight": (3, 1, 3, 3), "groups": 2}, "multiple of groups=2"),
    ({"bias": (3,)}, r"bias has shape \(3,\)"),
    ({"bias": (1, 2)}, r"bias has shape \(1, 2\)"),
    ({"stride": 0}, r"stride is \(0, 0\)"),
    ({"stride": 1.0}, "stride takes whole numbers, but got 1.0"),
    ({"stride": (1, 1, 1)}, "stride has 3 entries"),
    ({"padding": -1}, r"padding is \(-1, -1\)"),
    ({"padding": "full"}, "padding is 'full'"),
    ({"padding": "same", "stride": 2}, "needs stride 1"),
    ({"dilation": 0}, r"dilation is \(0, 0\)"),
    ({"groups": 0}, "groups is 0"),
    ({"op": "conv_transpose2d", "padding": "same"}, "padding takes whole numbers"),
    ({"op": "conv_transpose2d", "output_padding": 1}, "smaller than stride"),
    ({"op": "conv_transpose2d", "weight": (2, 0, 3, 3), "bias": (0,)}, "at least one output channel"),
    ({"stride": 2**63}, "must fit in 64 bits"),
    ({"op": "conv_transpose2d", "padding": 5}, "lower the padding"),
    ({"op": "conv_transpose2d", "weight": (3, 2, 3, 3)}, "input has 2 channels"),
]


@pytest.mark.parametrize(("changes", "message"), BAD)
def test_bad_arguments_raise_pytorchs_exception_before_any_launch(any_device, changes, message):
    options = {"op": "conv2d", "input": (1, 2, 6, 6), "weight": (2, 2, 3, 3), "bias": (2,), **changes}
    op, tensors = options.pop("op"), [torch.zeros(options.pop(name)) for name in ("input", "weight", "bias")]
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        getattr(F, op)(*tensors, **options)
    with gpuconv.trace() as launches, pytest.raises(theirs.type, match=message):
        getattr(gpuconv, op)(*(tensor.to(any_device) for tensor in tensors), **options)
    assert launches == []


def test_bad_tensors_and_names_are_refused_clearly(any_device):
    x, w = torch.zeros(1, 2, 4, 4, device=any_device), torch.zeros(2, 2, 3, 3, device=any_device)
    refusals = [
        (RuntimeError, "input is float32 but weight is float16", lambda: gpuconv.conv2d(x, w.half())),
        (RuntimeError, "input is int64; convert it", lambda: gpuconv.conv2d(x.long(), w.long())),
        (RuntimeError, "input is complex64; convert it", lambda: gpuconv.conv2d(x.cfloat(), w.cfloat())),
        (RuntimeError, "same device", lambda: gpuconv.conv2d(x, w.to("meta"))),
        (TypeError, "weight must be a Tensor, not list", lambda: gpuconv.conv2d(x, w.tolist())),
        (ValueError, "padding_mode is 'wrap'; choose from", lambda: gpuconv.conv2d(x, w, padding_mode="wrap")),
        (RuntimeError, "too wide", lambda: gpuconv.conv2d(x, w, padding=4, padding_mode="reflect")),
        (ValueError, "activation is 'tanh'; choose from", lambda: gpuconv.fused_conv2d(x, w, activation="tanh")),
        (RuntimeError, "residual has shape", lambda: gpuconv.fused_conv2d(x, w, residual=x)),
    ]
    for kind, message, call in refusals:
        with pytest.raises(kind, match=message):
            call()
