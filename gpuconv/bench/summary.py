"""The tables of a benchmark's results. A speed-up is the peer's time over ours."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import geometric_mean, median

from gpuconv.bench.contenders import EAGER, OURS, PEERS
from gpuconv.bench.floor import target
from gpuconv.check.coverage import UNPROVEN
from gpuconv.check.results import Row, grouped, print_table, shown
from gpuconv.layers.layer import CLASSES
from gpuconv.timing import Timing

LISTED = 10
_RATIO = "{:.2f}x"


def timed(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if "device" in row]


def seconds(row: Row, name: str = OURS, kind: str = "device") -> float:
    return float(row[kind][name]["median"])


def speedup(row: Row, peer: str = EAGER, kind: str = "device") -> float | None:
    return seconds(row, peer, kind) / seconds(row, OURS, kind) if peer in row[kind] else None


def gap(row: Row) -> float:
    """Seconds over the target, for all the layer's uses in its model."""
    return float(row["count"] * (seconds(row) - target(seconds(row, EAGER), row["floor"])))


def best_candidate(row: Row, unproven: bool = False) -> str | None:
    names = [name for name in row["candidates"] if (name in UNPROVEN) == unproven]
    return min(names, key=partial(seconds, row, kind="candidates"), default=None)


def regret(row: Row) -> float | None:
    """The time of the cost model's choice, over that of the best candidate that the planner could have chosen."""
    best = best_candidate(row)
    return None if best is None else max(1, seconds(row) / seconds(row, best, "candidates"))


def mean(rows: Iterable[Row], ratio: Callable[[Row], float | None]) -> float | None:
    ratios = [value for value in map(ratio, rows) if value is not None]
    return geometric_mean(ratios) if ratios else None


def _microseconds(value: float) -> str:
    return f"{1e6 * value:.1f}"


def label(row: Row) -> str:
    return " ".join(row[key] for key in ("layer", "pass", "dtype", "layout"))


def _group_cells(rows: Sequence[Row], peers: Sequence[str]) -> list[str]:
    worst = min(rows, key=lambda row: speedup(row) or 0)
    return [
        str(len(rows)),
        *(shown(mean(rows, partial(speedup, peer=peer)), _RATIO) for peer in peers),
        shown(mean(rows, partial(speedup, kind="wall")), _RATIO),
        shown(mean(rows, lambda row: row["floor"] / seconds(row)), "{:.0%}"),
        str(sum(gap(row) <= 0 for row in rows)),
        f"{speedup(worst):.2f}x {worst['layer']}",
    ]


def _print_classes(rows: Sequence[Row]) -> None:
    peers = [peer for peer in PEERS if any(peer in row["device"] for row in rows)]
    columns = "class", "layers", *peers, "eager, wall", "of floor", "on target", "worst against eager"
    for key, group in sorted(grouped(rows, lambda row: (row["pass"], row["dtype"], row["layout"])).items()):
        classes = grouped(group, lambda row: row["class"])
        table = [(name, *_group_cells(classes[name], peers)) for name in CLASSES if name in classes]
        if len(table) > 1:
            table.append(("all", *_group_cells(group, peers)))
        print_table(f"{' '.join(key)}: geometric mean of the speed-up in device time over", columns, table)


def _print_gaps(rows: Sequence[Row]) -> None:
    def cells(row: Row) -> Sequence[str]:
        ours = Timing(**row["device"][OURS])
        times = seconds(row, EAGER), row["floor"], target(seconds(row, EAGER), row["floor"])
        measured = f"{_microseconds(ours.median)} ±{ours.spread / 2:.0%}"
        return (
            label(row),
            row["count"],
            " + ".join(row["kernels"]),
            measured,
            *map(_microseconds, times),
        )

    worst = sorted(rows, key=gap, reverse=True)[:LISTED]
    columns = "case", "uses", "kernels", "gpuconv", "eager", "floor", "target"
    print_table("The worst gaps to the target, by time lost in the model (µs a call)", columns, map(cells, worst))


def _print_choices(rows: Sequence[Row]) -> None:
    def cells(row: Row, unproven: bool) -> Sequence[str]:
        best = best_candidate(row, unproven) or ""
        times = seconds(row), seconds(row, best, "candidates"), seconds(row, EAGER)
        return label(row), " + ".join(row["kernels"]), best, *map(_microseconds, times)

    def gain(row: Row) -> float | None:
        best = best_candidate(row, unproven=True)
        return None if best is None else seconds(row) / seconds(row, best, "candidates")

    columns = "case", "chosen", "best", "chosen, µs", "best, µs", "eager, µs"
    for ratio, unproven, title in (
        (regret, False, "The cost model's choice takes {:.2f}x the best candidate's time, as a geometric mean"),
        (gain, True, "The best unproven variant has {:.2f}x the speed of the choice, as a geometric mean"),
    ):
        if (overall := mean(rows, ratio)) is not None:
            ranked = sorted((row for row in rows if ratio(row)), key=lambda row: -(ratio(row) or 0))
            print_table(title.format(overall), columns, (cells(row, unproven) for row in ranked[:LISTED]))


def headline(rows: Sequence[Row]) -> str:
    done = timed(rows)
    failed = f"{sum(bool(row['failures']) for row in rows)} failed"
    if not done:
        return f"No case was timed; {failed}."
    slower = sum((speedup(row) or 0) < 1 for row in done)
    return (
        f"{len(done)} cases timed, {failed}: {mean(done, speedup):.2f}x eager PyTorch as a geometric mean; "
        f"{sum(gap(row) <= 0 for row in done)} on target, {slower} slower than PyTorch."
    )


def print_summary(rows: Sequence[Row]) -> None:
    done = timed(rows)
    if done:
        _print_classes(done)
        _print_gaps(done)
        _print_choices(done)
    for dtype, group in grouped(done, lambda row: row["dtype"]).items():
        bandwidth, flops, launch = (median(row["rates"][key] for row in group) for key in group[0]["rates"])
        print(
            f"Floor for {dtype}: {bandwidth / 1e12:.2f} TB/s, {flops / 1e12:.0f} TFLOP/s, "
            f"{_microseconds(launch)} µs a launch."
        )
    for (peer, reason), count in Counter(entry for row in done for entry in row["skipped"].items()).most_common(LISTED):
        print(f"Not timed in {count} cases: {peer}. {reason}")
    print(headline(rows))
