"""Everything that is timed on one case."""

import fnmatch
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._functorch.config

from gpuconv.check import calls, cudnn_pooling
from gpuconv.check.calls import Binder, Call, Operands
from gpuconv.check.settings import cudnn_flags
from gpuconv.layers.case import Case
from gpuconv.plan import planner
from gpuconv.plan.device import Device
from gpuconv.plan.types import Tier

OURS, AUTOTUNED, EAGER = "gpuconv", "autotuned", "eager"
PEERS = (EAGER, "compile", "cudnn", "scipy", "extension")
COMPILER = "inductor"
TIMED_CANDIDATES = 8

Context = Callable[[], AbstractContextManager[Any]]


class Contender(NamedTuple):
    bind: Callable[[Case, Operands], Callable[[], tuple[Any, ...]]]
    settings: Context  # around binding and calls alike
    only: Context = nullcontext  # around the calls
    to_tensor: Callable[[Any], torch.Tensor] = torch.as_tensor


def _on_torch(case: Case, bind: Binder, benchmark: bool) -> Contender:
    return Contender(bind, partial(cudnn_flags, allow_tf32=case.precision == "tf32", benchmark=benchmark))


def _on_cupy(case: Case, device: torch.device, name: str) -> Contender | None:
    from gpuconv.check import cupy_calls  # noqa: PLC0415  (CuPy is optional)

    if name == "scipy" and not cupy_calls.has_filter(case):
        return None
    bind = cupy_calls.scipy_filter if name == "scipy" else cupy_calls.on_arrays
    return Contender(bind, partial(cupy_calls.settings, case, device), to_tensor=cupy_calls.to_tensor)


def _compiled(case: Case) -> Binder:
    torch.compiler.reset()  # Each case is a new shape, and a function may be compiled only a few times.
    forward = torch.compile(partial(calls.torch_forward, case.layer), backend=COMPILER, fullgraph=True, dynamic=False)
    differentiate = calls.differentiating(lambda _, operands: forward(operands))

    def bind(case: Case, operands: Operands) -> Call:
        with torch._functorch.config.patch(donated_buffer=False):  # Otherwise a backward pass can run only once.
            return differentiate(case, operands)

    return bind


def ours(case: Case, backend: str, device: torch.device) -> Contender:
    """With default settings, so the cost model chooses."""
    return (backend == "cupy" and _on_cupy(case, device, OURS)) or _on_torch(case, calls.ours, benchmark=False)


def peers(case: Case, names: Sequence[str], backend: str, device: torch.device) -> dict[str, Contender]:
    found: dict[str, Contender | None] = {EAGER: _on_torch(case, calls.pytorch, benchmark=True)}
    if "compile" in names:
        found["compile"] = _on_torch(case, _compiled(case), benchmark=True)
    if "cudnn" in names and not case.layer.convolves:  # For convolution, cuDNN is what eager runs.
        found["cudnn"] = _on_torch(case, cudnn_pooling.bind, benchmark=True)
    if backend == "cupy":
        found["scipy"] = _on_cupy(case, device, "scipy") if "scipy" in names else None
        found["extension"] = ours(case, "torch", device) if "extension" in names else None
    return {name: contender for name, contender in found.items() if contender}


def alternatives(case: Case, card: Device, default: Contender, unproven: Sequence[str]) -> dict[str, Contender]:
    """Our best predicted variants, by name, with those unproven ones that match a pattern."""
    problem = case.problem()
    offered = dict.fromkeys(c.variant.name for c in planner.candidates(problem, card, (Tier.SPECIALISED, Tier.BROAD)))
    hidden = [candidate.variant.name for candidate in planner.candidates(problem, card, (Tier.UNPROVEN,))]
    matching = [name for name in hidden if any(fnmatch.fnmatch(name, pattern) for pattern in unproven)]
    names = [*list(offered)[:TIMED_CANDIDATES], *matching]
    # CuPy's gradient of max pooling runs the forward pass again.
    forward = [planner.choices(case.problem(setup=True), card)[0].variant.name] if case.keeps_indices else []
    return {name: default._replace(only=partial(planner.restrict, name, *forward)) for name in names}


def autotuned(case: Case) -> Contender:
    return _on_torch(case, calls.ours, benchmark=True)
