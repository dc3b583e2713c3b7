import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from gpuconv.__main__ import main
from gpuconv.backends import tensors
from gpuconv.check import calls, cli, coverage, cudnn
from gpuconv.check.isolation import Crash, run_isolated
from gpuconv.check.trial import Checker
from gpuconv.check.verify import mismatch, verify
from gpuconv.layers.case import TUNED_PRECISIONS, Case, cases_of
from gpuconv.layers.reader import parse_shape, read_layers
from gpuconv.plan.device import H100
from gpuconv.plan.families import general_conv
from gpuconv.plan.table import VARIANTS

CPU = torch.device("cpu")
SHAPE = "conv2d n=2 c=8 h=6 w=7 kh=3 ph=1 bias=1"
ONE_CASE = ["check", "--shape", SHAPE, "--pass", "fprop", "--dtype", "float32", "--layout", "nchw", "--jobs", "0"]
KINDS = [
    f"{SHAPE} residual=1 activation=gelu",
    f"{SHAPE} activation=relu pool=1 padding_mode=reflect",
    "conv_transpose2d n=2 c=8 h=4 k=6 kh=3 sh=2 ph=1 oh=1 groups=2 bias=1",
    "max_pool2d n=2 c=8 h=9 kh=3 sh=2 ph=1 return_indices=1",
    "avg_pool2d n=2 c=8 h=9 kh=3 sh=2 ph=1 divisor_override=-3",
    "adaptive_avg_pool2d n=2 c=8 h=9 w=3 kh=4",
]


def case_of(shape=SHAPE, *rest):
    return Case(parse_shape(shape), *rest)


def altered(change):
    """PyTorch's own CPU op, with `change` applied to its first result."""

    def bind(case, operands):
        first, *rest = calls.pytorch(case, operands)()
        return lambda: (change(first.clone()), *rest)

    return bind


@pytest.mark.parametrize("backend", ["torch", "cupy"])
@pytest.mark.parametrize("shape", KINDS)
def test_every_pass_of_every_kind_of_layer_launches_what_was_planned(device, shape, backend):
    card = cli.info.card() if device.type == "cuda" else H100
    cases = cases_of([parse_shape(shape)], precisions=["bfloat16"], layouts=["nhwc"])
    for case in (case for case in cases if cli.has_function(case, backend)):
        trial = coverage.every_candidate([case], [card])[0]
        row = Checker(device.type, backend)(trial)
        assert not row["failures"] and trial.variant in row["kernels"], case


def test_a_planted_wrong_kernel_fails_the_check(monkeypatch, capsys, tmp_path):
    """The real kernel's source, but with the padding of the columns left out."""
    right = general_conv.VARIANTS["fprop", "float32"]
    slip = "[](GeneralConvParams q) { q.columns.padding = 0; general_fprop<float>(q); }"
    monkeypatch.setitem(general_conv.VARIANTS, ("fprop", "float32"), replace(right, function=slip))
    monkeypatch.setattr(tensors, "_prepare", tensors._prepare.__wrapped__)  # No cached plan, and none left behind.
    status = main([*ONE_CASE, "--emulate", "--variant", right.name, "--json", str(tmp_path / "out.json")])
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())
    assert status == 1
    assert f"FAILED --shape '{SHAPE}' --pass fprop --dtype float32 --layout nchw --variant {right.name}" in printed
    assert "integers: the output at (" in printed and "random: the output at (" in printed
    assert "cuDNN was not compared" in printed
    assert saved["variants"] == {right.name: "failed"}


def test_a_variant_with_no_case_fails_the_check(monkeypatch, capsys, tmp_path):
    layers = tmp_path / "small.csv"
    layers.write_text("op,c,h,kh\nmax_pool2d,2,4,2\n")
    monkeypatch.setattr(coverage, "SMALL_LAYERS", layers)
    assert (
        main(
            ["check", "--emulate", "--jobs", "0", "--variant", "general_pool_forward_float64", "general_fprop_float16"]
        )
        == 1
    )
    printed = capsys.readouterr().out
    assert "no layer launches general_fprop_float16" in printed and "passed, 1 no case" in printed


def test_cases_left_at_the_time_limit_fail_the_check(monkeypatch, capsys):
    monkeypatch.setattr(cli, "Checker", lambda *settings: replace(Checker(*settings), deadline=0))
    assert main([*ONE_CASE, "--emulate", "--variant", "general*", "--time-limit", "1"]) == 1
    assert "0 of 1 cases passed. Kernel variants: 1 out of time." in capsys.readouterr().out


def test_a_trial_fails_if_another_kernel_ran():
    trial = coverage.Trial(case_of(), H100, "general_fprop_float16", kernels=("combine_float16",))
    assert "was to launch combine_float16" in Checker("cpu")(trial)["failures"][0]


