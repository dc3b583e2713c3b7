"""A speed-up chart and a roofline plot of a benchmark's results."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from gpuconv.bench.contenders import EAGER, OURS
from gpuconv.bench.summary import mean, seconds, speedup, timed
from gpuconv.check.results import Row, grouped
from gpuconv.layers.layer import CLASSES

_BLUE, _ORANGE, _GREY = "#1f6fb5", "#d9731a", "#555555"  # apart in every kind of colour blindness


def _panels(titles: Sequence[str], heading: str, height: float) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), 3)
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(1.5 + 5.5 * columns, height * rows), layout="constrained")
    figure.suptitle(heading, wrap=True)
    panels = [figure.add_subplot(rows, columns, index + 1, title=title) for index, title in enumerate(titles)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _draw_speedups(axes: Any, rows: Sequence[Row]) -> None:
    classes = [name for name in CLASSES if any(row["class"] == name for row in rows)]
    for layout, colour, shift in (("nchw", _BLUE, -0.17), ("nhwc", _ORANGE, 0.17)):
        members = [row for row in rows if row["layout"] == layout]
        if not members:
            continue
        heights = [classes.index(row["class"]) + shift for row in members]
        axes.scatter([speedup(row) for row in members], heights, s=14, color=colour, alpha=0.5, lw=0, label=layout)
        for name, group in grouped(members, lambda row: row["class"]).items():
            axes.plot(mean(group, speedup), classes.index(name) + shift, "|", color="black", ms=11, mew=2)
    axes.axvline(1, color=_GREY, lw=1)
    axes.axvline(2, color=_GREY, lw=1, ls=":")
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}x"), minor_formatter=NullFormatter())
    axes.set_yticks(range(len(classes)), classes)
    axes.set(ylim=(len(classes) - 0.5, -0.5), xlabel="a dot per layer; a bar at the geometric mean")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, markerscale=2)


def _draw_roofline(axes: Any, rows: Sequence[Row]) -> None:
    bandwidth, peak = (median(row["rates"][key] for row in rows) for key in ("bandwidth", "flops"))
    intensities = [row["flops"] / row["bytes"] for row in rows]
    span = np.geomspace(min(*intensities, peak / bandwidth) / 2, max(*intensities, peak / bandwidth) * 2, 200)
    axes.plot(span, np.minimum(span * bandwidth, peak) / 1e12, color=_GREY, label="measured copy and GEMM")
    for name, colour, marker in ((EAGER, _ORANGE, "x"), (OURS, _BLUE, "o")):
        rates = [row["flops"] / seconds(row, name) / 1e12 for row in rows]
        axes.scatter(intensities, rates, s=14, color=colour, marker=marker, alpha=0.6, label=name)
    axes.set(xscale="log", yscale="log", xlabel="operations per byte", ylabel="TFLOP/s")
    axes.legend(frameon=False)


def draw(rows: Sequence[Row], folder: Path, gpu: str) -> list[Path]:
    """Pooling multiplies nothing, so it is not on the roofline."""
    done, written = timed(rows), []
    by_pass = grouped(done, lambda row: f"{row['pass']} {row['dtype']}")
    by_dtype = grouped((row for row in done if row["flops"]), lambda row: row["dtype"])
    for name, heading, groups, draw_panel in (
        ("speedup", "Speed-up over eager PyTorch, in device time", by_pass, _draw_speedups),
        ("roofline", "Convolution's roofline", by_dtype, _draw_roofline),
    ):
        if groups:
            figure, panels = _panels(list(groups), f"{heading}\n{gpu}", 5)
            for axes, group in zip(panels, groups.values(), strict=True):
                draw_panel(axes, group)
            folder.mkdir(parents=True, exist_ok=True)
            written.append(folder / f"{name}.png")
            figure.savefig(written[-1], dpi=120)
    return written
