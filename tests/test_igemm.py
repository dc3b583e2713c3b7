import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuconv.backends.emulator.switch import stand_in_for
from gpuconv.plan.table import VARIANTS
from gpuconv.shapes.conv import PASSES
from tests.conv_cases import CARDS, LAYOUTS, SMALL_CARD, Conv, check_pass, convolutions, precision_of

MAIN = [name for name in VARIANTS if name.startswith(("igemm_conv", "igemm_wgrad"))]
# Each is ragged in pixels, channels and filters, and needs several tiles and steps.
CASE_OF_SOURCE = {
    "copied": (Conv((3, 136, 9, 11), 136, (3, 3), padding=1), "nhwc"),
    "gathered": (Conv((3, 75, 9, 11), 133, (3, 3), padding=1), "nchw"),
    "planes": (Conv((5, 203, 6, 12), 133, (1, 1)), "nchw"),
}


@pytest.mark.parametrize("name", MAIN)
def test_every_tile_agrees_with_pytorch(device, name):
    _, kind, _, source, precision = name.split("_")
    case, layout = CASE_OF_SOURCE[source]
    with precision_of(precision) as dtype, stand_in_for(SMALL_CARD):
        launches = check_pass(case, "wgrad" if kind == "wgrad" else "fprop", device, dtype, layout, only=[name])
    assert name in [launch.kernel for launch in launches]


@pytest.mark.parametrize("pass_", PASSES)
@settings(max_examples=120)
@given(
    case=convolutions(),
    precision=st.sampled_from(["float16", "float16", "bfloat16", "tf32", "float32"]),
    layout=st.sampled_from([order + view for order in LAYOUTS for view in ("", "", "+offset", "+slice", "+gaps")]),
    card=st.sampled_from(CARDS),
)
def test_any_convolution_agrees_with_pytorch(device, pass_, case, precision, layout, card):
    if pass_ == "dgrad":
        case = case.with_zero_padding()
    with precision_of(precision) as dtype, stand_in_for(card):
        launches = check_pass(case, pass_, device, dtype, layout, only=["igemm"])
    assert any(launch.kernel in MAIN for launch in launches)
