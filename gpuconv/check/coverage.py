"""Finding, with no knowledge of any family, cases that launch each variant of the kernel table."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpuconv.layers.case import Case
from gpuconv.plan import planner
from gpuconv.plan.device import H100, RTX_4090, Device
from gpuconv.plan.table import FAMILIES, VARIANTS
from gpuconv.plan.types import Candidate, Tier

SMALL_LAYERS = Path(__file__).with_name("small_layers.csv")
# Small layers leave a real card idle, so its plans split them. A card with few SMs gets the plans of large layers.
_FEW_SMS = 2
EMULATED_CARDS = (H100, H100._replace(sms=_FEW_SMS), RTX_4090._replace(sms=_FEW_SMS))
# The variants that only `planner.restrict` reaches. A helper that a proven family launches too is not among them.
UNPROVEN = VARIANTS.keys() - {v.name for family in FAMILIES if family.tier != Tier.UNPROVEN for v in family.variants}
_TYPICAL = 1.5  # times the best predicted time
_PLANS_SEEN = 24  # per variant: building more would seldom find another sequence of launches


class Trial(NamedTuple):
    """A case, with the planner held to one variant."""

    case: Case
    card: Device
    variant: str | None = None  # None leaves the choice to the planner
    partner: str | None = None  # for max pooling's gradient, the variant for the other of its two passes
    kernels: tuple[str, ...] = ()  # what the plan is to launch


class Option(NamedTuple):
    trial: Trial
    candidate: Candidate
    typical: bool  # the variant is predicted to be among the fastest for the case


def crowded(case: Case, card: Device) -> Case:
    """With a batch that fills a real card as the case itself fills one with few SMs."""
    return case._replace(layer=replace(case.layer, n=case.layer.n * card.sms // _FEW_SMS))


def _options(cases: Iterable[Case], cards: Sequence[Device]) -> Iterator[Option]:
    """Of each variant, the candidate that `planner.restrict` picks."""
    for case in cases:
        problems = [case.problem()]
        if case.keeps_indices:  # A forward pass that keeps indices is like no other.
            problems.append(case.problem(setup=True))
        for card in cards:
            ranked = [planner.candidates(problem, card) for problem in problems]
            partners = [found[0].variant.name for found in reversed(ranked)] if len(ranked) == 2 else [None]
            for found, partner in zip(ranked, partners, strict=True):
                best = {candidate.variant.name: candidate for candidate in reversed(found)}
                limit = _TYPICAL * min(candidate.seconds for candidate in found)
                for name in reversed(best):
                    yield Option(Trial(case, card, name, partner), best[name], best[name].seconds <= limit)


def _planned(option: Option) -> Trial:
    return option.trial._replace(kernels=tuple(launch.kernel for launch in option.candidate.build().launches))


def every_candidate(cases: Iterable[Case], cards: Sequence[Device]) -> list[Trial]:
    """Where several cards get the same plan, only the first."""
    trials: dict[object, Trial] = {}
    for option in _options(cases, cards):
        trials.setdefault((option.trial.case, option.candidate.build().launches), _planned(option))
    return list(trials.values())


def _traits(trial: Trial) -> set[object]:
    """What may send one variant down another path."""
    case, layer = trial.case, trial.case.layer
    pass_ = case.pass_ if case.differentiated else "fprop"
    flags = "padding_mode", "residual", "pool", "return_indices", "takes_maximum", "adaptive", "stride", "dilation"
    return {
        (trial.kernels, "launches"), (pass_, case.layout, layer.transposed), case.precision,
        ("activation", layer.activation != "none"), ("bias", layer.bias), ("aligned", layer.w % 8, layer.c % 8),
        *((name, getattr(layer, name)) for name in flags),
    }  # fmt: skip


def _varied(trials: Sequence[Trial], count: int) -> list[Trial]:
    """Enough to launch every kernel that these do, and at least `count`: each the one least like those before it."""
    traits = {trial: _traits(trial) for trial in trials}
    unlaunched = {kernel for trial in trials for kernel in trial.kernels}
    chosen: list[Trial] = []
    seen: set[object] = set()
    while traits and (unlaunched or len(chosen) < count):
        trial = max(traits, key=lambda t: (len(unlaunched.intersection(t.kernels)), len(traits[t] - seen)))
        chosen.append(trial)
        seen |= traits.pop(trial)
        unlaunched.difference_update(trial.kernels)
    return chosen


def every_variant(cases: Iterable[Case], cards: Sequence[Device], count: int) -> list[Trial]:
    """`count` trials of each variant that leads a plan, and more where that launches a helper, such as `combine`."""
    by_variant: dict[str | None, list[Option]] = defaultdict(list)
    for option in _options(cases, cards):
        by_variant[option.trial.variant].append(option)
    helpers = VARIANTS.keys() - by_variant.keys()
    trials = []
    for name, options in by_variant.items():
        random.Random(name).shuffle(options)
        # Ties go to the first, so a variant's first trial is the kind of layer that it is for.
        options.insert(0, options.pop(next((i for i, option in enumerate(options) if option.typical), 0)))
        families = [family for family in FAMILIES if options[0].candidate.variant in family.variants]
        reachable = {variant.name for family in families for variant in family.variants}
        planned = [_planned(option) for option in options[: max(_PLANS_SEEN, count)]]
        helpers.difference_update(*(trial.kernels for trial in planned))
        trials += _varied(planned, count)
        # Plans are dear to build, so the rest wait until the first ones of every variant have been seen.
        by_variant[name] = options[len(planned) :] if helpers & reachable else []
    for option in (option for options in by_variant.values() for option in options):
        if helpers and helpers.intersection((trial := _planned(option)).kernels):
            helpers.difference_update(trial.kernels)
            trials.append(trial)
    return trials


def launched(trials: Iterable[Trial]) -> set[str]:
    return {kernel for trial in trials for kernel in trial.kernels}
