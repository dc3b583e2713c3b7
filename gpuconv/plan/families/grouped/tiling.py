"""Cutting the pixels into tiles, and laying a tile out in shared memory."""

from math import inf, lcm
from typing import Any, NamedTuple

from gpuconv.plan.cost import MEMORY_LATENCY, ceil_div, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.families.grouped.lowering import CELL_BYTES, INDEX_LIMIT, STACK_COLUMNS, STACK_ROWS, Axis, Lowering
from gpuconv.plan.structs import tensor_ref
from gpuconv.shapes.view import View

SECTOR_BYTES = 32
_IMAGE_RUN = 5  # kImageRun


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


class Costs(NamedTuple):
    """What a block does for each pixel."""

    chunks: int  # of the source
    filters: int
    cycles: float
    step: int  # pixels that are computed at once
    other_bytes: int  # of shared memory, besides the source's tile


def _cycles(lowering: Lowering, tiling: Tiling, costs: Costs, device: Device) -> float:
    rows, columns, source, result = lowering.rows, lowering.columns, lowering.source, lowering.result
    lines = tiling.images * ((tiling.rows - 1) * rows.stride + rows.span) / rows.spread
    cells = ((tiling.columns - 1) * columns.stride + columns.span) / columns.spread
    # Pitches add about a tenth.
    shared_bytes = 1.1 * lines * cells * rows.spread * columns.spread * costs.chunks * CELL_BYTES + costs.other_bytes
    resident = min(device.shared_per_sm // shared_bytes, 4)
    if not resident:
        return inf
    phases = lowering.row_phases
    cycles = lines * cells * (0.6 + 0.4 * costs.chunks)
    cycles += phases * round_up(tiling.pixels // phases, costs.step) * costs.cycles
    if tiling.column_tiles > 1:  # An NCHW row that is cut shares the lines, or even the sectors, at its ends.
        if source.strides[3] == 1:
            cycles += 3 * lines * min(source.shape[1], costs.chunks * CELL_BYTES // source.itemsize)
        if result.strides[3] == 1:
            cycles += tiling.rows * costs.filters * (4 if result.strides[2] * result.itemsize % SECTOR_BYTES else 1)
    return tiling.tiles * cycles * (1 + 1 / resident)  # Other blocks work while one waits for its tile.


def cut(lowering: Lowering, pixels: int, costs: Costs, device: Device) -> Tiling:
    """The tiles of about `pixels` pixels that take the least work."""
    problem, rows, columns = lowering[:3]
    batch, height, width = problem.x.shape[0], round_up(rows.pixels, lowering.row_phases), columns.pixels
    image_stride = max(abs(problem.x.strides[0]), abs(problem.y.strides[0]), 1)
    images = max(min(pixels // (height * width), batch, INDEX_LIMIT // image_stride), 1)
    band = rows.spread  # Tiles have whole bands of rows.
    if lowering.stacked:
        images, band, height, width = 1, STACK_ROWS, round_up(height, STACK_ROWS), round_up(width, STACK_COLUMNS)
    # Every tile must begin on a whole sector of the output, and on a whole word of the source.
    multiple = lcm(16, 2 * columns.spread)
    most = max(pixels // band, multiple)
    widest = width if width <= most else max(pixels // height // multiple, 1) * multiple
    options = []
    for across in (widest, 7 * multiple, 4 * multiple, 2 * multiple, multiple):
        if across > min(width, most):
            continue
        # A few pixels too many are better than a row too few.
        down = max(pixels * 33 // 32 // across // band, 1) * band
        row_tiles, column_tiles = ceil_div(height, down), ceil_div(width, across)
        down = height if row_tiles == 1 else round_up(ceil_div(height, row_tiles), band)
        tiles = ceil_div(batch, images) * row_tiles * column_tiles
        options.append(Tiling(images, down, across, row_tiles, column_tiles, tiles))
    # If none seems to fit, the narrowest comes closest.
    return min(reversed(options), key=lambda tiling: _cycles(lowering, tiling, costs, device))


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
    row_phases: int
    phases: int
    phase_pitch: int
    chunk_pitch: int
    row_pitch: int
    window_pitch: int
    image_pitch: int
    nbytes: int
    run: int = 1  # rows that a thread loads together

    @property
    def runs(self) -> int:
        return ceil_div(self.rows.items, self.run)

    @property
    def items(self) -> int:
        return self.images * self.runs * self.columns.items

    @property
    def cycles(self) -> float:
        """How long loading it keeps an SM busy."""
        return self.items * (0.6 + self.run * self.chunks * (0.2 if self.load == "copy" else 0.4))

    def latency(self, threads: int, stages: int) -> int:
        if self.load == "copy":
            return MEMORY_LATENCY * (3 if stages == 1 else 0)
        # A thread has 32 channels of an item in flight.
        return MEMORY_LATENCY * ceil_div(self.items * ceil_div(self.chunks, 2 * self.view.itemsize), threads)

    def struct(self, role: str, offset: int = 0, padding_mode: str = "zeros", pair_gap: int = 0) -> dict[str, Any]:
        """The `CellSource` struct."""
        fields = "size", "advance", "start", "step", "count", "shift", "spread"
        pitches = "image_pitch", "window_pitch", "row_pitch", "chunk_pitch", "phase_pitch"
        return {
            "tensor": tensor_ref(role, self.view),
            "load": self.load,
            "padding_mode": padding_mode,
            "batch": self.view.shape[0],
            "channels": self.view.shape[1],
            "rows": dict(zip(fields, self.rows, strict=False)),
            "columns": dict(zip(fields, self.columns, strict=False)),
            "chunks": self.chunks,
            "row_phases": self.row_phases,
            "phases": self.phases,
            "items": self.items,
            "runs": self.runs,
            "pair_gap": pair_gap,
            "offset": offset,
            **{pitch: getattr(self, pitch) * CELL_BYTES for pitch in pitches},
        }


def _chunk_pitch(cells: int, chunks: int, itemsize: int) -> int:
    """Spreads over all banks the eight cells that adjacent lanes copy: eight chunks, or four of two pixels."""
    if chunks == 4 and itemsize == 2:
        return cells + (2 - cells) % 4
    return cells | (chunks > 1)


def _padded(pitch: int, times: int, pixels: int) -> int:
    """The least pitch from this one on, `times` of which pass as many banks as `pixels` cells do, if any does."""
    return pitch + (pixels - times * pitch) // times % (8 // times)


def window_tile(lowering: Lowering, tiling: Tiling, chunks: int) -> CellTile:
    """The source's cells that a tile's windows cover."""
    problem, rows, columns = lowering[:3]
    view, zeros = lowering.source, problem.padding_mode == "zeros"
    load = _load(view, columns, zeros, lowering.stem)
    down = _cover(rows, tiling.rows, zeros)
    across = _cover(columns, tiling.columns, zeros, 2 if load == "channel_words" else 1)
    # wgrad reads two float32 taps at a time, which must be an odd number of cells apart.
    phase_pitch = ceil_div(across.extent, columns.stride) | (lowering.stem and view.itemsize == 4)
    chunk_pitch = _chunk_pitch(phase_pitch * columns.stride, chunks, view.itemsize)
    # Eight successive pixels lie in different banks even where they run on into the next row or image.
    row_pitch, row_phases = chunks * chunk_pitch, rows.stride // 2 if problem.pool else rows.stride
    window_pitch = _padded(row_phases * row_pitch, lowering.row_phases * rows.stride // row_phases, tiling.columns)
    extent = (down.extent - 1) // row_phases * window_pitch + ((down.extent - 1) % row_phases + 1) * row_pitch
    image_pitch = _padded(extent, 1, tiling.rows // lowering.row_phases * tiling.columns)
    pitches = phase_pitch, chunk_pitch, row_pitch, window_pitch, image_pitch
    nbytes, run = tiling.images * image_pitch * CELL_BYTES, _IMAGE_RUN if lowering.stem else 1
    return CellTile(view, load, down, across, tiling.images, chunks, row_phases, columns.stride, *pitches, nbytes, run)


def pixel_tile(view: View, tiling: Tiling, chunks: int, room: int) -> CellTile:
    """A tile's own cells as [chunk][pixel], with room for `room` chunks and for whole steps of 16 pixels."""
    rows, columns = Axis(view.shape[2], view.shape[2]), Axis(view.shape[3], view.shape[3])
    load = _load(view, columns, True, False)
    down, across = _cover(rows, tiling.rows, True), _cover(columns, tiling.columns, True, 1 + (load == "channel_words"))
    chunk_pitch = _chunk_pitch(round_up(tiling.pixels, 16), chunks, view.itemsize)
    pitches = 0, chunk_pitch, 0, tiling.columns, tiling.rows * tiling.columns
    return CellTile(view, load, down, across, tiling.images, chunks, 1, 1, *pitches, room * chunk_pitch * CELL_BYTES)


def share_out(tiles: int, slices: int, blocks: int) -> tuple[int, int]:
    """Workers per slice, for about `blocks` blocks at once, and the most tiles that one takes."""
    turns = ceil_div(tiles, max(blocks // slices, 1))
    return ceil_div(tiles, turns), turns


def tile_grid(lowering: Lowering, tiling: Tiling, tile: CellTile, **schedule: int) -> dict[str, int]:
    """The `TileGrid` struct."""
    stacked = lowering.stacked
    return {
        "batch": lowering.source.shape[0],
        "height": lowering.rows.pixels,
        "width": lowering.columns.pixels,
        **tiling._asdict(),
        "tile_rows": tiling.rows,
        "tile_columns": tiling.columns,
        "row_phases": lowering.row_phases,
        "columns": STACK_COLUMNS if stacked else tiling.columns,
        "stacked": stacked,
        "rows": tiling.rows // lowering.row_phases,
        "pixels": tiling.pixels // lowering.row_phases,
        "window_pitch": lowering.rows.stride // tile.row_phases * tile.window_pitch * CELL_BYTES,
        **schedule,
    }
