"""What a tiny eager call costs the host: python -m bench.host_cost

On a GPU, the wall time of gpuconv's call beside PyTorch's. Without one, the processor time of the same Python path on
CPU tensors with the launch left out, beside a bare `torch.empty`.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuconv
from gpuconv.backends import tensors
from gpuconv.check.results import print_table
from gpuconv.timing import CudaClock, Run, wall_times

CALLS = 300
SHAPE = 1, 8, 8, 8
# Each takes the home of the functions, then the input, a dense filter, a depthwise filter and a bias.
OPS: dict[str, Any] = {
    "conv2d": lambda home, x, w, *_: home.conv2d(x, w, None, 1, 1),
    "conv2d with bias": lambda home, x, w, _, bias: home.conv2d(x, w, bias, (1, 1), (1, 1), (1, 1)),
    "depthwise conv2d": lambda home, x, _, w, bias: home.conv2d(x, w, None, 1, 1, 1, 8),
    "conv_transpose2d": lambda home, x, w, _, bias: home.conv_transpose2d(x, w, bias, 2),
    "max_pool2d": lambda home, x, *_: home.max_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda home, x, *_: home.adaptive_avg_pool2d(x, 1),
}


class ProcessorClock:
    """This thread's processor time, which other load on the machine disturbs least."""

    def wall(self, run: Run) -> float:
        start = time.thread_time()
        run()
        return time.thread_time() - start


def _call(op: Callable[..., Tensor], home: Any, device: str, training: bool) -> Run:
    shapes = SHAPE, (8, 8, 3, 3), (8, 1, 3, 3), (8,)
    operands = [torch.zeros(shape, dtype=torch.float16, device=device, requires_grad=training) for shape in shapes]
    forward = partial(op, home, *operands)
    if not training:
        return forward
    gradient = torch.zeros_like(forward())
    return lambda: torch.autograd.grad(forward(), operands, gradient, allow_unused=True)


def _microseconds(calls: dict[str, Run], clock: Any) -> list[str]:
    def repeat(call: Run) -> None:
        for _ in range(CALLS):
            call()

    times = wall_times({name: partial(repeat, call) for name, call in calls.items()}, clock, CALLS)
    return [f"{1e6 * timing.median:.1f}" for timing in times.values()]


def _rows(homes: dict[str, Any], device: str, clock: Any) -> list[list[str]]:
    rows = [
        [name, mode, *_microseconds({key: _call(op, home, device, train) for key, home in homes.items()}, clock)]
        for mode, train in {"inference": False, "forward and backward": True}.items()
        for name, op in OPS.items()
    ]
    baselines: dict[tuple[str, str], Run] = {
        ("torch.empty", "baseline"): partial(torch.empty, SHAPE, device=device),
        ("Tensor.clone", "baseline of autograd"): _call(lambda _, x, *__: x.clone(), None, device, training=True),
    }
    return rows + [[*label, *_microseconds(dict.fromkeys(homes, call), clock)] for label, call in baselines.items()]


def main() -> None:
    if torch.cuda.is_available():
        homes = {"gpuconv": gpuconv, "PyTorch": F}
        title, rows = f"Wall µs per call on {torch.cuda.get_device_name()}", _rows(homes, "cuda", CudaClock())
    else:
        homes = {"gpuconv": gpuconv}
        tensors._prepare.cache_clear()
        with gpuconv.emulate(), patch.object(tensors, "_emulated", lambda *_: lambda *_: None):
            title, rows = "Host µs per call, with no launch", _rows(homes, "cpu", ProcessorClock())
        tensors._prepare.cache_clear()  # It holds the launchers that do nothing.
    print_table(title, ("op", "pass", *homes), rows)


if __name__ == "__main__":
    main()
