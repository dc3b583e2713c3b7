"""What the plans of the FMA kernels share; the counterpart of depthwise/strip.cuh."""

from math import gcd
from typing import NamedTuple

from gpuconv.plan.cost import round_up
from gpuconv.plan.families.depthwise.geometry import Pass, Tile
from gpuconv.plan.families.depthwise.staging import BANK_BYTES, Stage
from gpuconv.shapes.view import WIDEST_ACCESS


class Layout(NamedTuple):
    name: str
    template: str
    width: int  # channels per thread


PLANES = Layout("nchw", "Planes", 1)
PIXELS = Layout("nhwc1", "Pixels", 1)
PAIRS = Layout("nhwc2", "PixelPairs", 2)


def layout_for(work: Pass) -> Layout:
    if not work.channels_last:
        return PLANES
    residual = work.problem.residual
    paired = work.source_channels == work.output_channels == 1 and work.problem.groups % 2 == 0
    return PAIRS if paired and (residual is None or residual.vector(1) > 1) else PIXELS


def zero_bytes(work: Pass, source: Stage) -> int:
    """Enough zeros for a window in the padding to move across the whole filter."""
    return BANK_BYTES + round_up(work.columns.span * source.column, BANK_BYTES)


def padded_across(work: Pass, tile: Tile, lanes: int, columns: int = 1) -> int:
    """The lanes to give a row that needs `lanes`, of `columns` outputs each.

    With a few idle ones, NCHW rows end where the next image's banks begin. Filters that do little arithmetic for each
    load can spare them.
    """
    axis, size = work.columns, work.source.itemsize
    apart = size * columns * axis.down // axis.up  # bytes
    if work.channels_last or tile.images == 1 or apart * axis.up < 4 or axis.taps > (1 + size) * axis.down:
        return lanes
    padded = round_up(lanes, WIDEST_ACCESS // gcd(max(apart, 4), WIDEST_ACCESS))
    return padded if 7 * padded <= 8 * lanes else lanes


def items(work: Pass, tile: Tile, strip: int, lanes: int) -> dict[str, int]:
    """The `DepthwiseItems` of a tile whose channels take `lanes` items."""
    count = lanes * tile.images * tile.columns * work.rows.strips(tile.rows, strip)
    return {"count": count, "channels": lanes, "images": tile.images, "columns": tile.columns}
