"""Pooling under autograd, autocast, tracing and compilation."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import gpuconv
from gpuconv.ops import pool as ops
from tests.pool_cases import Pool

SHAPE = (1, 2, 5, 4)
CASES = [Pool(SHAPE, 3, 2, 1, ceil_mode=True, average=(False, None)), Pool(SHAPE, output=(3, 5)), Pool(SHAPE)]
WINDOW = CASES[0].window


def network(module, x):
    y = module.avg_pool2d(module.max_pool2d(x, 3, 2, 1), 2, 1, 1)
    return module.adaptive_avg_pool2d(y, 1) + module.adaptive_max_pool2d(y, (2, 3)) + module.avg_pool2d(y, y.shape[2:])


def assert_trains_like_pytorch(function, x):
    reference = x.detach().cpu().double().requires_grad_()
    y, want = function(x), network(F, reference)
    got = y, *torch.autograd.grad(y.sum(), x)
    for result, expected in zip(got, (want, *torch.autograd.grad(want.sum(), reference)), strict=True):
        torch.testing.assert_close(result.cpu(), expected.float())


@pytest.mark.parametrize("op", ["max", "avg"])
@pytest.mark.parametrize("case", CASES, ids=["sliding", "adaptive", "global"])
def test_first_and_second_gradients_match_finite_differences(device, op, case):
    x = torch.randn(SHAPE, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: case.apply(gpuconv, op, x), x)
    assert torch.autograd.gradgradcheck(lambda x: case.apply(gpuconv, op, x), x)


def test_the_registered_ops_pass_opcheck(device):
    x = torch.randn(2, 3, 5, 4, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    y, index = ops.max_forward(x.detach(), WINDOW, "compact")
    y.requires_grad_()
    for operator, arguments in [
        (ops.max_forward, (x, WINDOW, "none")),
        (ops.max_forward, (x, (2, 2), "plane")),
        (ops.max_backward, (y, index, (5, 4), WINDOW, True)),
        (ops.max_pick, (x, index, WINDOW)),
        (ops.avg_forward, (x, WINDOW, False, None)),
        (ops.avg_backward, (y, (5, 4), WINDOW, True, 3, True)),
    ]:
        torch.library.opcheck(operator.op, arguments)


def test_the_backward_op_refuses_an_index_of_another_shape(any_device):
    y = torch.ones(1, 2, 3, 3, device=any_device)
    with pytest.raises(RuntimeError, match="pass what the forward op returned"):
        ops.max_backward(y, y[:, :1].long(), (5, 4), WINDOW, False)


@pytest.mark.parametrize(("kernel", "dtype"), [(16, torch.uint8), (17, torch.int64)])
def test_training_saves_only_an_index_and_a_byte_where_the_window_allows(device, kernel, dtype):
    x = torch.randn(1, 2, 20, 20, device=device, requires_grad=True)
    y = gpuconv.max_pool2d(x, kernel, 1)
    assert [(saved.dtype, saved.shape) for saved in y.grad_fn.saved_tensors] == [(dtype, y.shape)]
    assert not gpuconv.avg_pool2d(x, kernel, 1).grad_fn.saved_tensors


def test_inference_writes_no_index(device):
    with gpuconv.trace() as launches, torch.no_grad():
        gpuconv.max_pool2d(torch.randn(1, 2, 6, 6, device=device, requires_grad=True), 2)
    assert [role for _, role in launches[0].arguments.pointers] == ["x", "y"]


def test_backward_is_deterministic_even_for_adaptive_windows(device):
    x = torch.randn(2, 3, 9, 11, device=device, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        y = gpuconv.adaptive_avg_pool2d(x, (13, 4)) * gpuconv.adaptive_max_pool2d(x, (13, 4))
        first, second = (torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_leaves_the_dtype_alone(device, dtype):
    x = torch.randn(1, 2, 8, 8, device=device, dtype=dtype)
    with torch.autocast(device.type, torch.bfloat16):
        assert network(gpuconv, x).dtype == network(F, x).dtype == dtype


def test_one_compiled_graph_serves_every_size(device):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: network(gpuconv, x), backend=backend, dynamic=True, fullgraph=True)
    for size in 11, 14, 17:
        assert_trains_like_pytorch(compiled, torch.randn(2, 3, size, size + 2, device=device, requires_grad=True))
    assert backend.frame_count == 1


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
def test_a_traced_graph_keeps_no_index_and_still_trains(device):
    x = torch.randn(2, 3, 6, 6, device=device, requires_grad=True)
    traced = torch.jit.trace(lambda x: gpuconv.max_pool2d(x, 3, 2, 1), x)
    got, want = (torch.autograd.grad(y.sum(), x)[0] for y in (traced(x), F.max_pool2d(x, 3, 2, 1)))
    assert torch.equal(got, want)


def test_a_tensor_subclass_sees_the_call_and_keeps_its_type(device):
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(1, 2, 4, 4, device=device).as_subclass(Watched)
    for function in gpuconv.max_pool2d, gpuconv.avg_pool2d, gpuconv.adaptive_max_pool2d, gpuconv.adaptive_avg_pool2d:
        seen = []
        assert type(function(x, 2)) is Watched
        assert seen == [function]
