"""python -m gpuconv bench"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

from gpuconv import info
from gpuconv.bench import charts, regression, summary
from gpuconv.bench.contenders import PEERS
from gpuconv.bench.measure import Measurer
from gpuconv.check.isolation import Crash, run_isolated
from gpuconv.check.results import ResultFile, Row, grouped, with_progress
from gpuconv.check.trial import BACKENDS, binder, has_function
from gpuconv.layers import options as choosing
from gpuconv.layers.case import Case
from gpuconv.layers.options import natural, positive
from gpuconv.timing import ROUNDS, require_gpu


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser, ["float16"], ["fprop"])
    add = parser.add_argument
    add("--backend", choices=BACKENDS, default="torch")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="eager is always timed (default: all that apply)")
    add("--first-choice", action="store_true", help="do not time the planner's other candidates")
    add("--unproven", nargs="+", default=(), metavar="PATTERN", help="time these unproven variants too; '*' for all")
    add("--rounds", type=lambda text: natural(text, 3), default=ROUNDS, metavar="N", help=f"(default: {ROUNDS})")
    add("--time-limit", type=positive, metavar="SECONDS", help="stop after this long, with a sample of every class")
    add("--timeout", type=positive, default=180, metavar="SECONDS", help="per case (default: 180)")
    add("--in-process", action="store_true", help="use no worker process, as under a profiler")
    add("--json", type=Path, metavar="FILE", help="write every result here, as it comes")
    add("--charts", type=Path, metavar="FOLDER", help="write speedup.png and roofline.png here")
    saved = parser.add_argument_group("reading saved results, which needs no GPU")
    either = saved.add_mutually_exclusive_group()
    either.add_argument("--show", type=Path, metavar="FILE", help="print its tables, and draw its charts")
    either.add_argument("--compare", type=Path, nargs=2, metavar=("OLD", "NEW"), help="fail if a case got slower")
    saved.add_argument("--tolerance", type=natural, default=5, metavar="PERCENT", help="for --compare (default: 5)")


def sampled_order(cases: Sequence[Case]) -> list[Case]:
    """An order in which any first part is a random sample that has every class, pass, dtype and layout."""
    shuffled = random.Random(0).sample(cases, len(cases))
    groups = grouped(shuffled, lambda case: (case.layer.class_, *case[1:]))
    return [case for round_ in zip_longest(*groups.values()) for case in round_ if case]


def _present(content: Row, folder: Path | None) -> int:
    rows = content["results"]
    if folder:
        drawn = charts.draw(rows, folder, content["environment"]["GPU"])
        print(*(f"Wrote {path}" for path in drawn), sep="\n")
    if len(rows) < content["cases"]:
        print(f"The run ended after {len(rows)} of its {content['cases']} cases.")
    summary.print_summary(rows)
    return int(not rows or any(row["failures"] for row in rows))


def run(options: argparse.Namespace, cases: Sequence[Case], measure: Callable[[Case], Any]) -> int:
    environment = info.environment()
    print(f"Timing {len(cases)} cases on {environment['GPU']}.", flush=True)
    results = ResultFile(options.json, "bench", environment=environment, backend=options.backend, cases=len(cases))
    cases = sampled_order(cases) if options.time_limit else cases
    deadline = time.monotonic() + (options.time_limit or float("inf"))
    with closing(run_isolated(measure, cases, 0 if options.in_process else 1, options.timeout)) as outcomes:
        for outcome, case in zip(with_progress(outcomes, len(cases), "Timing"), cases, strict=True):
            row = {"failures": [outcome.message]} if isinstance(outcome, Crash) else outcome
            results.add(case.labels | row)
            if row["failures"]:
                print(f"FAILED {case}", *row["failures"], sep="\n  ", flush=True)
            if time.monotonic() > deadline:
                break
    results.save(complete=len(results.rows) == len(cases))
    return _present(results.content, options.charts)


def main(options: argparse.Namespace) -> int:
    if options.compare:
        return regression.compare(options.compare[0], options.compare[1], options.tolerance / 100)
    if options.show:
        return _present(regression.load(options.show), options.charts)
    cases = [case for case in choosing.chosen_cases(options) if has_function(case, options.backend)]
    if integers := [precision for precision in options.precisions if "int" in precision]:
        raise ValueError(f"PyTorch does not pool {integers[0]} on a GPU, so there is no peer; choose another --dtype")
    binder(options.backend)  # A missing CuPy is one error, not one per case.
    require_gpu()
    card, candidates = info.card(options.backend), not options.first_choice
    measure = Measurer(card, options.backend, options.peers, candidates, options.unproven, options.rounds)
    return run(options, cases, measure)
