"""Plans for depthwise/wgrad.cuh: the weight gradient on the FMA units."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.device import MAX_GRID, Device
from gpuconv.plan.families.depthwise.geometry import THREADS, Pass, Tile
from gpuconv.plan.families.depthwise.splits import count_splits, finish, gradient
from gpuconv.plan.families.depthwise.staging import BANK_BYTES, output_stage, source_stage
from gpuconv.plan.families.depthwise.strips import (
    PAIRS,
    PIXELS,
    PLANES,
    Layout,
    items,
    layout_for,
    padded_across,
    zero_bytes,
)
from gpuconv.plan.families.depthwise.tiles import PIXEL_CHANNELS, Strip, can_tile, choose_tile
from gpuconv.plan.types import CPP_TYPES, Candidate, Plan, Variant


class Patch(NamedTuple):
    """The taps that a thread keeps in registers."""

    layout: Layout
    rows: int
    columns: int
    adjacent: bool  # takes only undilated columns at the usual pitch
    blocks: int  # per SM, as its registers allow

    def grid(self, work: Pass) -> tuple[int, int]:
        """How many cover the filter, down and across."""
        phases = work.rows.tap_step
        return phases * ceil_div(work.rows.taps, phases * self.rows), ceil_div(work.columns.taps, self.columns)

    @property
    def table_bytes(self) -> int:
        return 4 * (self.rows * self.columns + 1) * self.layout.width * (THREADS + 1)


_HALF_PATCHES = (
    Patch(PLANES, 3, 3, True, 6),
    Patch(PLANES, 3, 5, False, 5),
    Patch(PLANES, 5, 5, True, 5),
    Patch(PLANES, 7, 7, True, 4),
    Patch(PAIRS, 3, 3, True, 5),
    Patch(PAIRS, 3, 5, False, 4),
    Patch(PAIRS, 5, 5, True, 4),
    Patch(PAIRS, 7, 7, False, 3),
    Patch(PIXELS, 3, 5, False, 5),
)
# A float32 sum takes two registers (long_sums.cuh), which leaves none for a second channel.
_FLOAT_PATCHES = (
    Patch(PLANES, 3, 3, True, 5),
    Patch(PLANES, 3, 5, False, 4),
    Patch(PLANES, 5, 5, True, 4),
    Patch(PLANES, 7, 7, True, 2),
    Patch(PIXELS, 3, 3, True, 5),
    Patch(PIXELS, 3, 5, False, 4),
    Patch(PIXELS, 5, 5, True, 4),
    Patch(PIXELS, 7, 7, False, 2),
)
_PATCHES = {"float16": _HALF_PATCHES, "bfloat16": _HALF_PATCHES, "float32": _FLOAT_PATCHES}
VARIANTS = {
    (patch, dtype): Variant(
        f"depthwise_wgrad_{patch.layout.name}_{patch.rows}x{patch.columns}_{dtype}", "depthwise", "depthwise/wgrad.cuh",
        f"depthwise::wgrad<depthwise::{patch.layout.template}<{CPP_TYPES[dtype]}>, {patch.rows}, {patch.columns}, "
        f"{str(patch.adjacent).lower()}>",
        "DepthwiseWgradParams", THREADS, patch.blocks,
    )
    for dtype, patches in _PATCHES.items()
    for patch in patches
}  # fmt: skip
_STRIP = 14


def _offsets(work: Pass, tile: Tile) -> tuple[int, int, int]:
    """Where the tiles of the input and of the output's gradient start, and where they end."""
    source = source_stage(work, tile)
    start = zero_bytes(work, source)
    middle = start + round_up(source.nbytes, BANK_BYTES)
    return start, middle, middle + output_stage(work, tile).nbytes


def _tile_bytes(work: Pass, tile: Tile) -> int:
    return _offsets(work, tile)[2]


