"""One case: check our results, then time every contender."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from gpuconv.bench import contenders, floor
from gpuconv.bench.contenders import AUTOTUNED, OURS, PEERS, Contender
from gpuconv.check.calls import Operands
from gpuconv.check.operands import make_operands
from gpuconv.check.results import Row
from gpuconv.check.settings import poisoned_allocations
from gpuconv.check.verify import Reference
from gpuconv.layers.case import Case
from gpuconv.plan.cost import ceil_div
from gpuconv.plan.device import Device
from gpuconv.plan.tracing import trace
from gpuconv.timing import PAST_CACHE, ROUNDS, Clock, CudaClock, Run, Timing, device_times, wall_times

_FEWEST_COPIES, _MOST_COPIES = 2, 32


def copies(case: Case, cache_bytes: int) -> int:
    """How many sets of buffers a run goes through. Where even the most fit the cache, it is emptied before a replay."""
    return min(max(ceil_div(PAST_CACHE * cache_bytes, case.bytes), _FEWEST_COPIES), _MOST_COPIES)


def _rotation(contender: Contender, case: Case, sets: Sequence[Operands]) -> Run:
    with contender.settings():
        bound = [contender.bind(case, operands) for operands in sets]

    def run() -> list[Any]:
        with contender.settings(), contender.only():
            return [call() for call in bound]  # Each output stays alive, so that the next one is new memory too.

    return run


def _checked(ours: Mapping[str, Contender], case: Case, device: torch.device) -> tuple[list[str], dict[str, list[str]]]:
    """The kernels of the planner's choice, and each contender's failures."""
    reference, failures, kernels = Reference(case, device, "integers"), {}, {}
    for name, contender in ours.items():
        run = _rotation(contender, case, [reference.operands])
        run()  # Autotuning would time the poisoning of scratch too.
        with poisoned_allocations(), trace() as launches:
            results: Any = run()
        with contender.settings():
            failures[name] = reference.failures([contender.to_tensor(result) for result in results[0]])
        kernels[name] = [launch.kernel for launch in launches]
    return kernels[OURS], failures


def _peer_runs(peers: Mapping[str, Contender], case: Case, sets: Sequence[Operands]) -> tuple[dict[str, Run], Row]:
    """A peer that cannot run the case is left out, with its reason. Without eager there is nothing to compare."""
    runs, skipped = {}, {}
    for name, contender in peers.items():
        try:
            run = _rotation(contender, case, sets)
            run()
            runs[name] = run
        except Exception as error:
            if name == contenders.EAGER:
                raise
            skipped[name] = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    return runs, skipped


def _listed(times: Mapping[str, Timing], names: Mapping[str, Any]) -> Row:
    return {name: times[name]._asdict() for name in names}


@cache
def _one_per_process(make_clock: Callable[[], Any]) -> Any:
    """So that the card's rates are measured once."""
    return make_clock()


@dataclass(frozen=True)
class Measurer:
    card: Device
    backend: str = "torch"
    peers: Sequence[str] = PEERS
    candidates: bool = True
    unproven: Sequence[str] = ()
    rounds: int = ROUNDS
    make_clock: Callable[[], Any] = CudaClock

    def __call__(self, case: Case) -> Row:
        with _one_per_process(self.make_clock) as clock:
            return self._measure(case, clock)

    def _measure(self, case: Case, clock: Clock) -> Row:
        default = contenders.ours(case, self.backend, clock.device)
        others = contenders.alternatives(case, self.card, default, self.unproven) if self.candidates else {}
        if self.candidates and self.backend == "torch":
            others[AUTOTUNED] = contenders.autotuned(case)
        kernels, failures = _checked({OURS: default, **others}, case, clock.device)
        row: Row = {"kernels": kernels, "failures": [f"{name}: {text}" for name in failures for text in failures[name]]}
        if failures[OURS]:
            return row
        first = make_operands(case, clock.device)
        count = copies(case, clock.cache_bytes)
        sets = [first, *({role: tensor.clone() for role, tensor in first.items()} for _ in range(count - 1))]
        peers, skipped = _peer_runs(contenders.peers(case, self.peers, self.backend, clock.device), case, sets)
        headline = {OURS: _rotation(default, case, sets), **peers}
        candidates = {name: _rotation(other, case, sets) for name, other in others.items() if not failures[name]}
        device = device_times(headline | candidates, clock, count, self.rounds)
        wall = wall_times(headline, clock, count, self.rounds)
        rates = floor.rates(clock, case.precision)
        return row | {
            "bytes": case.bytes, "flops": case.flops, "rates": rates._asdict(),
            "floor": rates.floor(case.bytes, case.flops), "device": _listed(device, headline),
            "wall": _listed(wall, headline), "candidates": _listed(device, candidates), "skipped": skipped,
        }  # fmt: skip
