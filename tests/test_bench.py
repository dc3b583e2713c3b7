"""The benchmark's logic, on a scripted clock. Every time here is made up."""

import argparse
import json

import pytest
import torch

from gpuconv import info
from gpuconv.__main__ import main
from gpuconv.bench import cli, contenders, floor, measure, summary
from gpuconv.check import calls, cupy_calls
from gpuconv.check.verify import verify
from gpuconv.layers.case import Case, cases_of
from gpuconv.layers.reader import parse_shape, read_layers
from gpuconv.plan.device import H100
from gpuconv.timing import CudaClock, device_times
from tests.clocks import ScriptedClock

CONV, POOL = "conv2d n=2 c=16 h=6 k=16 kh=3 ph=1 bias=1", "max_pool2d n=2 c=8 h=8 kh=3 sh=1 ph=1"
SECONDS = {"gpuconv": 10e-6, "eager": 30e-6, "compile": 20e-6, "copy": 1e-6, "launch": 32e-6, "gemm": 1e-9}
OTHER_SECONDS = 8e-6


@pytest.fixture
def measurer(any_device, monkeypatch):
    monkeypatch.setattr(floor, "GEMM_SIZE", 16)
    monkeypatch.setattr(contenders, "COMPILER", "aot_eager")
    monkeypatch.setattr(measure, "copies", lambda case, cache_bytes: 1)

    def make(**options):
        clock = ScriptedClock(lambda name, _: SECONDS.get(name, OTHER_SECONDS), 50e-6, any_device)
        card = info.card() if any_device.type == "cuda" else H100
        return measure.Measurer(card, make_clock=lambda: clock, **{"peers": (), "rounds": 3, **options})

    return make


def bench(measurer, path, *arguments):
    parser = argparse.ArgumentParser()
    cli.add_arguments(parser)
    options = parser.parse_args(["--in-process", "--json", str(path), *arguments])
    return cli.run(options, cli.choosing.chosen_cases(options), measurer)


def test_rounds_are_interleaved_and_an_outlier_moves_nothing():
    clock = ScriptedClock(lambda name, round_: 100 if round_ == 0 else 2 * round_)
    times = device_times({"a": list, "b": list}, clock, calls=2, rounds=5)
    assert clock.replayed == list("abbaabbaab")
    assert times["a"] == times["b"] == (3, 2, 4)


def test_buffers_are_rotated_past_the_cache():
    layer = parse_shape("max_pool2d c=1 h=1000 kh=1")  # 4 MB
    assert [measure.copies(Case(layer), cache) for cache in (10**5, 10**7, 10**9)] == [2, 10, 32]


@pytest.mark.parametrize(("shape", "pass_"), [(CONV, "fused"), (CONV, "wgrad"), (POOL, "dgrad")])
def test_a_case_is_timed_beside_its_peers_and_candidates(measurer, shape, pass_):
    (case,) = cases_of([parse_shape(shape)], [pass_], ["float16"], ["nhwc"])
    row = measurer(peers=["compile"])(case)
    assert row["failures"] == [] and row["skipped"] == {} and row["kernels"]
    assert (summary.speedup(row), summary.speedup(row, "compile")) == pytest.approx((3, 2))
    assert summary.speedup(row, kind="wall") == 1
    assert summary.regret(row) == pytest.approx(10 / 8)
    assert row["rates"] == pytest.approx({"bandwidth": 2 * 16 * 1024 / 1e-6, "flops": 2 * 16**3 / 1e-9, "launch": 1e-6})


def test_each_candidate_is_the_kernel_that_it_is_named_after(measurer, any_device):
    case = Case(parse_shape(CONV))
    default, operands = contenders.ours(case, "torch", any_device), measure.make_operands(case, any_device)
    alternatives = contenders.alternatives(case, measurer().card, default, ["*"] * (any_device.type == "cpu"))
    assert len(alternatives) > 1
    for name, contender in alternatives.items():
        with measure.trace() as launches:
            measure._rotation(contender, case, [operands])()
        assert name in [launch.kernel for launch in launches]


