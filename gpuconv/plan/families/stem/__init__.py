"""Stems: dense layers over images of one to four channels."""

from gpuconv.plan.device import Device
from gpuconv.plan.families.stem import patches, tiled
from gpuconv.plan.precision import MATHS, precision
from gpuconv.plan.types import Candidate, Family
from gpuconv.shapes.conv import ConvProblem

_MOST_TILED_TAPS = 64  # With larger patches, the tiled kernels would load each one for many slices of the filter.


def _candidates(problem: ConvProblem, device: Device) -> list[Candidate]:
    # A 1x1 filter has no taps to pack into a step, so the plain GEMM does as well.
    if problem.x.shape[1] > 4 or problem.groups > 1 or problem.w.shape[2:] == (1, 1) or precision(problem) not in MATHS:
        return []
    unfolded = list(patches.candidates(problem, device))
    if unfolded and problem.w.shape[2] * problem.w.shape[3] > _MOST_TILED_TAPS:
        return unfolded
    return [*unfolded, *tiled.candidates(problem, device)]


FAMILIES = (Family("stem", ConvProblem, (*tiled.VARIANTS, *patches.VARIANTS), _candidates),)
