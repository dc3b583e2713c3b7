"""The calls into cuDNN, as far as they go with no GPU: its real descriptors, and its header's argument order."""

import ctypes
import re
from ctypes import byref, c_int
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from gpuconv.check import cudnn, cudnn_pooling
from gpuconv.check.operands import make_operands
from gpuconv.check.verify import verify
from gpuconv.layers.case import Case, cases_of
from gpuconv.layers.reader import parse_shape

pytestmark = pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="this PyTorch has no cuDNN")
CPU, REAL_CALL = torch.device("cpu"), cudnn_pooling.call


@pytest.fixture(scope="module")
def header():
    package = next(entry for entry in metadata.distributions() if entry.name.startswith("nvidia-cudnn-cu"))
    text = "".join(package.locate_file(f"nvidia/cudnn/include/cudnn_{part}.h").read_text() for part in ("graph", "ops"))
    return re.sub(r"/\*.*?\*/", "", text, flags=re.S)


def fields(getter, descriptor, count):
    values = [c_int() for _ in range(count)]
    REAL_CALL(getter, descriptor, *map(byref, values))
    return [value.value for value in values]


class HostPooling:
    """cuDNN's two pooling calls on host memory, knowing only what the header and the descriptors say."""

    def __init__(self, header):
        self.header = header

    def constant(self, prefix, value):
        return re.search(rf"{prefix}(\w+)\s*= {value}\b", self.header)[1]

    def tensor(self, arguments, name):
        kind, *numbers = fields("cudnnGetTensor4dDescriptor", arguments[f"{name}Desc"], 9)
        dtype = getattr(torch, self.constant("CUDNN_DATA_", kind).lower())
        memory = (ctypes.c_char * (torch.Size(numbers[:4]).numel() * dtype.itemsize)).from_address(
            arguments[name].value
        )
        return torch.frombuffer(memory, dtype=dtype).as_strided(numbers[:4], numbers[4:])

    def pool(self, arguments, x):
        mode, _, *numbers = fields("cudnnGetPooling2dDescriptor", arguments["poolingDesc"], 8)
        mode, window = self.constant("CUDNN_POOLING_", mode), (numbers[:2], numbers[4:], numbers[2:4])
        return F.max_pool2d(x, *window) if mode == "MAX" else F.avg_pool2d(x, *window, False, "INCLUDE" in mode)

    def __call__(self, name, *values):
        if not name.startswith("cudnnPooling"):
            return REAL_CALL(name, *values)
        parameters = re.findall(r"(\w+)\s*[,)]", re.search(rf"{name}(\(.*?\));", self.header, re.S)[1])
        arguments = dict(zip(parameters, values, strict=True))
        x = self.tensor(arguments, "x").double().requires_grad_()
        scalar = ctypes.c_double if self.tensor(arguments, "x").dtype is torch.float64 else ctypes.c_float
        assert [ctypes.cast(arguments[key], ctypes.POINTER(scalar))[0] for key in ("alpha", "beta")] == [1, 0]
        y, given = self.pool(arguments, x), self.tensor(arguments, "y")
        if name == "cudnnPoolingForward":
            return given.copy_(y.detach())
        assert torch.equal(given, y.to(given.dtype))
        return self.tensor(arguments, "dx").copy_(torch.autograd.grad(y, x, self.tensor(arguments, "dy").double())[0])


@pytest.mark.parametrize(
    "shape",
    [
        "max_pool2d n=2 c=3 h=9 w=11 kh=3 kw=4 sh=2 sw=3 ph=1 pw=2",
        "avg_pool2d n=2 c=3 h=9 w=11 kh=3 kw=4 sh=2 sw=3 ph=1 pw=2",
        "avg_pool2d n=2 c=3 h=9 kh=3 sh=1 ph=1 count_include_pad=0",
        "adaptive_max_pool2d n=2 c=3 h=6 w=8 kh=1 kw=2",
    ],
)
def test_pooling_is_described_to_cudnn_as_its_header_asks(monkeypatch, header, shape):
    monkeypatch.setattr(cudnn_pooling, "call", HostPooling(header))
    monkeypatch.setattr(cudnn_pooling, "current_handle", lambda device: None)
    for case in cases_of([parse_shape(shape)], precisions=["float16", "bfloat16", "float32", "float64"]):
        assert not verify(case, cudnn_pooling.bind, CPU).failures, case


@pytest.mark.parametrize(
    "shape", ["max_pool2d c=2 h=9 kh=2 dh=2", "avg_pool2d c=2 h=9 kh=2 ceil_mode=1", "adaptive_avg_pool2d c=2 h=9 kh=2"]
)
def test_options_that_cudnn_lacks_are_refused(shape):
    with pytest.raises(cudnn_pooling.UnsupportedError):
        cudnn_pooling.describe_pooling(parse_shape(shape))


def test_a_failed_call_raises_with_cudnns_words():
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_BAD_PARAM"):
        cudnn_pooling.Descriptor("Tensor", "cudnnSetTensor4dDescriptor", 0, 0, -1, 1, 1, 1)


def test_a_tied_window_has_no_gradient_in_the_random_mode():
    case = Case(parse_shape("max_pool2d n=4 c=8 h=32 kh=4"), "dgrad", "bfloat16")
    operands = make_operands(case, CPU)
    windows = F.unfold(operands["x"].float().flatten(0, 1)[:, None], 4, stride=4)
    tied = (windows == windows.amax(1, keepdim=True)).sum(1) > 1
    assert tied.any() and torch.equal(operands["gradient"].flatten(0, 1).flatten(1) == 0, tied)


@pytest.mark.parametrize(("groups", "restrided"), [(1, False), (8, True)])
def test_a_convolution_that_pytorch_would_keep_from_cudnn_goes_there_in_channels_last(groups, restrided):
    case = Case(parse_shape(f"conv2d n=2 c=8 h=9 kh=3 groups={groups}"), "fprop", "float32")
    with FakeTensorMode():
        operands = {role: torch.empty(view.shape, device="cuda") for role, view in case.operands.items()}
        accepted = cudnn.for_cudnn(case.layer, operands)
        assert accepted["x"].is_contiguous(memory_format=torch.channels_last) == restrided


def test_a_convolution_that_never_reaches_cudnn_is_not_called_cudnn():
    case = Case(parse_shape("conv2d c=8 h=9 kh=3"), "fprop", "float32")
    operands = make_operands(case, CPU)
    assert cudnn.for_cudnn(case.layer, operands) is None
