"""Which kernels depthwise layers get, and how those use memory at full size."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconv.backends.emulator.plans import sample
from gpuconv.layers.case import cases_of
from gpuconv.layers.reader import read_layers
from gpuconv.plan import planner
from gpuconv.plan.device import A100, H100, MAX_GRID, RTX_4090
from gpuconv.shapes import conv as shapes
from gpuconv.shapes.conv import PASSES
from gpuconv.shapes.view import dense

FAMILIES = frozenset({"depthwise", "depthwise_mma"})


def problem_of(pass_, input, size, stride=1, dilation=1, multiplier=1, dtype="float16", nhwc=False):
    x, w = dense(input, dtype, nhwc), dense((input[1] * multiplier, 1, size, size), dtype)
    geometry = (stride, stride), (size // 2 * dilation,) * 4, (dilation, dilation), input[1]
    forward = shapes.fprop(x, w, None, None, *geometry, channels_last=nhwc)
    if pass_ == "dgrad":
        return shapes.dgrad(forward.y, w, None, input[2:], *geometry, nhwc)
    return forward if pass_ == "fprop" else shapes.wgrad(x, forward.y, (size, size), *geometry, bias=True)


def assert_no_bank_conflicts(counters):
    reads = [counter for counter in counters if counter.access in ("shared_load", "ldmatrix")]
    busiest = max(reads, key=lambda counter: counter.requests)
    assert busiest.units <= 1.05 * busiest.ideal


@pytest.mark.parametrize("card", [H100, RTX_4090])
def test_every_depthwise_layer_of_the_benchmark_set_gets_a_depthwise_kernel(card):
    layers = [layer for layer in read_layers() if layer.class_.endswith("depthwise")]
    cases = cases_of(layers, precisions=["float16", "bfloat16", "tf32", "float32"])
    assert len(cases) > 500
    for case in cases:
        family = planner.choices(case.problem(), card)[0].variant.family
        assert family in FAMILIES, case
        if min(case.layer.kernel) >= 27 and case.layer.n > 1:
            assert (family == "depthwise_mma") == (case.precision != "float32"), case


def test_a_convolution_fused_with_pooling_is_left_to_other_kernels():
    with pytest.raises(planner.NoKernelError):
        planner.choices(problem_of("fprop", (2, 8, 8, 8), 7)._replace(pool=True), H100, FAMILIES)


@settings(max_examples=300)
@given(
    st.builds(
        problem_of,
        st.sampled_from(PASSES),
        st.tuples(*map(st.sampled_from, ([1, 7, 256], [2, 3, 58, 96, 1000], [1, 7, 19, 300], [1, 7, 64, 4001]))),
        st.sampled_from([1, 3, 5, 7, 13, 31]),
        st.sampled_from([1, 2, 4]),
        st.sampled_from([1, 2]),
        st.sampled_from([1, 2]),
        st.sampled_from(["float16", "float32"]),
        st.booleans(),
    ).filter(lambda problem: max(problem.x.numel, problem.y.numel) < 2**31),
    st.sampled_from([H100, A100, RTX_4090]),
)
def test_every_candidate_fits_its_card(problem, card):
    for candidate in planner.choices(problem, card, FAMILIES):
        launch = candidate.build().launches[0]
        assert launch.variant == candidate.variant
        assert launch.shared_bytes <= card.shared_per_block
        assert all(0 < size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True))


def test_a_problem_of_more_blocks_than_a_grid_has_is_left_to_other_kernels():
    x, w = dense((70000, 1, 50000, 7), "float16"), dense((1, 1, 5, 1), "float16")
    sparse = shapes.fprop(x, w, None, None, (1023, 1), (65535, 65535, 1500, 1500), (1, 1), 1)
    for problem in (sparse, problem_of("wgrad", (70000, 32, 7, 1), 3001)):
        with pytest.raises(planner.NoKernelError):
            planner.choices(problem, H100, FAMILIES)


@pytest.mark.parametrize(("pass_", "size"), [("fprop", 3), ("dgrad", 13), ("wgrad", 3)])
@pytest.mark.parametrize("nhwc", [False, True])
def test_blocks_stay_in_bounds_beyond_two_billion_elements(pass_, nhwc, size):
    problem = problem_of(pass_, (70000, 40, 28, 28), size, nhwc=nhwc)
    plan = planner.plan(problem, H100, FAMILIES)
    assert problem.x.numel > 2**31
    # Every block of wgrad walks from one end of the tensors to the other.
    assert all(sample(problem, plan, H100, 1 if pass_ == "wgrad" else 2))


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("nhwc", [False, True])
@pytest.mark.parametrize(
    ("side", "size", "stride"), [(56, 3, 1), (14, 3, 1), (7, 3, 1), (56, 5, 2), (14, 5, 2), (28, 7, 1)]
)
def test_real_layers_read_whole_sectors_without_bank_conflicts(pass_, nhwc, side, size, stride):
    problem = problem_of(pass_, (128, 192, side, side), size, stride, nhwc=nhwc)
    counters = sample(problem, planner.plan(problem, H100), H100, 1)[0]
    loads = next(counter for counter in counters if counter.access == "block_load")
    assert loads.bytes >= 0.9 * 32 * loads.units
    assert_no_bank_conflicts(counters)


@pytest.mark.parametrize(("side", "size", "stride"), [(112, 3, 2), (14, 5, 2), (56, 7, 1)])
def test_float32_lanes_two_columns_apart_use_every_bank(side, size, stride):
    problem = problem_of("fprop", (128, 96, side, side), size, stride, dtype="float32")
    assert_no_bank_conflicts(sample(problem, planner.plan(problem, H100), H100, 1)[0])
