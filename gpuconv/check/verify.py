"""Comparing one implementation of one case, element by element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gpuconv.check import cudnn
from gpuconv.check.bounds import Expected, expected
from gpuconv.check.calls import Binder, Operands
from gpuconv.check.operands import make_operands
from gpuconv.check.settings import cudnn_flags
from gpuconv.layers.case import Case

MODES = ("integers", "random")
_CPU_REFERENCE_FLOPS = 10**8  # Above this, a GPU computes the float64 result too.


@dataclass
class Verdict:
    """Errors are from the random mode: the largest distance from float64, as a share of the largest float64 value."""

    failures: list[str] = field(default_factory=list)
    error: float | None = None
    bound_used: float | None = None  # the largest share of its bound that an element's error takes
    peer: str | None = None
    peer_error: float | None = None


def mismatch(got: Tensor, want: Tensor, bound: Tensor | float, source: str) -> str | None:
    """Describe the element that is furthest outside its bound, if any is outside."""
    if got.shape != want.shape:
        return f"has shape {tuple(got.shape)}, but {source} gives {tuple(want.shape)}"
    ours, theirs = got.double(), want.double()
    excess = torch.where(ours == theirs, 0, (ours - theirs).abs() - bound).nan_to_num(nan=torch.inf)
    wrong = int((excess > 0).sum())
    if not wrong:
        return None
    index = tuple(int(i) for i in torch.unravel_index(excess.argmax().cpu(), got.shape))
    allowed = float(bound[index]) if isinstance(bound, Tensor) else bound
    return (
        f"at {index} is {float(ours[index]):.9g}, but {source} gives {float(theirs[index]):.9g} "
        f"and the bound is {allowed:.3g}; {wrong} of {got.numel()} elements are outside theirs"
    )


def _error(results: Sequence[Tensor], wanted: Sequence[Expected]) -> float:
    want = wanted[0].value.double()
    return float((results[0].double() - want).abs().max() / want.abs().max().clamp(min=1e-300))


def _bound_used(results: Sequence[Tensor], wanted: Sequence[Expected]) -> float:
    pairs = zip(results, wanted, strict=True)
    return max(float(((got.double() - want.value) / want.bound).abs().nan_to_num().max()) for got, want in pairs)


def _compare_with_peer(
    verdict: Verdict, case: Case, peer: cudnn.Peer, results: list[Tensor], wanted: list[Expected]
) -> None:
    theirs = [tensor.to(results[0].device) for tensor in peer.call()]
    verdict.peer, verdict.peer_error = peer.name, _error(theirs, wanted)
    for name, got, other, want in zip(case.results, results, theirs, wanted, strict=True):
        if message := mismatch(got, other, want.bound + want.peer_bound, peer.name):
            verdict.failures.append(f"random: {name} {message}")


def verify(
    case: Case,
    bind: Binder,
    device: torch.device,
    modes: Sequence[str] = MODES,
    peer: Callable[[Case, Operands], cudnn.Peer] | None = cudnn.peer,
) -> Verdict:
    """Compare with float64 in each mode, and on random inputs with `peer`; cuDNN only where `device` is a GPU."""
    if not case.floating or (peer is cudnn.peer and device.type != "cuda"):
        peer = None
    verdict = Verdict()
    home = device if max(case.flops, case.bytes * 16) > _CPU_REFERENCE_FLOPS else torch.device("cpu")
    for mode in modes:
        operands = make_operands(case, home, mode == "integers")
        wanted = expected(case, operands, mode == "integers")
        operands = {role: tensor.to(device) for role, tensor in operands.items()}
        with cudnn_flags(allow_tf32=case.precision == "tf32", benchmark=False):
            results = [tensor.to(home) for tensor in bind(case, operands)()]
            for name, got, want in zip(case.results, results, wanted, strict=True):
                if message := mismatch(got, want.value, want.bound, "float64"):
                    verdict.failures.append(f"{mode}: {name} {message}")
            if mode == "random" and results[0].shape == wanted[0].value.shape:
                verdict.error, verdict.bound_used = _error(results, wanted), _bound_used(results, wanted)
                if peer:
                    _compare_with_peer(verdict, case, peer(case, operands), results, wanted)
    return verdict
