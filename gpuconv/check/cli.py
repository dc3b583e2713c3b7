"""python -m gpuconv check"""

import argparse
import fnmatch
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch

from gpuconv import info
from gpuconv.check import coverage
from gpuconv.check.coverage import Trial
from gpuconv.check.isolation import Crash, run_isolated
from gpuconv.check.results import ResultFile, Row, grouped, print_table, shown, with_progress
from gpuconv.check.trial import BACKENDS, Checker, binder, has_function
from gpuconv.check.verify import MODES
from gpuconv.layers import options as choosing
from gpuconv.layers.case import LAYOUTS, PASSES, PRECISIONS, Case
from gpuconv.layers.layer import CLASSES
from gpuconv.layers.options import positive
from gpuconv.plan.device import H100, Device
from gpuconv.plan.table import VARIANTS

_CASES_PER_VARIANT = {"cpu": 2, "cuda": 6}
_TIMEOUT = {"cpu": 600, "cuda": 120}  # seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no layers named, every kernel variant is run on small layers of its own."
    choosing.add_arguments(parser, PRECISIONS, PASSES)
    add = parser.add_argument
    add("--variant", nargs="+", metavar="PATTERN", help="only these kernel variants, with shell wildcards")
    add("--first-choice", action="store_true", help="only the kernel that the planner picks for each layer")
    add("--cases", type=positive, metavar="N", help="small layers per variant (default: 6, or 2 on the emulator)")
    add("--mode", nargs="+", choices=MODES, default=MODES, help="the inputs (default: both)")
    add("--backend", choices=BACKENDS, default="torch")
    add("--emulate", action="store_true", help="use the emulator, even if there is a GPU")
    add("--require-gpu", action="store_true", help="fail, instead of using the emulator, if there is no GPU")
    add("--no-cudnn", action="store_true", help="compare with float64 only")
    add("--jobs", type=choosing.natural, metavar="N", help="worker processes; 0 runs everything in this one")
    add("--timeout", type=positive, metavar="SECONDS", help="per case (default: 120, or 600 on the emulator)")
    add("--time-limit", type=positive, metavar="SECONDS", help="start no case after this long, and fail if any is left")
    add("--json", type=Path, metavar="FILE", help="write every result here")


def _device(options: argparse.Namespace) -> str:
    on_gpu = torch.cuda.is_available() and not options.emulate
    if options.require_gpu and not on_gpu:
        raise RuntimeError("--require-gpu was given, but PyTorch finds no CUDA GPU, or --emulate rules it out")
    return "cuda" if on_gpu else "cpu"


def _wanted_variants(patterns: Sequence[str] | None) -> list[str]:
    if unmatched := [pattern for pattern in patterns or () if not fnmatch.filter(VARIANTS, pattern)]:
        raise ValueError(f"no kernel variant matches {unmatched[0]!r}; `python -m gpuconv info --variants` lists them")
    return [name for name in VARIANTS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or "*")]


def _trials(options: argparse.Namespace, cases: list[Case], card: Device | None) -> list[Trial]:
    if options.first_choice:
        return [Trial(case, card or H100) for case in cases]
    if choosing.names_layers(options):
        return coverage.every_candidate(cases, [card] if card else coverage.EMULATED_CARDS)
    if card is None:
        return coverage.every_variant(cases, coverage.EMULATED_CARDS, options.cases or _CASES_PER_VARIANT["cpu"])
    cases = [*cases, *(coverage.crowded(case, card) for case in cases)]
    return coverage.every_variant(cases, [card], options.cases or _CASES_PER_VARIANT["cuda"])


def _covers_table(options: argparse.Namespace) -> bool:
    """Whether nothing narrows the run, so that every variant must have a case."""
    filters = options.classes, options.precisions, options.layouts, options.passes
    unfiltered = list(map(set, filters)) == list(map(set, (CLASSES, PRECISIONS, LAYOUTS, PASSES)))
    return unfiltered and not (options.first_choice or options.batch or choosing.names_layers(options))


def _elsewhere(cases: list[Case], card: Device | None, backend: str) -> set[str]:
    """The variants that have a case on another architecture or backend, though perhaps none here."""
    others = [other for other in coverage.EMULATED_CARDS if backend != "torch" or (card and other.arch != card.arch)]
    return coverage.launched(coverage.every_variant(cases, others, 1))


def _statuses(rows: Sequence[Row], left: Sequence[Trial], absent: dict[str, str]) -> dict[str, str]:
    failed = [kernel for row in rows if row["failures"] for kernel in row["kernels"]]
    passed = dict.fromkeys((kernel for row in rows for kernel in row["kernels"]), "passed")
    unfinished = {
        kernel: "out of time"
        for trial in left
        for kernel in trial.kernels
        if kernel == trial.variant or kernel not in passed
    }
    return absent | passed | unfinished | dict.fromkeys(failed, "failed")


