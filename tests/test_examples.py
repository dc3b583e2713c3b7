"""The scripts in examples/."""

import re
import runpy
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

import gpuconv
from tests.model_cases import only_our_kernels, with_statistics

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return " ".join(capsys.readouterr().out.split())


def test_the_worked_examples_print_the_values_found_by_hand(device, monkeypatch, capsys):
    output = run("worked_examples.py", monkeypatch, capsys)
    for expected in (
        "48 54 60 66 84 90 96 102 120 126 132 138 156 162 168 174",
        "49 55 61 67 85 91 97 103 121 127 133 139 157 163 169 175",
        "1 0 1 3 5x5 2 0 1 3 3x3 1 1 1 3 7x7 2 1 1 3 4x4 1 0 2 5 3x3 1 0 3 7 1x1",
        "maxima 8 7 2 7 9 5 5 6 9",
        "averages 4.25 4.75 1.5 4.75 7 3.75 3 4 7.5",
        "int64 6 8 14 16",
        "(2, 1, 1) 8.5 24.5",
    ):
        assert expected in output
    assert output.count(") 9 0 0 0") == 3


@pytest.fixture
def untrained_weights(monkeypatch):
    """The demo's own architecture, with nothing to download."""
    timm = pytest.importorskip("timm")
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained: with_statistics(create(name, zero_init_last=False))
    )


def test_the_demo_matches_pytorch_in_both_layouts_with_no_general_kernel(
    device, untrained_weights, monkeypatch, capsys
):
    with gpuconv.trace() as launches:
        output = run("classify.py", monkeypatch, capsys)
    assert output.count("Largest difference") == 2
    assert "CC BY 2.0" in output
    assert [launch.kernel for launch in launches if launch.family == "general"] == []


def test_the_demo_refuses_a_file_that_is_no_image(untrained_weights, monkeypatch, capsys):
    with pytest.raises(SystemExit, match=r"cannot read .* as an image"):
        run("classify.py", monkeypatch, capsys, __file__)


def test_digits_are_learnt_from_the_losses_that_pytorch_starts_with(device, monkeypatch, capsys):
    output = run("train_digits.py", monkeypatch, capsys)
    ours, theirs = zip(*(map(float, pair) for pair in re.findall(r"loss (\S+) PyTorch (\S+)", output)), strict=True)
    assert ours == pytest.approx(theirs, abs=2e-3)  # TF32 keeps ten bits.
    assert float(re.search(r"accuracy: (\S+)%", output)[1]) > 95


def test_two_training_runs_are_bit_identical(device):
    example = runpy.run_path(str(EXAMPLES / "train_digits.py"))
    images, _, labels, _ = example["load"]()
    models = [gpuconv.convert(example["network"]()) for _ in range(2)]
    with only_our_kernels():
        first, second = (list(islice(example["train"](model, images, labels, 1), 3)) for model in models)
    assert first == second
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
