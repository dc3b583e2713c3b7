"""Cutting a pooling problem into tiles, and laying those out in shared memory; see pool/staging.cuh."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.families.pool.windows import INT_LIMIT, views
from gpuconv.shapes.pool import Axis, PoolProblem
from gpuconv.shapes.view import WIDEST_ACCESS, View

CHUNK = WIDEST_ACCESS
_SMALLEST_TILE = 6 * 1024  # bytes; below it a block's set-up outweighs its work
_SURELY_FITS = 1000  # source elements
DEPTH_STEP = 16  # channels, so that a tile of byte indices is whole chunks
_ROOM = (3, 2), (2, 4), (1, 8)  # blocks to an SM, and the rereading that makes so few worth it
_LAYERS, _ROWS, _COLUMNS, _DEPTH = range(4)  # a `Box`'s dimensions
_OUTWARDS = _COLUMNS, _ROWS, _LAYERS


class Box(NamedTuple):
    """Sizes or strides. NCHW has channels as layers and a depth of 1; channels_last has images as layers."""

    layers: int
    rows: int
    columns: int
    depth: int


class Layered(NamedTuple):
    """A tensor as `outer` boxes, with strides in bytes."""

    role: str
    view: View
    outer: int
    outer_stride: int
    sizes: Box
    strides: Box


class Stage(NamedTuple):
    params: dict[str, Any]  # `PoolStage`, at offset 0
    bytes: int

    def at(self, offset: int) -> dict[str, Any]:
        return {**self.params, "offset": offset}


def layer(role: str, view: View, interleaved: bool, merged: bool) -> Layered:
    """`merged` runs the layers of NCHW on from one image to the next."""
    n, c, h, w = view.shape
    image, channel, row, column = (
        stride * view.itemsize if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)
    )
    if interleaved:
        return Layered(role, view, 1, 0, Box(n, h, w, c), Box(image, row, column, view.itemsize))
    if merged:
        n, c, image, channel = 1, n * c, 0, channel if c > 1 else image
    return Layered(role, view, n, image, Box(c, h, w, 1), Box(channel, row, column, view.itemsize))


def planes_run_on(view: View) -> bool:
    return 1 in view.shape[:2] or view.strides[0] == view.shape[1] * view.strides[1]


def layered(problem: PoolProblem, tensors: dict[str, tuple[str, View]]) -> dict[str, Layered] | None:
    """The tensors in one format, or None if they share none."""
    every = views(problem)
    interleaved = problem.x.shape[1] > 1 and all(view.strides[1] == 1 for view in every)
    if not interleaved and not all(view.run(3) for view in every):
        return None
    merged = all(map(planes_run_on, every))
    result = {name: layer(role, view, interleaved, merged) for name, (role, view) in tensors.items()}
    return result if all(max(tensor.strides[1:3]) < INT_LIMIT for tensor in result.values()) else None


class _Span(NamedTuple):
    """The part of a tile that is contiguous in global memory."""

    pitches: list[int]  # of the dimensions that it joins to the depth: columns, rows and layers, in that order
    bytes: int
    aligned: bool  # whether it begins and ends on a chunk's boundary in every tile


def _crowds_banks(layer_bytes: int) -> bool:
    return layer_bytes % 64 == 0


def _span(tensor: Layered, box: Box, whole: Sequence[bool], spread_layers: bool) -> _Span:
    pitches: list[int] = []
    size, uncut = box.depth * tensor.view.itemsize, whole[_DEPTH]
    # What a span's ends can move by from one span or tile to the next.
    shifts = [tensor.view.alignment, tensor.outer_stride]
    shifts += [] if uncut else [size, tensor.sizes.depth * tensor.view.itemsize]
    for dimension in _OUTWARDS:
        stride = tensor.strides[dimension]
        apart = spread_layers and dimension == _LAYERS and _crowds_banks(size)
        if box[dimension] > 1 and (not uncut or stride != size or apart):
            shifts += tensor.strides[: dimension + 1]
            break
        pitches.append(size)
        size, uncut = size * box[dimension], uncut and whole[dimension]
        shifts.append(0 if uncut else stride)
    return _Span(pitches, size, not any(shift % CHUNK for shift in (*shifts, size)))


def stage(tensor: Layered, box: Box, whole: Sequence[bool], spread_layers: bool = False) -> Stage:
    """The layout of tiles of at most `box`, each of which holds all of the tensor's dimensions that are `whole`.

    `spread_layers` keeps a chunk between layers that would otherwise start on the same few banks.
    """
    span = _span(tensor, box, whole, spread_layers)
    pitches, extent, joined = list(span.pitches), span.bytes, len(span.pitches)
    for dimension in _OUTWARDS[joined:]:
        if len(pitches) == joined and not span.aligned:
            extent += 2 * CHUNK  # A misaligned span's chunks reach out at both ends.
        elif spread_layers and dimension == _LAYERS and _crowds_banks(extent):
            extent += CHUNK
        pitches.append(extent + (tensor.strides[dimension] - extent) % CHUNK)
        extent = pitches[-1] * box[dimension]
    columns, rows, layers = [1] * joined + [box[dimension] for dimension in _OUTWARDS[joined:]]  # counted in spans
    params = {
        "data": tensor.role,
        "outer_stride": tensor.outer_stride,
        **dict(zip(("layer_stride", "row_stride", "column_stride"), tensor.strides, strict=False)),
        **dict(zip(("column_pitch", "row_pitch", "layer_pitch"), pitches, strict=True)),
        "element": tensor.view.itemsize,
        "joined": joined,
        "aligned": span.aligned,
        "spans": layers * rows * columns,
        "span_chunks": max(span.bytes // CHUNK, 1),
        "row_spans": columns,
        "layer_rows": rows,
    }
    return Stage(params, round_up(extent if span.aligned else extent + CHUNK, CHUNK))


def whole_dimensions(tile: Box, totals: Box) -> list[bool]:
    return [size >= total for size, total in zip(tile, totals, strict=True)]


def tiling(tile: Box, totals: Box) -> dict[str, Any]:
    """The `PoolTiling` struct."""
    return {
        name: {"total": total, "size": size, "tiles": ceil_div(total, size)}
        for name, size, total in zip(Box._fields, tile, totals, strict=True)
    }


def tile_count(tile: Box, totals: Box) -> int:
    return prod(ceil_div(total, size) for size, total in zip(tile, totals, strict=True))


def items(box: Box, layer_step: int = 1) -> dict[str, int]:
    """The `PoolItems` struct."""
    return {**box._asdict(), "count": prod(box), "layer_step": layer_step}


def inputs_of(axis: Axis, windows: int) -> int:
    """The most inputs that a tile of this many windows stages."""
    if windows >= axis.outputs:
        return axis.inputs
    if axis.stride == 0:
        return min(axis.inputs, ceil_div(windows * axis.inputs, axis.outputs) + 1)
    return min(axis.inputs, (windows - 1) * axis.stride + axis.span)


def windows_of(axis: Axis, inputs: int) -> int:
    """The most windows that cover a tile of this many inputs."""
    if axis.stride == 0:
        return min(axis.outputs, ceil_div(inputs * axis.outputs, axis.inputs) + 1)
    return min(axis.outputs, (inputs + axis.span - 2) // axis.stride + 1)


def _is_worth_its_room(size: int, rereading: float, device: Device) -> bool:
    """Whether to keep a tile of `size` bytes, when cutting it would have each input read `rereading` times.

    Fewer blocks to an SM hide less latency, but a tile not much larger than a window costs its area per output.
    """
    return any(rereading > most and size <= device.shared_per_block // blocks for blocks, most in _ROOM)


class Tiler(NamedTuple):
    """Chooses the tile of a kernel that needs `shared_bytes(tile)` and reads the box `source(tile)`."""

    totals: Box
    tensor: Layered  # the source
    source: Callable[[Box], Box]
    shared_bytes: Callable[[Box], int]
    depth_step: int = DEPTH_STEP

    @property
    def steps(self) -> Box:
        """A dimension is cut only at multiples of its step."""
        return Box(1, 1, 1, self.depth_step)

    @property
    def smallest(self) -> Box:
        return Box(*map(min, self.steps, self.totals))

    def fits(self, device: Device) -> bool:
        smallest = self.smallest
        return prod(self.source(smallest)) <= _SURELY_FITS or self.shared_bytes(smallest) <= device.shared_per_block

    def choose(self, device: Device, budget: int) -> Box:
        """As large as `budget` allows, or smaller to fill the card; larger only where a cut would cost too much."""
        tile = self.totals._replace(layers=1)
        size = self.shared_bytes(tile)
        budget = min(budget, max(size * self.totals.layers * self.tensor.outer // (4 * device.sms), _SMALLEST_TILE))
        if size <= budget:
            each = self.shared_bytes(tile._replace(layers=16)) // 16 + 1  # with any room between layers
            return self._cut(self.totals, _LAYERS, budget // each)
        least = self._reading(tile)
        while size > budget:
            share = max(budget / size, 0.5)
            cuttable = [dimension for dimension in (_ROWS, _COLUMNS, _DEPTH) if tile[dimension] > self.steps[dimension]]
            best = min((self._cut(tile, d, int(tile[d] * share)) for d in cuttable), key=self._reading, default=None)
            if best is None or _is_worth_its_room(size, self._reading(best) / least, device):
                break
            tile, size = best, self.shared_bytes(best)
        return tile

    def _cut(self, tile: Box, dimension: int, most: int) -> Box:
        """`tile` with a dimension of at most `most`, evened out so that the last tile is not a sliver."""
        total, step = self.totals[dimension], self.steps[dimension]
        pieces = ceil_div(total, max(most // step, 1) * step)
        return tile._replace(**{Box._fields[dimension]: min(round_up(ceil_div(total, pieces), step), total)})

    def _reading(self, tile: Box) -> float:
        """Bytes read per unit of work, counting halos, what the ends of a span waste, and a little for each strip."""
        source = self.source(tile)
        span = source.depth * self.tensor.view.itemsize
        if tile.depth >= self.totals.depth:
            span *= source.columns * (source.rows if tile.columns >= self.totals.columns else 1)
        whole_sectors = tile.depth < self.totals.depth and self.tensor.strides.columns % 32 == 0
        waste = 12 if whole_sectors else 48  # bytes
        return prod(source) * (1 + waste / span) * (1 + 0.25 / tile.rows) / prod(tile)


def pack_stages(stages: dict[str, Stage], offset: int = 0) -> tuple[dict[str, Any], int]:
    """The stages' structs, one after another from `offset`, and where they end."""
    params = {}
    for name, part in stages.items():
        params[name] = part.at(offset)
        offset += part.bytes
    return params, offset
