"""The depthwise kernels that run on tensor cores."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconv.backends.emulator.switch import stand_in_for
from gpuconv.shapes.conv import PASSES
from tests.conv_cases import CARDS, LAYOUTS, SMALL_CARD, check_pass, precision_of
from tests.test_depthwise import depthwise

ONLY = ["depthwise_mma"]


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("input", "size"), [((9, 8, 7, 7), 13), ((3, 8, 14, 14), 27), ((1, 8, 24, 40), 9)])
def test_large_filters(device, pass_, precision, layout, input, size):
    with precision_of(precision) as dtype:
        launches = check_pass(depthwise(input, size, padding=size // 2), pass_, device, dtype, layout, ONLY)
    assert precision in launches[0].kernel


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("input", "size"), [((2, 16, 75, 21), 7), ((1, 8, 9, 200), (5, 31))], ids=["high", "wide"])
def test_a_block_walks_over_many_tiles(device, pass_, layout, input, size):
    with stand_in_for(SMALL_CARD):
        check_pass(depthwise(input, size, padding="same"), pass_, device, torch.float16, layout, ONLY)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_padding_modes_and_the_fused_epilogue(device, layout, mode):
    case = depthwise((2, 8, 16, 19), (8, 7), padding="same", padding_mode=mode)
    check_pass(case, "fprop", device, torch.bfloat16, layout, ONLY, residual=True, activation="leaky_relu")
    check_pass(replace(case, kernel=(7, 6)), "wgrad", device, torch.float16, layout, ONLY)


@st.composite
def cases(draw):
    kernel = draw(st.tuples(*[st.sampled_from([7, 4, 5, 8, 9, 15, 17, 31])] * 2))
    padding = [draw(st.sampled_from([taps // 2, 0, 1, taps + 1])) for taps in kernel]
    size = [max(draw(st.integers(2, 24)), taps - 2 * pad) for taps, pad in zip(kernel, padding, strict=True)]
    return depthwise((draw(st.integers(1, 3)), 8, *size), kernel, padding=tuple(padding), bias=draw(st.booleans()))


@settings(max_examples=60)
@given(
    cases(),
    st.sampled_from(PASSES),
    st.sampled_from(["nchw", "nchw+offset", "nchw+gaps", "nhwc", "nhwc+slice"]),
    st.sampled_from(CARDS),
)
def test_any_large_filter(device, case, pass_, layout, card):
    with stand_in_for(card):
        check_pass(case, pass_, device, torch.float16, layout, ONLY)
