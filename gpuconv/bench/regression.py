"""Comparing two result files."""

import json
from pathlib import Path

from gpuconv.bench.contenders import OURS
from gpuconv.bench.summary import label, mean, seconds, timed
from gpuconv.check.results import Row, print_table


def load(path: Path) -> Row:
    try:
        content: Row = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); give a file that `bench --json` wrote") from error
    if not isinstance(content, dict) or content.get("command") != "bench":
        raise ValueError(f"{path} holds no benchmark results; give a file that `bench --json` wrote")
    return content


def _regressed(old: Row, new: Row, tolerance: float) -> bool:
    """Slower by more than the tolerance, and by more than the two runs' own noise."""
    before, after = old["device"][OURS], new["device"][OURS]
    return bool(after["median"] > (1 + tolerance) * before["median"] and after["low"] > before["high"])


def compare(old_path: Path, new_path: Path, tolerance: float) -> int:
    old_file, new_file = load(old_path), load(new_path)
    gpus = old_file["environment"]["GPU"], new_file["environment"]["GPU"]
    if gpus[0] != gpus[1]:
        raise ValueError(f"the files are from different cards, {gpus[0]} and {gpus[1]}; compare runs on one card")
    old = {label(row): row for row in timed(old_file["results"])}
    new = {label(row): row for row in new_file["results"] if label(row) in old}
    if not new:
        raise ValueError(f"{old_path} and {new_path} have no timed case in common; run both with the same options")
    broken = [name for name, row in new.items() if row["failures"]]
    ratios = {label(row): seconds(row) / seconds(old[label(row)]) for row in timed(new.values())}
    slower = sorted((name for name in ratios if _regressed(old[name], new[name], tolerance)), key=lambda n: -ratios[n])
    if slower:
        rows = [
            (name, *(f"{1e6 * seconds(run[name]):.1f}" for run in (old, new)), f"{ratios[name] - 1:+.0%}")
            for name in slower
        ]
        print_table("Regressions in device time", ("case", "old, µs", "new, µs", "change"), rows)
    for name in broken:
        print(f"FAILED {name}: {new[name]['failures'][0]}")
    if change := mean(timed(new.values()), lambda row: ratios[label(row)]):
        print(f"Device time changed by {change - 1:+.1%}, as a geometric mean.")
    print(
        f"{len(new)} cases compared: {len(slower)} over {tolerance:.0%} slower, {len(broken)} failed. "
        f"{len(old) - len(new)} are only in {old_path}."
    )
    return int(bool(slower or broken))
