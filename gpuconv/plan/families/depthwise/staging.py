"""Laying a tile of an image out in shared memory: the `DepthwiseStage` struct."""

from math import gcd
from typing import Any, NamedTuple

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.families.depthwise.geometry import THREADS, Pass, Tile
from gpuconv.plan.structs import tensor_ref
from gpuconv.shapes.view import WIDEST_ACCESS, View

BANK_BYTES = 128  # one pass over all banks
_LEAST_RUN_LANES = 8  # One lane for each element of a run's ragged end.


class Stage(NamedTuple):
    view: View
    padding_mode: str
    image: int  # pitches, in bytes
    channel: int
    row: int
    column: int
    vector: int
    merged: int
    counts: tuple[int, int, int]  # of the pieces, fastest first

    @property
    def nbytes(self) -> int:
        """With room to start anywhere within a chunk."""
        return round_up(self.counts[2] * self.image, WIDEST_ACCESS) + WIDEST_ACCESS

    def struct(self, role: str, offset: int) -> dict[str, Any]:
        fastest, middle, images = self.counts
        pieces = fastest * middle * images
        return {
            "tensor": tensor_ref(role, self.view),
            "offset": offset,
            "image": self.image,
            "channel": self.channel,
            "row": self.row,
            "column": self.column,
            "padding_mode": self.padding_mode,
            "vector": self.vector,
            "merged": self.merged,
            "lane_shift": max(THREADS // pieces, _LEAST_RUN_LANES).bit_length() - 1,
            "pieces": pieces,
            "fastest": fastest,
            "middle": middle,
        }


def congruent(least: int, target: int, modulus: int = WIDEST_ACCESS) -> int:
    return least + (target - least) % modulus


def _image_pitch(least: int, images: int, lane_bytes: int) -> int:
    """A pitch with which the lanes of the next image go on where the `lane_bytes` of this one end, in the banks."""
    return congruent(least, round_up(lane_bytes, WIDEST_ACCESS), BANK_BYTES) if images > 1 else least


def _pixels(view: View, box: Tile, mode: str) -> Stage:
    images, channels, rows, columns = box
    size = view.itemsize
    vector = gcd(view.vector(1), channels)
    column = channels * size
    image = _image_pitch(rows * columns * column, images, column)
    counts = channels // vector, columns, images
    return Stage(view, mode, image, size, columns * column, column, vector * size, 0, counts)


def _planes(view: View, box: Tile, mode: str, whole: tuple[bool, bool], lane_bytes: int) -> Stage:
    images, channels, rows, columns = box
    size = view.itemsize
    if mode != "zeros" or not view.run(3):
        image = _image_pitch(channels * rows * columns * size, images, lane_bytes)
        return Stage(
            view, mode, image, rows * columns * size, columns * size, size, size, 0, (columns, channels, images)
        )
    # A pitch that equals the tensor's stride modulo 16 bytes keeps every run aligned as it is in the tensor.
    merged = 0 if not (whole[1] and view.run(3, 2)) else 1 if not (whole[0] and view.run(3, 2, 1)) else 2
    row = columns * size if merged > 0 else congruent(columns * size, view.strides[2] * size)
    channel = rows * row if merged > 1 else congruent(rows * row, view.strides[1] * size)
    image = congruent(_image_pitch(channels * channel, images, lane_bytes), view.strides[0] * size)
    counts = 1 if merged > 0 else rows, 1 if merged > 1 else channels, images
    return Stage(view, mode, image, channel, row, size, 0, merged, counts)


def source_stage(work: Pass, tile: Tile) -> Stage:
    rows, columns, mode = work.rows, work.columns, work.problem.padding_mode
    box = Tile(tile.images, tile.groups * work.source_channels, rows.staged(tile.rows), columns.staged(tile.columns))
    if work.channels_last:
        return _pixels(work.source, box, mode)
    lane_bytes = ceil_div(tile.columns * columns.down, columns.up) * work.source.itemsize
    return _planes(work.source, box, mode, (rows.is_whole(tile.rows), columns.is_whole(tile.columns)), lane_bytes)


def output_stage(work: Pass, tile: Tile) -> Stage:
    box = tile._replace(groups=tile.groups * work.output_channels)
    if work.channels_last:
        return _pixels(work.output, box, "zeros")
    whole = tile.rows >= work.rows.outputs, tile.columns >= work.columns.outputs
    return _planes(work.output, box, "zeros", whole, tile.columns * work.output.itemsize)
