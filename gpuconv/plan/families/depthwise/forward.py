"""Plans for fprop and dgrad on the FMA units: depthwise/sliding.cuh for common filters, and forward.cuh for any."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from math import prod

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import TUNED_DTYPES, epilogue
from gpuconv.plan.families.depthwise.geometry import THREADS, Axis, Pass, Tile
from gpuconv.plan.families.depthwise.staging import BANK_BYTES, Stage, output_stage, source_stage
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
from gpuconv.plan.families.depthwise.tiles import Strip, can_tile, choose_tile
from gpuconv.plan.types import CPP_TYPES, Candidate, Plan, Variant

_STRIP = 8  # kStrip of forward.cuh
GENERIC = {
    (layout, dtype): Variant(
        f"depthwise_{layout.name}_any_{dtype}", "depthwise", "depthwise/forward.cuh",
        f"depthwise::forward<depthwise::{layout.template}<{CPP_TYPES[dtype]}>>", "DepthwiseForwardParams", THREADS, 4,
    )
    for layout in (PLANES, PAIRS, PIXELS)
    for dtype in TUNED_DTYPES
}  # fmt: skip
# Filter sizes, with the blocks per SM that their registers allow.
_SIZES = {PLANES: {3: 7, 5: 5, 7: 4}, PAIRS: {3: 6, 5: 3, 7: 2}}
SLIDING = {
    (layout, size, dtype): Variant(
        f"depthwise_{layout.name}_{size}x{size}_{dtype}", "depthwise", "depthwise/sliding.cuh",
        f"depthwise::sliding<depthwise::{layout.template}<{CPP_TYPES[dtype]}>, {size}>", "DepthwiseForwardParams",
        THREADS, blocks,
    )
    for layout, sizes in _SIZES.items()
    for size, blocks in sizes.items()
    for dtype in TUNED_DTYPES
}  # fmt: skip


def _offsets(work: Pass, tile: Tile, source: Stage) -> list[int]:
    """Where the source, the filters, the biases, the column table and the output start, and where they end."""
    channels = tile.groups * work.output_channels
    zero_rows = 0 if work.channels_last else work.rows.staged(tile.rows)  # that sliding.cuh walks down
    sizes = (
        max(zero_bytes(work, source), BANK_BYTES + zero_rows * (source.row % BANK_BYTES)),
        source.nbytes,
        4 * channels * work.source_channels * (work.taps | 1),
        4 * channels,
        16 * tile.columns,
        0 if work.channels_last else output_stage(work, tile).nbytes,
    )
    return list(accumulate(round_up(size, BANK_BYTES) for size in sizes))


def _shared_bytes(work: Pass, tile: Tile) -> int:
    return _offsets(work, tile, source_stage(work, tile))[-1]


def _plan(work: Pass, variant: Variant, tile: Tile, strip: Strip, columns: int, paired: bool = False) -> Plan:
    """`columns` is the number of strips across the tile."""
    source = source_stage(work, tile)
    source_offset, filters, biases, column_table, output_offset, end = _offsets(work, tile, source)
    lanes = tile.groups * work.output_channels // strip.channels
    launch = variant.launch(
        work.phases * prod(work.tile_counts(tile)),
        end,
        tiling=work.tiling(tile),
        source=source.struct(work.roles[0], source_offset),
        output=output_stage(work, tile).struct(work.roles[1], output_offset),
        items=items(work, tile._replace(columns=columns), strip.rows, lanes),
        filter=work.filter_ref(),
        epilogue=epilogue(work.problem),
        filter_taps=work.taps,
        filter_columns=work.columns.taps,
        filter_pitch=work.taps | 1,
        strip=strip.rows,
        paired=paired,
        zero_bytes=source_offset,
        filter_offset=filters,
        bias_offset=biases,
        column_offset=column_table,
    )
    return Plan((launch,))


def _tile(work: Pass, device: Device, variant: Variant, strip: Strip) -> Tile:
    return choose_tile(work, device, strip, variant.min_blocks, partial(_shared_bytes, work), work.problem.groups)


def _generic_plan(work: Pass, device: Device, variant: Variant, width: int) -> Plan:
    strip = Strip(width, _STRIP, 1)
    tile = _tile(work, device, variant, strip)
    return _plan(work, variant, tile, strip, tile.columns)


def _generic_instructions(work: Pass, rows: Axis, width: int) -> float:
    """Roughly what an output costs."""
    taps = rows.taps / rows.up
    windows = max(rows.tap_step / rows.up, taps / 6)
    cells = windows * (_STRIP - 1) + taps
    columns = min(work.columns.taps / work.columns.up, work.columns.sources)
    filtering = 40 * windows + 4 * cells + columns * (cells * (1 + width) + taps * (_STRIP * width + 2))
    strip = 150 + 6 * _STRIP * width + work.source_channels * filtering
    return strip * rows.strips(rows.outputs, _STRIP) / (rows.outputs * width)


def _can_slide(work: Pass) -> bool:
    rows, columns = work.rows, work.columns
    alike = (rows.taps, rows.down, rows.up) == (columns.taps, columns.down, columns.up)
    plain = rows.dilation == columns.dilation == work.source_channels == 1
    return alike and plain and rows.down * rows.up <= (2 if rows.taps < 7 else 1) and -rows.origin < rows.taps


def _slider_columns(work: Pass) -> int:
    """Slider::kColumns."""
    sparse = work.rows.down > 1 or (not work.channels_last and work.source.itemsize > 2 and work.rows.taps < 7)
    return 1 if work.rows.up == 1 and sparse else 2


def _sliders_across(work: Pass, tile: Tile, columns: int) -> int:
    axis = work.columns
    # Pairs of columns start one early where a tile does not start at the parity that the kernel is built for.
    early = axis.up > 1 and ((axis.origin + axis.taps // 2) % 2 or (tile.columns < axis.outputs and tile.columns % 2))
    return padded_across(work, tile, ceil_div(tile.columns + early, columns), columns)


def _loads_pairs(work: Pass, tile: Tile) -> bool:
    """Lanes that are two columns apart load both at once, if each pair is aligned and all image or all padding."""
    axis = work.columns
    if work.channels_last or not (axis.down == 2 or axis.taps == 7) or not axis.is_whole(tile.columns):
        return False
    return work.source.vector(3) > 1 and (axis.origin + axis.taps // 2) % 2 == 0


def _sliding_plan(work: Pass, device: Device, variant: Variant, width: int) -> Plan:
    work = work._replace(rows=work.rows._replace(spacing=1))
    columns = _slider_columns(work)
    # Long strips share more rows, but a small problem needs short ones to give every SM some threads.
    spread = ceil_div(work.phases * work.output.numel, device.sms * THREADS * width * columns)
    tile = _tile(work, device, variant, Strip(width, min(max(spread, 2), 14 // work.rows.down), columns))
    across = _sliders_across(work, tile, columns)
    lines = tile.images * tile.groups * work.output_channels // width * across

    def steps(rows: int) -> float:
        """Of the slowest warp, and of the average one. Starting a strip costs about as much as three more rows."""
        warps = ceil_div(lines * ceil_div(tile.rows, rows), 32)
        return (rows + work.rows.taps + 2) * (ceil_div(warps, THREADS // 32) + warps / 2)

    rows = min((ceil_div(tile.rows, strips) for strips in range(1, 9)), key=steps)
    return _plan(work, variant, tile, Strip(width, rows, columns), across, _loads_pairs(work, tile))


def _sliding_instructions(work: Pass, width: int) -> float:
    rows, columns = work.rows, _slider_columns(work)
    loads = rows.down * (rows.taps + columns - 1) / rows.up**2
    return 12 + 1.2 * (work.taps / rows.up**2 + loads * (2 + width) / (columns * width))


def candidates(work: Pass, device: Device) -> Iterator[Candidate]:
    layout: Layout = layout_for(work)
    width, dtype = layout.width, work.problem.dtype
    if not can_tile(work, device, width, partial(_shared_bytes, work)):
        return
    if (variant := SLIDING.get((layout, work.rows.taps, dtype))) and _can_slide(work):
        seconds = work.seconds(device, _sliding_instructions(work, width))
        yield Candidate(variant, seconds, partial(_sliding_plan, work, device, variant, width))
    walks = (work.rows, work.rows.tap_by_tap()) if work.rows.dilation > 1 else (work.rows,)
    cost, rows = min((_generic_instructions(work, rows, width), rows) for rows in walks)
    variant = GENERIC[layout, dtype]
    yield Candidate(
        variant, work.seconds(device, cost), partial(_generic_plan, work._replace(rows=rows), device, variant, width)
    )
