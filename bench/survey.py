"""What the planner chooses for every layer of the benchmark set on an H100, and which of those plans to sample."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuconv.check.results import grouped
from gpuconv.layers.case import Case
from gpuconv.plan import planner
from gpuconv.plan.device import H100
from gpuconv.plan.types import Candidate

CARD = H100
_FLOPS = 1e15  # an H100's float16 peak, near enough to rank layers
_SAMPLES_PER_GROUP = 2
# What the emulator gets through in a second of counting, roughly: it keeps the gate to the plans that sample quickly.
_EMULATED_FLOPS, _EMULATED_BYTES = 2e9, 2.5e7
_QUICK_BLOCK_SECONDS = 0.04


class Choice(NamedTuple):
    case: Case
    candidate: Candidate

    @property
    def kernel(self) -> str:
        return self.candidate.variant.name

    @property
    def general(self) -> bool:
        return self.candidate.variant.family == "general"

    @property
    def group(self) -> tuple[str, ...]:
        return self.case.layer.class_, *self.case[1:]

    @property
    def weight(self) -> float:
        """The layer's least time in its model."""
        return self.case.layer.count * max(self.case.bytes / CARD.bandwidth, self.case.flops / _FLOPS)


def survey(cases: Iterable[Case]) -> list[Choice]:
    return [Choice(case, planner.choices(case.problem(), CARD)[0]) for case in cases]


def _heaviest_first(choices: Iterable[Choice]) -> list[Choice]:
    return sorted(choices, key=lambda choice: -choice.weight)


def heaviest_of_each_group(choices: Sequence[Choice]) -> list[Choice]:
    groups = grouped(_heaviest_first(choices), lambda choice: choice.group)
    return [choice for group in groups.values() for choice in group[:_SAMPLES_PER_GROUP]]


def _block_seconds(choice: Choice) -> float:
    blocks = next(launch.blocks for launch in choice.candidate.build().launches if launch.kernel == choice.kernel)
    return (choice.case.flops / _EMULATED_FLOPS + choice.case.bytes / _EMULATED_BYTES) / blocks


def one_for_each_kernel(choices: Sequence[Choice]) -> list[Choice]:
    """Its heaviest layer that samples quickly, or else its quickest."""
    return [
        next((c for c in group if _block_seconds(c) < _QUICK_BLOCK_SECONDS), None) or min(group, key=_block_seconds)
        for group in grouped(_heaviest_first(choices), lambda choice: choice.kernel).values()
    ]