def test_the_cupy_backend_is_timed_beside_the_extension_and_scipy(measurer):
    row = measurer(backend="cupy", peers=["scipy", "extension"])(Case(parse_shape(POOL), "fprop", "float32"))
    assert row["failures"] == [] and set(row["device"]) == {"gpuconv", "eager", "scipy", "extension"}


@pytest.mark.parametrize("shape", [POOL, "avg_pool2d c=2 h=8 kh=3 kw=5 sh=1 ph=1 pw=2", "conv2d n=2 c=1 h=8 kh=3 ph=1"])
def test_scipys_filters_do_the_same_job(any_device, shape):
    def bind(case, operands):
        return lambda: tuple(map(cupy_calls.to_tensor, cupy_calls.scipy_filter(case, operands)()))

    case = Case(parse_shape(shape), "fprop", "float32")
    assert cupy_calls.has_filter(case) and not cupy_calls.has_filter(Case(parse_shape(CONV)))
    assert not verify(case, bind, any_device, ["random"]).failures


def test_a_wrong_result_is_not_timed(measurer, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(calls, "ours", calls.differentiating(lambda *given: (-calls.our_forward(*given)[0],)))
    assert bench(measurer(candidates=False), tmp_path / "out.json", "--shape", CONV) == 1
    assert "No case was timed; 2 failed." in capsys.readouterr().out


def test_a_peer_that_cannot_run_is_left_out_with_its_reason(measurer):
    row = measurer(peers=["cudnn"], candidates=False)(Case(parse_shape(f"{POOL} ceil_mode=1")))
    assert "cudnn" not in row["device"] and "ceil_mode" in row["skipped"]["cudnn"]


def test_results_are_tabled_drawn_and_compared(measurer, tmp_path, capsys):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    assert bench(measurer(), old, "--shape", CONV, "--charts", str(tmp_path)) == 0
    printed = capsys.readouterr().out
    assert "2 cases timed, 0 failed: 3.00x eager PyTorch as a geometric mean; 2 on target, 0 slower" in printed
    assert "takes 1.25x the best candidate's time" in printed
    assert all((tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("speedup", "roofline"))
    assert main(["bench", "--show", str(old)]) == 0 and "3.00x" in capsys.readouterr().out

    def compared(timing=None, **row):
        content = json.loads(old.read_text())
        content["results"][0] |= row
        content["results"][0]["device"]["gpuconv"] |= timing or {}
        new.write_text(json.dumps(content))
        return main(["bench", "--compare", str(old), str(new)])

    assert compared({"median": 10.4e-6, "low": 10.3e-6}) == 0  # within the tolerance
    assert compared({"median": 12e-6, "low": 9e-6}) == 0  # within the noise
    assert compared({"median": 12e-6, "low": 11e-6}) == 1 and "+20%" in capsys.readouterr().out
    assert compared(failures=["wrong"]) == 1
    new.write_text("[]")
    assert main(["bench", "--compare", str(old), str(new)]) == 2


def test_the_target_is_half_of_eager_but_not_below_the_floor_or_above_eager():
    assert [floor.target(10, least) for least in (1, 6.8, 9.5)] == pytest.approx([5, 8, 10])


def test_a_run_that_is_cut_short_has_seen_every_class():
    cases = cases_of(read_layers(), ["fprop"], ["float16"], ["nchw"])
    order, classes = cli.sampled_order(cases), {case.layer.class_ for case in cases}
    assert set(order) == set(cases) and {case.layer.class_ for case in order[: len(classes)]} == classes


def test_with_no_gpu_nothing_is_timed(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--shape", CONV]) == 2
    assert "cannot time" in capsys.readouterr().err


def test_on_a_gpu_a_replay_runs_the_kernels_again(gpu):
    with CudaClock() as clock:
        counter = torch.zeros(1, device=gpu)
        stopwatch = clock.replay({"count": lambda: counter.add_(1)})["count"]
        before = counter.item()
        assert stopwatch() > 0 and counter.item() == before + 1