def _reported(trial: Trial, outcome: Row | Crash) -> Row:
    row: Row = {"kernels": trial.kernels, "failures": [outcome.message]} if isinstance(outcome, Crash) else outcome
    if row["failures"]:
        variant = f"--variant {trial.variant}" if trial.variant else "--first-choice"
        print(f"FAILED {trial.case} {variant}", *row["failures"], sep="\n  ", flush=True)
    return {**trial.case.labels, "variant": trial.variant, **row}


def _print_errors(rows: Sequence[Row]) -> None:
    def family(row: Row) -> tuple[str, str]:
        return VARIANTS[row["variant"] or row["kernels"][-1]].family if row["kernels"] else "-", row["dtype"]

    def largest(group: Sequence[Row], key: str) -> float | None:
        return max((row[key] for row in group if row.get(key) is not None), default=None)

    table = []
    for key, group in sorted(grouped(rows, family).items()):
        peers = Counter(row["peer"] for row in group if row.get("peer"))
        table.append((
            *key, len(group), sum(bool(row["failures"]) for row in group),
            *(shown(largest(group, column), "{:.1e}") for column in ("error", "peer_error")),
            shown(largest(group, "bound_used"), "{:.0%}"),
            ", ".join(f"{name} {count}" for name, count in sorted(peers.items())) or "float64 only",
        ))  # fmt: skip
    columns = "family", "dtype", "cases", "failed", "our error", "peer's error", "bound used", "compared with"
    print_table("Largest errors against float64, as a share of the largest value", columns, table)


def _print_conclusion(rows: Sequence[Row], total: int, statuses: dict[str, str]) -> None:
    peers = Counter(row.get("peer") for row in rows)
    if not peers["cuDNN"]:
        print("cuDNN was not compared.")
    if peers["PyTorch"]:
        print(f"{peers['PyTorch']} cases that cuDNN does not run were compared with PyTorch's own kernels.")
    if missing := [name for name, status in statuses.items() if status == "no case"]:
        print(f"FAILED: no layer launches {', '.join(missing)}; add one to {coverage.SMALL_LAYERS}")
    variants = ", ".join(f"{count} {status}" for status, count in Counter(statuses.values()).most_common())
    print(f"{sum(not row['failures'] for row in rows)} of {total} cases passed. Kernel variants: {variants}.")


def _select(options: argparse.Namespace, card: Device | None) -> tuple[list[Trial], dict[str, str]]:
    """The trials, and the status of each variant that should have had one but has none."""
    wanted = _wanted_variants(options.variant)
    if options.variant and options.first_choice:
        raise ValueError("--variant and --first-choice both pick the kernel; give one of them")
    cases = choosing.chosen_cases(options, None if choosing.names_layers(options) else coverage.SMALL_LAYERS)
    trials = _trials(options, [case for case in cases if has_function(case, options.backend)], card)
    if options.variant:
        trials = [trial for trial in trials if set(wanted).intersection(trial.kernels)]
    missing = sorted(set(wanted) - coverage.launched(trials)) if _covers_table(options) else []
    if not trials and not missing:
        raise ValueError("none of those variants takes any of those layers; widen --variant, or name other layers")
    elsewhere = _elsewhere(cases, card, options.backend) if missing else set()
    # Unproven variants are the likeliest to hang, and must not use up the others' time.
    trials.sort(key=lambda trial: trial.variant in coverage.UNPROVEN)
    return trials, {name: "not applicable" if name in elsewhere else "no case" for name in missing}


def main(options: argparse.Namespace) -> int:
    device, deadline = _device(options), time.monotonic() + (options.time_limit or math.inf)
    binder(options.backend)  # A missing CuPy is one error, not one per case.
    card = info.card(options.backend) if device == "cuda" else None
    trials, absent = _select(options, card)
    results = ResultFile(options.json, "check", environment=info.environment(), device=device, backend=options.backend)
    print(f"Checking {len(trials)} cases on {torch.cuda.get_device_name() if card else 'the emulator'}.", flush=True)
    checker = Checker(device, options.backend, options.mode, not options.no_cudnn, deadline)
    alone = card and choosing.names_layers(options)  # Several large layers might not fit the card at once.
    jobs = min(1 if alone else 4, os.cpu_count() or 1, len(trials)) if options.jobs is None else options.jobs
    left = []
    with closing(run_isolated(checker, trials, jobs, options.timeout or _TIMEOUT[device])) as outcomes:
        for outcome, trial in zip(with_progress(outcomes, len(trials), "Checking"), trials, strict=True):
            if outcome is None:
                left.append(trial)
            else:
                results.add(_reported(trial, outcome))
    statuses = _statuses(results.rows, left, absent)
    results.save(complete=not left, variants=statuses)
    _print_errors(results.rows)
    _print_conclusion(results.rows, len(trials), statuses)
    return int(bool(left) or any(row["failures"] for row in results.rows) or "no case" in statuses.values())