@pytest.mark.parametrize("precision", TUNED_PRECISIONS)
def test_one_element_off_by_one_unit_fails_on_integers(precision):
    def nudge(y):
        y[1, 2, 3, 4] = torch.nextafter(y[1, 2, 3, 4], y.new_tensor(torch.inf))
        return y

    (failure,) = verify(case_of(SHAPE, "fprop", precision), altered(nudge), CPU, ["integers"]).failures
    assert "at (1, 2, 3, 4)" in failure and "the bound is 0; 1 of 672" in failure


def test_tf32_operands_pass_as_tf32_and_fail_as_strict_float32():
    def truncating(case, operands):
        cut = {role: (operands[role].view(torch.int32) & ~0x1FFF).view(torch.float32) for role in "xw"}
        return calls.pytorch(case, operands | cut)

    assert not verify(case_of(SHAPE, "fprop", "tf32"), truncating, CPU).failures
    assert verify(case_of(SHAPE, "fprop", "float32"), truncating, CPU).failures


def test_sums_kept_in_the_dtype_fail():
    def in_halves(case, operands):
        parts = [{"x": operands["x"][:, i : i + 1], "w": operands["w"][:, i : i + 1]} for i in range(8)]
        return lambda: (sum(calls.pytorch(case, part)()[0] for part in parts),)

    assert verify(case_of("conv2d c=8 h=6 kh=3"), in_halves, CPU, ["random"]).failures


@pytest.mark.parametrize("shape", KINDS)
def test_pytorch_in_float32_is_within_the_bounds(shape):
    for case in cases_of([parse_shape(shape)], precisions=["float32"]):
        assert not verify(case, calls.pytorch, CPU).failures, case


def test_nan_is_outside_every_bound():
    assert "is nan" in mismatch(torch.tensor([1.0, torch.nan]), torch.ones(2), torch.inf, "float64")
    assert mismatch(torch.tensor([-torch.inf]), torch.tensor([-torch.inf]), 0.0, "float64") is None
    assert "has shape (2,)" in mismatch(torch.ones(2), torch.ones(1), 1.0, "float64")


@pytest.mark.parametrize(("scale", "fails"), [(1, False), (1.1, True)])
def test_the_peer_is_compared_and_its_error_reported(device, scale, fails):
    def peer(case, operands):
        return cudnn.Peer("cuDNN", altered(lambda y: y * scale)(case, operands))

    verdict = verify(case_of(), calls.ours, device, peer=peer)
    assert ["cuDNN gives" in failure for failure in verdict.failures] == [True] * fails
    assert verdict.error < 1e-3 and verdict.peer_error == pytest.approx(scale - 1, abs=2e-3)


def test_a_real_card_gets_a_case_for_every_variant_too():
    cases = cases_of(read_layers(coverage.SMALL_LAYERS))
    trials = coverage.every_variant([*cases, *(coverage.crowded(case, H100) for case in cases)], [H100], 1)
    assert coverage.launched(trials) == VARIANTS.keys()


def test_a_crash_a_hang_and_an_exception_each_cost_one_case():
    cases = ["__import__('os')._exit(7)", "__import__('time').sleep(600)", "1 / 0", "1 / 4"]
    results = list(run_isolated(eval, cases, jobs=1, timeout=3))
    assert [type(result) for result in results] == [Crash, Crash, Crash, float]
    assert "status 7" in results[0].message and "a hang" in results[1].message
    assert "ZeroDivisionError" in results[2].message and results[3] == 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "conv2d c=3"], "needs a value for h, kh"),
        (["--layers", "missing.csv"], "missing.csv"),
        (["--model", "resnet51"], "choose from resnet50"),
        (["--variant", "nothing*"], "no kernel variant matches"),
        (["--shape", SHAPE, "--class", "depthwise"], "widen --class"),
        (["--shape", SHAPE, "--variant", "general_pool_*"], "none of those variants"),
        (["--emulate", "--require-gpu"], "finds no CUDA GPU"),
        (["--shape", SHAPE, "--json", "."], "is a folder"),
    ],
)
def test_bad_options_get_one_line(capsys, arguments, message):
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_info_lists_versions_and_variants(capsys):
    assert main(["info", "--variants"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed and all(name in printed for name in VARIANTS)


@pytest.mark.parametrize(
    "shape", [SHAPE, "conv2d c=8 h=9 kh=3 groups=8", "max_pool2d c=8 h=8 kh=2", "avg_pool2d c=8 h=8 kh=2"]
)
def test_on_a_gpu_the_peer_is_cudnn(gpu, shape):
    check = partial(verify, bind=calls.ours, device=gpu)
    for verdict in map(check, cases_of([parse_shape(shape)], precisions=["float32"])):
        assert (verdict.peer, verdict.failures) == ("cuDNN", [])
