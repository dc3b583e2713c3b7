"""Narrow groups. A dense layer with as few channels counts as one such group."""

from collections.abc import Iterator
from functools import partial

from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import COMBINE
from gpuconv.plan.families.grouped.forward import forward_candidates, forward_variants
from gpuconv.plan.families.grouped.lowering import is_indexable, lower_groups
from gpuconv.plan.families.grouped.wgrad import wgrad_candidates, wgrad_variants
from gpuconv.plan.families.igemm.tiles import ROW_BYTES
from gpuconv.plan.precision import precision
from gpuconv.plan.types import Candidate, Family, Tier
from gpuconv.shapes.conv import ConvProblem

_HEADER, _LAYER = "grouped/layer.cuh", "GroupedLayer"
FORWARD = forward_variants("grouped_forward", "grouped", _HEADER, _LAYER)
# By filters per warp. A 3x3 group of 24 channels is three warps' work, so its blocks have six.
WGRAD = {
    width: wgrad_variants("grouped", _HEADER, _LAYER, width, warps, blocks)
    for width, warps, blocks in ((8, 4, 4), (16, 4, 4), (24, 6, 2), (32, 4, 3))
}
_WIDEST_GROUP, _WIDEST_BUNDLE = 32, 64


def _is_narrow(problem: ConvProblem) -> bool:
    filters, channels, rows, columns = problem.w.shape
    filters //= problem.groups
    if problem.groups > 1:
        # A strided dgrad also multiplies the holes between y's pixels.
        sparse = problem.pass_ == "dgrad" and problem.stride[0] * problem.stride[1] > 4
        return 1 < channels <= _WIDEST_GROUP and filters <= _WIDEST_BUNDLE and not sparse
    if channels <= 4 or rows * columns == 1 or (problem.pass_ == "dgrad" and problem.stride != (1, 1)):
        return False
    if problem.pass_ == "dgrad":
        channels, filters = filters, channels
    # Too few channels to fill a step of the implicit GEMM, or too few filters to fill its tile.
    if channels * problem.x.itemsize <= 64:
        return filters <= _WIDEST_BUNDLE
    return filters <= 8 and channels <= 128 and problem.pass_ != "wgrad"


def _tier(problem: ConvProblem) -> Tier:
    """The implicit GEMM is close on dense layers, and on groups that fill its step, so predicted times decide there."""
    fills_step = problem.w.shape[1] * problem.w.itemsize >= ROW_BYTES
    return Tier.BROAD if problem.groups == 1 or fills_step else Tier.SPECIALISED


def _candidates(tier: Tier, problem: ConvProblem, device: Device) -> Iterator[Candidate]:
    key = precision(problem)
    if key not in FORWARD or problem.pool or _tier(problem) != tier:
        return
    if not _is_narrow(problem) or not is_indexable(problem):
        return
    lowering = lower_groups(problem)
    bundle_channels = lowering.bundle_groups * lowering.group_channels
    if min(bundle_channels, lowering.bundle_filters) > _WIDEST_BUNDLE:
        return
    if problem.pass_ == "wgrad":
        width = next((width for width in WGRAD if width >= lowering.bundle_filters), 32)
        yield from wgrad_candidates(lowering, WGRAD[width][key], width, device)
    else:
        yield from forward_candidates(lowering, FORWARD[key], device)


_VARIANTS = (*FORWARD.values(), *(variant for variants in WGRAD.values() for variant in variants.values()))
FAMILIES = tuple(
    Family("grouped", ConvProblem, (*_VARIANTS, *COMBINE.values()), partial(_candidates, tier), tier)
    for tier in (Tier.SPECIALISED, Tier.BROAD)
)