def _strip(work: Pass, tile: Tile, workers: int) -> int:
    """The rows per item. Starting one costs about as much as four rows, but long ones leave some workers idle."""

    def steps(rows: int) -> int:
        return ceil_div(tile.images * tile.columns * work.rows.strips(tile.rows, rows), workers) * (
            min(rows, tile.rows) + 4
        )

    # float32 sums are settled between items, and must not run long before that.
    longest = min(tile.rows, 2 * _STRIP) if work.source.itemsize == 4 else tile.rows
    return min((_STRIP // 2, _STRIP, 2 * _STRIP, longest), key=steps)


def _most_groups(work: Pass, patches: int) -> int:
    """NCHW lanes that share a warp but not a channel would meet in the banks; tiny planes have to accept that."""
    plane = work.rows.outputs * work.columns.outputs * work.output.itemsize
    lanes = THREADS if work.channels_last or plane < 96 else THREADS // (32 * min(patches, 2))
    return max(lanes // work.output_channels, 1)


def _plan(work: Pass, device: Device, patch: Patch) -> Plan:
    problem, width = work.problem, patch.layout.width
    band = _STRIP // 2 if work.rows.down > 1 and work.channels_last else _STRIP
    patch_rows, patch_columns = patch.grid(work)
    patches = patch_rows * patch_columns
    most_groups = _most_groups(work, patches)
    tile = choose_tile(work, device, Strip(width, band, 1), patch.blocks, partial(_tile_bytes, work), most_groups)
    lanes = tile.groups * work.output_channels // width
    assert not (patch.adjacent and work.channels_last) or tile.groups == PIXEL_CHANNELS
    slices = ceil_div(patches, THREADS // lanes)
    block_patches = ceil_div(patches, slices)
    workers = THREADS // (lanes * block_patches)
    across = padded_across(work, tile, tile.columns)
    strip = _strip(work, tile._replace(columns=across), workers)
    source_offset, output_offset, end = _offsets(work, tile)
    shared_bytes = max(end, patch.table_bytes)
    counts = work.tile_counts(tile)
    tiles = work.phases * prod(counts) // counts.groups
    resident = min(device.resident_blocks(THREADS, shared_bytes), patch.blocks)
    splits = count_splits(problem, tiles, counts.groups * slices, device.sms * resident)
    launch = VARIANTS[patch, problem.dtype].launch(
        (counts.groups * splits, slices),
        shared_bytes,
        tiling=work.tiling(tile),
        source=source_stage(work, tile).struct("x", source_offset),
        output=output_stage(work, tile).struct("y", output_offset),
        items=items(work, tile._replace(columns=across), strip, 1),
        gradient=gradient(problem, splits),
        lanes=lanes,
        workers=workers,
        patch_columns=patch_columns,
        tap_phases=work.rows.tap_step,
        patches=patches,
        block_patches=block_patches,
        strip=strip,
        tiles=tiles,
        zero_bytes=source_offset,
    )
    return finish(problem, launch, splits)


def _instructions(work: Pass, patch: Patch) -> float:
    """Roughly what a row of a strip costs, over the whole filter."""
    width, (patch_rows, patch_columns) = patch.layout.width, patch.grid(work)
    length = min(_STRIP // width, work.rows.outputs)
    cells = length + patch.rows - 1
    column = cells * (1 + width + (not patch.adjacent)) + length * patch.rows * width
    fixed = 60 + 3 * cells + length * (2 + 2 * width)
    return patch_rows * (patch_columns * fixed + min(work.columns.taps, work.columns.sources) * column) / length


def _has_adjacent_columns(work: Pass) -> bool:
    """In channels-last, that takes tiles of all 32 channels, which are sure to fit only for small filters."""
    if not work.channels_last:
        return work.columns.dilation == 1
    small = all(axis.dilation == 1 and axis.taps <= 5 and axis.down <= 2 for axis in (work.rows, work.columns))
    return small and work.output_channels == 1 and work.problem.groups >= PIXEL_CHANNELS


def candidates(work: Pass, device: Device) -> Iterator[Candidate]:
    layout = PIXELS if work.channels_last and work.source.itemsize == 4 else layout_for(work)
    if not can_tile(work, device, layout.width, partial(_tile_bytes, work)):
        return
    adjacent = _has_adjacent_columns(work)
    for patch in _PATCHES[work.problem.dtype]:
        if patch.layout == layout and (adjacent or not patch.adjacent) and prod(patch.grid(work)) <= MAX_GRID[1]:
            seconds = work.seconds(device, _instructions(work, patch) / layout.width)
            yield Candidate(VARIANTS[patch, work.problem.dtype], seconds, partial(_plan, work, device, patch))
