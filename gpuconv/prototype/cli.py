"""python -m gpuconv prototype FILE --shape ... --grid ... --block ..."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from gpuconv.backends.emulator.runtime import EmulatorError
from gpuconv.bench.measure import copies
from gpuconv.check import cudnn, cupy_calls
from gpuconv.check.operands import make_operands
from gpuconv.check.settings import cudnn_flags
from gpuconv.check.trial import has_function
from gpuconv.check.verify import verify
from gpuconv.layers.case import LAYOUTS, PRECISIONS, Case, cases_of
from gpuconv.layers.reader import parse_shape
from gpuconv.prototype.kernel import Prototype
from gpuconv.timing import Clock, CudaClock, Run, device_times


def _define(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([A-Za-z_]\w*)(?:=(.*))?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return match[1], "1" if match[2] is None else match[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a .cu file; its kernel gets tensors and sizes by parameter name")
    parser.add_argument("--shape", required=True, nargs="+", help="as in 'conv2d n=2 c=8 h=32 k=8 kh=3 ph=1'")
    parser.add_argument("--grid", required=True, help="up to three expressions, as in 'ceil_div(q, 16), p, n * k'")
    parser.add_argument("--block", required=True, help="up to three expressions, as in '16, 16'")
    parser.add_argument("--shared", default="0", help="an expression for the bytes of dynamic shared memory")
    parser.add_argument("--kernel", help="which kernel, if the file has several")
    parser.add_argument(
        "-D", dest="defines", type=_define, action="append", default=[], metavar="NAME=VALUE",
        help="a macro; expressions may use it if it is a whole number",
    )  # fmt: skip
    parser.add_argument("--dtype", choices=PRECISIONS, default="float32", help="default: %(default)s")
    parser.add_argument("--layout", choices=LAYOUTS, default="nchw", help="default: %(default)s")
    parser.add_argument("--pass", dest="pass_", choices=("fprop", "dgrad", "wgrad"), default="fprop")


def check(prototype: Prototype, case: Case, device: torch.device) -> bool:
    try:
        # PyTorch caches a cuDNN plan per shape and per this flag. Without it, the timing would reuse this untuned one.
        with cudnn_flags(deterministic=True):
            verdict = verify(case, prototype.bind, device)
    except EmulatorError as error:
        print(f"  FAILED: {error}")
        return False
    for failure in verdict.failures:
        print(f"  FAILED: {failure}")
    if not verdict.failures:
        peer = f"; {verdict.peer}'s is {verdict.peer_error:.2g}" if verdict.peer else ""
        print(f"  matches float64{f' and {verdict.peer}' * bool(verdict.peer)}: the error is {verdict.error:.2g}{peer}")
    return not verdict.failures


def _in_turn(calls: Sequence[Run]) -> Run:
    return lambda: [call() for call in calls]


def timings(prototype: Prototype, case: Case, clock: Clock) -> Iterator[str]:
    """Device times, by the benchmark's method. gpuconv runs through CuPy, so that the extension need not be built."""
    sets = [make_operands(case, clock.device) for _ in range(copies(case, clock.cache_bytes))]
    with cudnn_flags(allow_tf32=case.precision == "tf32", benchmark=True), cupy_calls.settings(case, clock.device):
        calls: dict[str, list[Run]] = {"yours": [prototype.bind(case, operands) for operands in sets]}
        for peer in filter(None, (cudnn.peer(case, operands) for operands in sets)):
            calls.setdefault(peer.name, []).append(peer.call)
        if has_function(case, "cupy"):
            calls["gpuconv"] = [cupy_calls.on_arrays(case, operands) for operands in sets]
        times = device_times({name: _in_turn(each) for name, each in calls.items()}, clock, len(sets))
    baseline = list(times)[1]  # the peer, unless there is none
    for name, time in times.items():
        speed = times[baseline].median / time.median
        yield f"  {name:8} {1e6 * time.median:10.1f} µs ±{time.spread / 2:4.0%} {speed:7.2f}x {baseline}'s speed"


def _case(shape: str, options: argparse.Namespace) -> Case:
    layer = parse_shape(shape)
    cases = cases_of([layer], [options.pass_], [options.dtype], [options.layout])
    if not cases:
        raise ValueError(f"{layer.op} has no {options.pass_} in {options.dtype}; change --pass or --dtype")
    return cases[0]


def _try_out(prototype: Prototype, case: Case, on_gpu: bool) -> bool:
    passed = check(prototype, case, torch.device("cuda" if on_gpu else "cpu"))
    if passed and on_gpu:
        with CudaClock() as clock:
            print(*timings(prototype, case, clock), sep="\n")
    return passed


def main(options: argparse.Namespace) -> int:
    prototype = Prototype(
        options.file, options.grid, options.block, options.shared, options.kernel, dict(options.defines)
    )
    cases = [_case(shape, options) for shape in options.shape]
    on_gpu, failed = torch.cuda.is_available(), False
    if not on_gpu:
        print("No GPU: compiling with NVRTC, then checking on the emulator. cuDNN is not compared; nothing is timed.")
    for case in cases:
        print(f"{case.layer}, {case.pass_}, {case.precision}, {case.layout}", flush=True)
        try:
            failed |= not _try_out(prototype, case, on_gpu)
        except torch.AcceleratorError as error:  # After a fault, this process can launch nothing more.
            print(f"  FAILED: {str(error).splitlines()[0]}; with CUDA_VISIBLE_DEVICES='' the emulator names the line")
            return 1
    return int(failed)
