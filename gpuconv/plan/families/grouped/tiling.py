"""Cutting the pixels into tiles, and laying a tile out in shared memory."""

from math import ceil, lcm
from typing import Any, NamedTuple

from gpuconv.plan.cost import MEMORY_LATENCY, ceil_div, round_up
from gpuconv.plan.families.grouped.lowering import CELL_BYTES, INDEX_LIMIT, Axis, Lowering
from gpuconv.plan.structs import tensor_ref
from gpuconv.shapes.view import View


class Tiling(NamedTuple):
    images: int
    rows: int
    columns: int
    row_tiles: int
    column_tiles: int
    tiles: int

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns


def cut(lowering: Lowering, pixels: int, step: int) -> Tiling:
    """The tiles of about `pixels` pixels, computed `step` at a time, that load and compute the least."""
    problem, rows, columns = lowering[:3]
    batch, height, width = problem.x.shape[0], rows.pixels, columns.pixels
    image_stride = max(abs(problem.x.strides[0]), abs(problem.y.strides[0]), 1)
    # Every tile must begin on a whole sector of the output, and on a whole word of the source.
    multiple = lcm(16, 2 * columns.spread)
    options = []
    for across in (width, 7 * multiple, 4 * multiple, 2 * multiple, multiple):
        if across > width or across > max(pixels // 2, multiple):
            continue
        down = max(pixels // across // rows.spread, 1) * rows.spread
        row_tiles, column_tiles = ceil_div(height, down), ceil_div(width, across)
        down = height if row_tiles == 1 else round_up(ceil_div(height, row_tiles), rows.spread)
        images = max(min(pixels // (height * width), batch, INDEX_LIMIT // image_stride), 1)
        tiles = ceil_div(batch, images) * row_tiles * column_tiles
        # A row that is cut also costs the sectors that its ends share with the next tile.
        loaded = (down + (rows.span - 1) / rows.stride) * (
            across + (columns.span + 3) / columns.stride * (across < width)
        )
        cost = tiles * (images * loaded + round_up(images * down * across, step))
        options.append((cost, Tiling(images, down, across, row_tiles, column_tiles, tiles)))
    return min(options)[1]


class Cover(NamedTuple):
    """What a tile holds along one axis. The first seven fields are those of `CellAxis`."""

    size: int
    advance: int
    start: int
    step: int
    items: int
    shift: int
    spread: int
    first: int  # the position of the first window
    extent: int  # in positions


def _cover(axis: Axis, pixels: int, clip: bool, together: int = 1) -> Cover:
    """`clip` leaves the zero padding unloaded. Items are aligned runs of `together` positions."""
    length = (pixels - 1) * axis.stride + axis.span
    low, high = ceil_div(-axis.padding, axis.spread), (length - 1 - axis.padding) // axis.spread
    if clip and pixels >= axis.pixels:
        low, high = max(low, -(axis.pair_gap // axis.unit)), min(high, (axis.size - 1) // axis.unit)
    low -= low % together
    items = max(high - low, 0) // together + 1
    shift = low * axis.spread + axis.padding
    first, shift = max(-shift, 0), max(shift, 0)
    extent = max(first + length, shift + (items * together - 1) * axis.spread + 1)
    advance = pixels * axis.stride // axis.spread * axis.unit
    return Cover(axis.size, advance, low * axis.unit, together * axis.unit, items, shift, axis.spread, first, extent)


def _load(view: View, columns: Axis, zeros: bool, stem: bool) -> str:
    """A member of `CellLoad`."""
    if not stem and view.strides[1] == 1 and view.vector(1) * view.itemsize == CELL_BYTES:
        return "copy"
    words = view.itemsize == 2 and zeros and view.vector(3) > 1
    if not columns.pair_gap:
        return "channel_words" if words and view.shape[1] % 8 == 0 else "channels"
    if columns.unit == 2 and zeros and view.shape[1] == 3 and view.vector(1, 3) > 1:
        return "packed_pairs"
    return "pair_words" if words and columns.unit == 2 else "pairs"


class CellTile(NamedTuple):
    """A tile in shared memory. Pitches are in cells."""

    view: View
    load: str
    rows: Cover
    columns: Cover
    images: int
    chunks: int
    phases: int
    phase_pitch: int
    chunk_pitch: int
    row_pitch: int
    image_pitch: int
    nbytes: int

    @property
    def items(self) -> int:
        return self.images * self.rows.items * self.columns.items

    @property
    def cycles(self) -> float:
        """How long loading it keeps an SM busy."""
        return self.items * (0.6 + self.chunks * (0.2 if self.load == "copy" else 0.4))

    def latency(self, threads: int, stages: int) -> int:
        if self.load == "copy":
            return MEMORY_LATENCY * (3 if stages == 1 else 0)
        # A thread has four cells of an image in flight, or 32 channels.
        batches = self.items / 4 if self.chunks == 1 else self.items * ceil_div(self.chunks, 2 * self.view.itemsize)
        return MEMORY_LATENCY * ceil(batches / threads)

    def struct(self, role: str, offset: int = 0, padding_mode: str = "zeros", pair_gap: int = 0) -> dict[str, Any]:
        """The `CellSource` struct."""
        fields = "size", "advance", "start", "step", "count", "shift", "spread"
        pitches = "image_pitch", "row_pitch", "chunk_pitch", "phase_pitch"
        return {
            "tensor": tensor_ref(role, self.view),
            "load": self.load,
            "padding_mode": padding_mode,
            "batch": self.view.shape[0],
            "channels": self.view.shape[1],
            "rows": dict(zip(fields, self.rows, strict=False)),
            "columns": dict(zip(fields, self.columns, strict=False)),
            "chunks": self.chunks,
            "phases": self.phases,
            "items": self.items,
            "pair_gap": pair_gap,
            "offset": offset,
            **{pitch: getattr(self, pitch) * CELL_BYTES for pitch in pitches},
        }


def _chunk_pitch(cells: int, chunks: int, itemsize: int) -> int:
    """Spreads over all banks the eight cells that adjacent lanes copy: eight chunks, or four of two pixels."""
    if chunks == 4 and itemsize == 2:
        return cells + (2 - cells) % 4
    return cells | (chunks > 1)


def window_tile(lowering: Lowering, tiling: Tiling, chunks: int) -> CellTile:
    """The source's cells that a tile's windows cover."""
    problem, rows, columns = lowering[:3]
    view, zeros = lowering.source, problem.padding_mode == "zeros"
    load = _load(view, columns, zeros, lowering.stem)
    down = _cover(rows, tiling.rows, zeros)
    across = _cover(columns, tiling.columns, zeros, 2 if load == "channel_words" else 1)
    phase_pitch = ceil_div(across.extent, columns.stride)
    chunk_pitch = _chunk_pitch(phase_pitch * columns.stride, chunks, view.itemsize)
    # Eight successive pixels lie in different banks even where they run on into the next row or image.
    least = chunks * chunk_pitch
    row_pitch = next((p for p in range(least, least + 8) if (p * rows.stride - tiling.columns) % 8 == 0), least)
    image_pitch = down.extent * row_pitch
    image_pitch += (tiling.rows * tiling.columns - image_pitch) % 8
    pitches = phase_pitch, chunk_pitch, row_pitch, image_pitch
    nbytes = tiling.images * image_pitch * CELL_BYTES
    return CellTile(view, load, down, across, tiling.images, chunks, columns.stride, *pitches, nbytes)


def pixel_tile(view: View, tiling: Tiling, chunks: int, room: int) -> CellTile:
    """A tile's own cells as [chunk][pixel], with room for `room` chunks and for whole steps of 16 pixels."""
    rows, columns = Axis(view.shape[2], view.shape[2]), Axis(view.shape[3], view.shape[3])
    load = _load(view, columns, True, False)
    down, across = _cover(rows, tiling.rows, True), _cover(columns, tiling.columns, True, 1 + (load == "channel_words"))
    chunk_pitch = _chunk_pitch(round_up(tiling.pixels, 16), chunks, view.itemsize)
    pitches = 0, chunk_pitch, tiling.columns, tiling.rows * tiling.columns
    return CellTile(view, load, down, across, tiling.images, chunks, 1, *pitches, room * chunk_pitch * CELL_BYTES)


def share_out(tiles: int, slices: int, blocks: int) -> tuple[int, int]:
    """Workers per slice, for about `blocks` blocks at once, and the most tiles that one takes."""
    turns = ceil_div(tiles, max(blocks // slices, 1))
    return ceil_div(tiles, turns), turns


def tile_grid(lowering: Lowering, tiling: Tiling, tile: CellTile, **schedule: int) -> dict[str, int]:
    """The `TileGrid` struct."""
    return {
        "batch": lowering.source.shape[0],
        "height": lowering.rows.pixels,
        "width": lowering.columns.pixels,
        "pixels": tiling.pixels,
        "window_pitch": lowering.rows.stride * tile.row_pitch * CELL_BYTES,
        **tiling._asdict(),
        **schedule,
    }
