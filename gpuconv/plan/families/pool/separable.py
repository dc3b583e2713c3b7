"""Any window, one axis at a time. See pool/separable.cuh, and pool/route.cuh for the gradient of a maximum."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import TUNED_DTYPES
from gpuconv.plan.families.pool import tiles, windows
from gpuconv.plan.families.pool.tiles import CHUNK, Box, Layered, Stage, Tiler
from gpuconv.plan.types import CPP_TYPES, Candidate, Family, Plan, Variant
from gpuconv.shapes.pool import Axis, PoolProblem
from gpuconv.shapes.view import ITEMSIZE

THREADS = 256
_RUN = 5  # as in separable.cuh
_TILE_BYTES = 44 * 1024
_TAP_CYCLES = 20
_LARGE_WINDOW = 256  # cells
_LONGEST_SUM = 512  # terms that one float32 sum takes in turn without drifting
SEPARABLE = {
    (op, vector, dtype): Variant(
        f"pool_separable_{op}_x{vector}_{dtype}", "pool_separable", "pool/separable.cuh",
        f"pool::separable_{op}<{CPP_TYPES[dtype]}, {vector}, {THREADS}>", "PoolSeparableParams", THREADS,
        4 if vector == 1 else 2,
    )
    for op in ("max", "avg")
    for dtype in TUNED_DTYPES
    for vector in (1, CHUNK // ITEMSIZE[dtype])
}  # fmt: skip
ROUTE = {
    dtype: Variant(
        f"pool_route_{dtype}", "pool_route", "pool/route.cuh", f"pool::route<{CPP_TYPES[dtype]}, {THREADS}>",
        "PoolRouteParams", THREADS, 4,
    )
    for dtype in TUNED_DTYPES
}  # fmt: skip
Layout = tuple[dict[str, Any], int]  # the kernel's parameters, less windows and tiling, and its shared bytes


def _run(axis: Axis) -> int:
    return _RUN if axis.stride == axis.dilation == 1 and axis.taps >= _RUN else 1


def _scratch(box: Box, cell_bytes: int, run: int = 1) -> dict[str, int]:
    """The `PoolScratch` struct, at offset 0.

    To spread threads over the banks, rows are whole runs apart where threads write runs, else an odd number of pixels.
    """
    column = box.depth * cell_bytes
    row = (round_up(box.columns, run) if run > 1 else box.columns | 1) * column
    size = round_up(box.layers * box.rows * row, CHUNK)
    return {"offset": 0, "bytes": size, "layer_pitch": box.rows * row, "row_pitch": row, "column_pitch": column}


class _Tiled(NamedTuple):
    """A problem whose tiles are counted in elements of the tensor that it writes."""

    problem: PoolProblem
    axes: tuple[Axis, Axis]
    tensors: dict[str, Layered]
    vector: int = 1

    @property
    def totals(self) -> Box:
        return self.tensors["target"].sizes

    @property
    def routes(self) -> bool:
        return self.problem.op == "max" and self.problem.pass_ == "backward"

    def source(self, tile: Box) -> Box:
        reach = tiles.inputs_of if self.problem.pass_ == "forward" else tiles.windows_of
        return tile._replace(rows=reach(self.axes[0], tile.rows), columns=reach(self.axes[1], tile.columns))

    def stage(self, name: str, box: Box, tile: Box) -> Stage:
        return tiles.stage(self.tensors[name], box, tiles.whole_dimensions(tile, self.totals))

    def layout(self, tile: Box) -> Layout:
        return self._route_layout(tile) if self.routes else self._separable_layout(tile)

    def _separable_layout(self, tile: Box) -> Layout:
        """The results overwrite the source; the first pass's results and the tables follow."""
        problem, source, backward = self.problem, self.source(tile), self.problem.pass_ == "backward"
        staged = self.stage("source", source, tile)
        results, end = tiles.pack_stages({name: self.stage(name, tile, tile) for name in list(self.tensors)[1:]})
        # A maximum stays packed in a vector, and a position is as wide as its value.
        value_bytes = problem.x.itemsize if problem.op == "max" and self.vector > 1 else 4
        state_bytes = self.vector * value_bytes * (2 if problem.index else 1)
        vectors = tile._replace(depth=tile.depth // self.vector)
        row_run, column_run = map(_run, self.axes)
        between = _scratch(vectors._replace(rows=source.rows), min(state_bytes, CHUNK), column_run)
        between["offset"] = max(end, staged.bytes)
        tables = between["offset"] + between["bytes"] * ceil_div(state_bytes, CHUNK)
        weighted = source if backward else tile
        entries = 3 * (tile.rows + tile.columns) + weighted.rows + weighted.columns  # see `TileAxis::Table`
        lines = vectors.layers * vectors.columns * vectors.depth
        strip = round_up(ceil_div(tile.rows, ceil_div(2 * THREADS, lines)), row_run)
        params = {
            "staged": {"source": staged.at(0), "index": None, **results},
            "between": between,
            "across": tiles.items(vectors._replace(rows=source.rows, columns=ceil_div(tile.columns, column_run))),
            "down": tiles.items(vectors._replace(rows=ceil_div(tile.rows, strip))),
            "strip": strip,
            "row_run": row_run,
            "column_run": column_run,
            "tables": tables,
            "backward": backward,
        }
        return params, tables + 4 * entries

    def _route_layout(self, tile: Box) -> Layout:
        """The second pass's sums overwrite the staged tiles, and the results overwrite the first pass's sums."""
        source, target = self.source(tile), self.stage("target", tile, tile)
        staged, end = tiles.pack_stages({name: self.stage(name, source, tile) for name in ("source", "index")})
        sums, between = _scratch(tile, 4), _scratch(tile._replace(columns=source.columns), 8)
        between["offset"] = max(end, sums["bytes"])
        tops = between["offset"] + max(between["bytes"], target.bytes)
        columns = self.axes[1]
        params = {
            "staged": {**staged, "target": target.at(between["offset"])},
            "between": between,
            "sums": sums,
            "window_columns": tiles.items(source._replace(rows=1)),
            "rows": tiles.items(tile._replace(columns=1)),
            "columns": tiles.items(tile._replace(rows=1)),
            "index_width": columns.inputs if windows.index_kind(self.problem) == "plane" else columns.span,
            "tops": tops,
        }
        return params, tops + 4 * source.rows

    @property
    def tiler(self) -> Tiler:
        # The halo of a large window needs the room more than the channels do.
        large = self.axes[0].span * self.axes[1].span > _LARGE_WINDOW
        depth_step = windows.chunk_elements(self.problem.x) if large else tiles.DEPTH_STEP
        return Tiler(self.totals, self.tensors["source"], self.source, lambda tile: self.layout(tile)[1], depth_step)

    def plan(self, variant: Variant, device: Device) -> Plan:
        tile = self.tiler.choose(device, _TILE_BYTES)
        params, shared_bytes = self.layout(tile)
        params["staged"].update(windows=windows.window_params(self.problem), tiling=tiles.tiling(tile, self.totals))
        blocks = self.tensors["source"].outer * tiles.tile_count(tile, self.totals)
        return Plan((variant.launch(blocks, shared_bytes, **params),))


def _tiled(problem: PoolProblem) -> _Tiled | None:
    if (axes := windows.tuned_axes(problem)) is None:
        return None
    tensors = tiles.layered(problem, windows.roles(problem))
    return None if tensors is None else _Tiled(problem, axes, tensors)


def _separable_candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    if (tiled := _tiled(problem)) is None or tiled.routes:
        return
    rows, columns = tiled.axes
    taps = [axis.taps if problem.pass_ == "forward" else tiles.windows_of(axis, 1) for axis in tiled.axes]
    if problem.op == "avg" and max(taps) > _LONGEST_SUM:
        return
    # Packed positions have 16 bits. They count a tile's pixels, of which under 2^14 fit, with rows a window apart.
    positions_fit = problem.index is None or (columns.span <= 4 * columns.inputs and rows.span * columns.span <= 2**16)
    if windows.has_channel_vectors(problem) and positions_fit:
        tiled = tiled._replace(vector=windows.chunk_elements(problem.x))
    if not tiled.tiler.fits(device):
        return
    source, target = (tiled.tensors[name].view for name in ("source", "target"))
    between = target.numel * source.shape[2] / target.shape[2]
    work = between * (40 + 5 * taps[1]) / _run(columns) + target.numel * (60 + 5 * taps[0]) / _run(rows)
    instructions = 3 * source.numel + (work + 10 * target.numel) / (1 if tiled.vector == 1 else 3)
    # A window is never split, so a large one leaves few blocks to an SM, and takes a thread tap after tap.
    smallest = prod(tiled.source(tiled.tiler.smallest)) * source.itemsize
    predicted = windows.seconds(problem, device, instructions * max(1, smallest / _TILE_BYTES))
    predicted += _TAP_CYCLES * sum(taps) / device.clock
    variant = SEPARABLE[problem.op, tiled.vector, problem.dtype]
    yield Candidate(variant, predicted, lambda: tiled.plan(variant, device))


def _route_candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    if (tiled := _tiled(problem)) is not None and tiled.routes and tiled.tiler.fits(device):
        variant, instructions = ROUTE[problem.dtype], 20 * problem.x.numel + 30 * problem.y.numel
        yield Candidate(variant, windows.seconds(problem, device, instructions), lambda: tiled.plan(variant, device))


FAMILIES = (
    Family("pool_separable", PoolProblem, tuple(SEPARABLE.values()), _separable_candidates),
    Family("pool_route", PoolProblem, tuple(ROUTE.values()), _route_candidates),
)
