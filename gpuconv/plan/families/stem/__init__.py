"""Stems: dense layers over images of one to four channels."""

from gpuconv.plan.device import Device
from gpuconv.plan.families.stem import patches, tiled
from gpuconv.plan.precision import MATHS, precision
from gpuconv.plan.types import Candidate, Family
from gpuconv.shapes.conv import ConvProblem


def _candidates(problem: ConvProblem, device: Device) -> list[Candidate]:
    # A 1x1 filter has no taps to pack into a step, so the plain GEMM does as well.
    if problem.x.shape[1] > 4 or problem.groups > 1 or problem.w.shape[2:] == (1, 1) or precision(problem) not in MATHS:
        return []
    return list(patches.candidates(problem, device)) or list(tiled.candidates(problem, device))


FAMILIES = (Family("stem", ConvProblem, (*tiled.VARIANTS, *patches.VARIANTS), _candidates),)
