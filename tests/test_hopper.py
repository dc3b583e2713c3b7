"""The wgmma kernels. On a card without wgmma they are tested on the emulator only."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gpuconv
from gpuconv.backends.emulator.switch import stand_in_for
from gpuconv.plan.device import H100
from gpuconv.plan.planner import NoKernelError
from gpuconv.plan.table import VARIANTS
from gpuconv.shapes.conv import PASSES
from tests.conv_cases import SMALL_CARD, Conv, check_pass, convolutions, precision_of

HOPPER = [name for name, variant in VARIANTS.items() if variant.hopper]


@pytest.fixture
def hopper():
    """Always the emulator: an unproven kernel can hang a card, so only `make gpu` runs one there, under a watchdog."""
    with gpuconv.emulate():
        yield torch.device("cpu")


@pytest.mark.parametrize("name", HOPPER)
def test_every_variant_agrees_with_pytorch(hopper, name):
    _, kind, _, source, precision = name.split("_")
    case, layout = Conv((3, 136, 9, 11), 136, (3, 3), padding=1), "nchw" if source == "gathered" else "nhwc"
    # With one SM, a persistent block takes every tile, and its rings wrap between them.
    with precision_of(precision) as dtype, stand_in_for(SMALL_CARD):
        launches = check_pass(case, "wgrad" if kind == "wgrad" else "fprop", hopper, dtype, layout, only=[name])
    assert name in [launch.kernel for launch in launches]


@pytest.mark.parametrize("pass_", PASSES)
@settings(max_examples=50)
@given(
    case=convolutions(),
    precision=st.sampled_from(["float16", "bfloat16", "tf32", "float32"]),
    layout=st.sampled_from(["nchw", "nhwc", "nhwc", "nhwc+slice", "nhwc+offset", "nchw+gaps"]),
    card=st.sampled_from([H100, H100._replace(sms=2)]),
    boxed=st.booleans(),
)
def test_any_convolution_agrees_with_pytorch(hopper, pass_, case, precision, layout, card, boxed):
    case = case.with_zero_padding() if pass_ == "dgrad" else case
    with precision_of(precision) as dtype, stand_in_for(card):
        for only in [[name for name in HOPPER if "boxed" in name]] * boxed + [HOPPER]:
            try:
                launches = check_pass(case, pass_, hopper, dtype, layout, only=only)
            except NoKernelError:
                continue
            assert any(launch.variant.hopper for launch in launches)
            return
    assume(False)
