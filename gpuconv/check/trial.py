"""Running one trial, on the GPU or on the emulator."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch

from gpuconv.backends.emulator.switch import emulate, stand_in_for
from gpuconv.check import calls, cudnn
from gpuconv.check.calls import Binder, Call, Operands
from gpuconv.check.coverage import Trial
from gpuconv.check.settings import poisoned_allocations
from gpuconv.check.verify import MODES, verify
from gpuconv.layers.case import Case
from gpuconv.plan.planner import restrict
from gpuconv.plan.tracing import trace

BACKENDS = ("torch", "cupy")


def binder(backend: str) -> Binder:
    if backend == "torch":
        return calls.ours
    try:
        from gpuconv.check import cupy_calls  # noqa: PLC0415  (CuPy is optional)
    except ImportError as error:
        raise RuntimeError(f"--backend cupy needs `pip install 'gpuconv[cupy]'`: {error}") from error
    return cupy_calls.ours


def has_function(case: Case, backend: str) -> bool:
    """Convolution fused with pooling is for `gpuconv.fuse`, which CuPy lacks."""
    return backend == "torch" or not case.layer.pool


@dataclass(frozen=True)
class Checker:
    device: str  # "cpu" is the emulator
    backend: str = "torch"
    modes: Sequence[str] = MODES
    with_cudnn: bool = True
    deadline: float = math.inf  # on the monotonic clock, which processes share

    def __call__(self, trial: Trial) -> dict[str, Any] | None:
        """None once the deadline has passed."""
        if time.monotonic() > self.deadline:
            return None
        kernels: dict[str, None] = {}

        def stage(setup: bool) -> ExitStack:
            stack = ExitStack()
            stack.enter_context(poisoned_allocations())
            if self.device == "cpu":
                stack.enter_context(emulate())
                stack.enter_context(stand_in_for(trial.card))
            if trial.partner or not setup:
                stack.enter_context(restrict(*filter(None, [trial.variant, trial.partner])))
                launches = stack.enter_context(trace())
                stack.callback(lambda: kernels.update(dict.fromkeys(launch.kernel for launch in launches)))
            return stack

        def bind(case: Case, operands: Operands) -> Call:
            with stage(setup=True):
                call = binder(self.backend)(case, operands)
            with stage(setup=False):
                results = call()
            return lambda: results

        verdict = verify(
            trial.case, bind, torch.device(self.device), self.modes, cudnn.peer if self.with_cudnn else None
        )
        if not kernels or not kernels.keys() >= set(trial.kernels):
            expected = ", ".join(trial.kernels) or "gpuconv's kernels"
            verdict.failures.append(f"was to launch {expected}, but launched {', '.join(kernels) or 'none'}")
        return {"kernels": list(kernels), **asdict(verdict)}
