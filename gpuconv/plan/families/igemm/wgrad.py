"""wgrad on mma.sync."""

from collections.abc import Iterator
from functools import partial

from gpuconv.plan.cost import MEMORY_LATENCY, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.families.igemm.tiles import SLICE_BYTES, SOURCES, STAGES, Row, Tile, overlapped, variant_table
from gpuconv.plan.families.igemm.wgrad_gemm import Block, WgradGemm
from gpuconv.plan.precision import MATHS
from gpuconv.plan.types import Candidate, Family, Tier, Variant
from gpuconv.shapes.conv import ConvProblem

_HALO = Tile(4, 2, 9, 2, 1)  # a warp's nine fragments are nine taps
_ROWS: tuple[Row, ...] = (
    (_HALO, ("float16", "bfloat16"), ("copied", "gathered")),
    (Tile(2, 2, 4, 4, 2), ("float16", "bfloat16", "tf32"), SOURCES),
    (Tile(2, 2, 4, 2, 2), ("float32",), SOURCES),
    (Tile(2, 2, 2, 2, 4), tuple(MATHS), SOURCES),
)


def _block(tile: Tile) -> Block:
    taps = tile.fragments_m if tile == _HALO else 1
    return Block(tile.m // taps, tile.n, taps)


def _variant(tile: Tile, precision: str, source: str) -> Variant:
    name = f"igemm_wgrad_{'x'.join(map(str, _block(tile)))}_{source}_{precision}"
    function = f"igemm_wgrad<{MATHS[precision]}, {tile.cpp}, Source::{source}, {str(tile == _HALO).lower()}>"
    return Variant(name, "igemm", "igemm/wgrad.cuh", function, "IgemmWgradParams", tile.threads, tile.min_blocks)


VARIANTS = variant_table(_ROWS, _variant)


def _candidates(problem: ConvProblem, device: Device) -> Iterator[Candidate]:
    gemm = WgradGemm.of(problem)
    if gemm is None:
        return
    slice_pixels = SLICE_BYTES // problem.x.itemsize
    for tile, variant in VARIANTS[gemm.precision, gemm.input.source].items():
        block, slice_cycles = _block(tile), tile.slice_cycles(gemm.precision, device)
        if block.taps > 1 and gemm.rows.group_taps * gemm.columns.group_taps == 1:
            continue
        waits_for_loads = gemm.input.source == "gathered" and block.taps == 1
        buffers = 1 if waits_for_loads else STAGES
        # With a halo a step's depth is a run-time value: the deepest that fits shared memory.
        for slices in (8, 4) if block.taps > 1 else (4,):
            pixels = slices * slice_pixels
            tiling = gemm.tiling(pixels, block, slices * slice_cycles)
            if block.taps > 1:
                pixels = round_up(tiling.tile_rows * tiling.tile_columns, slice_pixels)
            shared_bytes = gemm.stages(tiling, block, pixels, buffers).total
            if shared_bytes > device.shared_per_block:
                continue
            multiplying, loading = pixels // slice_pixels * slice_cycles, gemm.load_cycles(tiling, block)
            busy = overlapped(multiplying, loading)
            waiting = 2 * MEMORY_LATENCY if waits_for_loads else max(250, MEMORY_LATENCY / 2 - busy)
            seconds, splits = gemm.best_split(tiling, block, device, tile.resident(device, shared_bytes), busy, waiting)
            build = partial(gemm.plan, variant, tiling, block, pixels, buffers, splits)
            yield Candidate(variant, seconds, build)
            break


_MAIN = tuple(variant for by_tile in VARIANTS.values() for variant in by_tile.values())
FAMILY = Family("igemm", ConvProblem, _MAIN, _candidates, Tier.BROAD)
