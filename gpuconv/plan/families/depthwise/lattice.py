"""A dilated channels-last pass as undilated ones on interleaved images; see depthwise/lattice.cuh."""

from math import gcd

from gpuconv.plan.cost import ceil_div
from gpuconv.plan.families.depthwise.geometry import Axis, Lattice, Pass
from gpuconv.shapes.view import View


def _step(axis: Axis) -> int:
    return axis.dilation if axis.up == 1 and axis.zero_padded else 1


def _first_phase(view: View, rows: int, columns: int) -> View:
    """Every `rows`-th row and `columns`-th column, with an alignment that holds for the other phases too."""
    (n, c, h, w), (*outer, down, across) = view.shape, view.strides
    alignment = gcd(view.alignment, down * (h > 1) * view.itemsize, across * (w > 1) * view.itemsize)
    return View(
        (n, c, ceil_div(h, rows), ceil_div(w, columns)), (*outer, down * rows, across * columns), view.dtype, alignment
    )


def _lattice(work: Pass, axis: Axis, dimension: int) -> Lattice:
    step, residual = _step(axis), work.problem.residual
    return Lattice(
        step=step,
        phases=min(step, axis.outputs),
        residue=axis.origin % step,
        long_sources=(axis.sources - 1) % step + 1,
        long_outputs=(axis.outputs - 1) % step + 1,
        source_stride=work.source.strides[dimension],
        output_stride=work.output.strides[dimension],
        residual_stride=residual.strides[dimension] if residual else 0,
    )


def _undilated(axis: Axis, has_strips: bool) -> Axis:
    step = _step(axis)
    if step == 1:
        return axis
    return axis._replace(
        sources=ceil_div(axis.sources, step),
        outputs=ceil_div(axis.outputs, step),
        dilation=1,
        origin=axis.origin // step,
        tap_step=min(axis.down, axis.taps) if has_strips else 1,
        source_step=axis.down if has_strips else 1,
        spacing=1,
    )


def on_lattice(work: Pass) -> Pass:
    steps, residual = (_step(work.rows), _step(work.columns)), work.problem.residual
    if not work.channels_last or steps == (1, 1):
        return work
    return work._replace(
        problem=work.problem._replace(residual=residual and _first_phase(residual, *steps)),
        source=_first_phase(work.source, *steps),
        output=_first_phase(work.output, *steps),
        rows=_undilated(work.rows, True),
        columns=_undilated(work.columns, False),
        lattices=(_lattice(work, work.rows, 2), _lattice(work, work.columns, 3)),
    )
