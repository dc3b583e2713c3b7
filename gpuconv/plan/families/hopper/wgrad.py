"""wgrad on wgmma, for filters whose taps share a patch."""

from collections.abc import Iterator
from functools import partial

from gpuconv.plan.cost import MEMORY_LATENCY, ceil_div
from gpuconv.plan.device import Device
from gpuconv.plan.families.igemm.wgrad_gemm import Block, WgradGemm
from gpuconv.plan.precision import MATHS
from gpuconv.plan.types import Candidate, Variant
from gpuconv.shapes.conv import ConvProblem

_BLOCK, _PIXELS, _THREADS = Block(64, 64, 9), 128, 512
_STEP_CYCLES = 2700  # 2304 at the peak rate, but shared memory is as busy as the tensor cores
VARIANTS = {
    (precision, source): Variant(
        f"hopper_wgrad_64x64x9_{source}_{precision}", "hopper", "hopper/wgrad.cuh",
        f"hopper_wgrad<{MATHS[precision]}, Source::{source}>", "IgemmWgradParams", _THREADS, hopper=True,
    )
    for precision in ("float16", "bfloat16")
    for source in ("copied", "gathered")
}  # fmt: skip


def candidates(problem: ConvProblem, device: Device) -> Iterator[Candidate]:
    gemm = WgradGemm.of(problem)
    variant = gemm and VARIANTS.get((gemm.precision, gemm.input.source))
    if not gemm or not variant or gemm.rows.group_taps * gemm.columns.group_taps == 1:
        return
    tiling = gemm.tiling(_PIXELS, _BLOCK, _STEP_CYCLES)
    # With fewer than three stages, the producer and the consumers would wait for each other.
    buffers = next((n for n in (4, 3) if gemm.stages(tiling, _BLOCK, _PIXELS, n).total <= device.shared_per_block), 0)
    if not buffers:
        return
    busy = max(_STEP_CYCLES, gemm.load_cycles(tiling, _BLOCK))
    if gemm.input.source == "gathered":
        busy = max(busy, ceil_div(2 * (_PIXELS + tiling.slots), 128) * MEMORY_LATENCY)
    seconds, splits = gemm.best_split(tiling, _BLOCK, device, 1, busy, 100)
    yield Candidate(variant, seconds, partial(gemm.plan, variant, tiling, _BLOCK, _PIXELS, buffers, splits))
