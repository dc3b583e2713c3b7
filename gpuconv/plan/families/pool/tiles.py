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
_DEPTH_STEP = 16  # channels, so that a tile of byte indices is whole chunks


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


def stage(tensor: Layered, box: Box, whole: Sequence[bool], spread_layers: bool = False) -> Stage:
    """The layout of tiles of at most `box`, each of which holds all of the tensor's dimensions that are `whole`.

    `spread_layers` keeps a chunk between layers that would otherwise start on the same few banks.
    """
    extent = span = box.depth * tensor.view.itemsize
    flat, joined, pitches = whole[3], 0, []
    steps = [tensor.view.alignment, tensor.outer_stride, 0 if flat else tensor.sizes.depth * tensor.view.itemsize]
    steps += [0 if flat else extent]
    for level, dimension in enumerate((2, 1, 0)):
        size, stride = box[dimension], tensor.strides[dimension]
        apart = spread_layers and dimension == 0 and extent % 64 == 0
        if joined == level and (size == 1 or (flat and stride == span and not apart)):
            joined, flat = joined + 1, flat and whole[dimension]
            steps.append(0 if flat else stride)
            pitches.append(span)
            extent = span = span * size
            continue
        steps.append(stride)
        if joined == level and any(step % CHUNK for step in (*steps, span, *tensor.strides[:dimension])):
            extent += 2 * CHUNK  # A misaligned span's chunks reach out at both ends.
        elif apart:
            extent += CHUNK
        pitches.append(extent + (stride - extent) % CHUNK)
        extent = pitches[-1] * size
    aligned = not any(step % CHUNK for step in (*steps, span))
    counts = [size if level >= joined else 1 for level, size in enumerate((box.columns, box.rows, box.layers))]
    params = {
        "data": tensor.role,
        "outer_stride": tensor.outer_stride,
        **dict(zip(("layer_stride", "row_stride", "column_stride"), tensor.strides, strict=False)),
        **dict(zip(("column_pitch", "row_pitch", "layer_pitch"), pitches, strict=True)),
        "element": tensor.view.itemsize,
        "joined": joined,
        "aligned": aligned,
        "spans": prod(counts),
        "span_chunks": max(span // CHUNK, 1),
        "row_spans": counts[0],
        "layer_rows": counts[1],
    }
    return Stage(params, round_up(extent if aligned else extent + CHUNK, CHUNK))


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


class Tiler(NamedTuple):
    """Chooses the tile of a kernel that needs `shared_bytes(tile)` and reads the box `source(tile)`."""

    totals: Box
    tensor: Layered  # the source
    source: Callable[[Box], Box]
    shared_bytes: Callable[[Box], int]
    steps: Box = Box(1, 1, 1, _DEPTH_STEP)  # a dimension is cut only at multiples of its step

    @property
    def smallest(self) -> Box:
        return Box(*map(min, self.steps, self.totals))

    def fits(self, device: Device) -> bool:
        smallest = self.smallest
        return prod(self.source(smallest)) <= _SURELY_FITS or self.shared_bytes(smallest) <= device.shared_per_block

    def choose(self, device: Device, budget: int) -> Box:
        """As large as `budget` allows, or smaller to fill the card; larger only where cuts would double the reading."""
        tile = self.totals._replace(layers=1)
        size = self.shared_bytes(tile)
        budget = min(budget, max(size * self.totals.layers * self.tensor.outer // (4 * device.sms), _SMALLEST_TILE))
        if size <= budget:
            each = self.shared_bytes(tile._replace(layers=16)) // 16 + 1  # with any room between layers
            return self._cut(self.totals, 0, budget // each)
        least = self._reading(tile)
        while size > budget:
            share = max(budget / size, 0.5)
            cuts = [self._cut(tile, d, int(tile[d] * share)) for d in (1, 2, 3) if tile[d] > self.steps[d]]
            best = min(cuts, key=self._reading, default=None)
            if best is None or (self._reading(best) > 2 * least and size <= device.shared_per_block // 3):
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
        waste = 48
        if tile.depth < self.totals.depth:
            waste = 48 if self.tensor.strides.columns % 32 else 12
        else:
            span *= source.columns * (source.rows if tile.columns >= self.totals.columns else 1)
        return prod(source) * (1 + waste / span) * (1 + 0.25 / tile.rows) / prod(tile)


def pack_stages(stages: dict[str, Stage], offset: int = 0) -> tuple[dict[str, Any], int]:
    """The stages' structs, one after another from `offset`, and where they end."""
    params = {}
    for name, part in stages.items():
        params[name] = part.at(offset)
        offset += part.bytes
    return params, offset
