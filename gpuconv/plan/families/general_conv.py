"""The convolution kernels that take every problem."""

from collections.abc import Iterator

from gpuconv.plan.cost import ceil_div
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import epilogue
from gpuconv.plan.structs import tensor_ref
from gpuconv.plan.types import CPP_TYPES, Candidate, Family, Plan, Tier, Variant
from gpuconv.shapes.conv import PASSES, ConvProblem
from gpuconv.shapes.view import FLOATS

THREADS = 128
VARIANTS = {
    (pass_, dtype): Variant(
        f"general_{pass_}_{dtype}", "general", "general/conv.cuh", f"general_{pass_}<{CPP_TYPES[dtype]}>",
        "GeneralConvParams", THREADS,
    )
    for pass_ in PASSES
    for dtype in FLOATS
}  # fmt: skip


def _axis(problem: ConvProblem, axis: int) -> dict[str, int]:
    return {
        "inputs": problem.x.shape[2 + axis],
        "outputs": problem.y.shape[2 + axis],
        "taps": problem.w.shape[2 + axis],
        "stride": problem.stride[axis],
        "padding": problem.padding[axis],
        "dilation": problem.dilation[axis],
    }


def _plan(problem: ConvProblem, variant: Variant) -> Plan:
    x, w, y = problem.x, problem.w, problem.y
    threads = {"fprop": y.numel, "dgrad": x.numel, "wgrad": 32 * w.numel}[problem.pass_]
    launch = variant.launch(
        ceil_div(threads, THREADS),
        x=tensor_ref("x", x),
        w=tensor_ref("w", w),
        y=tensor_ref("y", y),
        epilogue=epilogue(problem),
        bias_gradient="bias" if problem.pass_ == "wgrad" and problem.bias else None,
        batch=x.shape[0],
        groups=problem.groups,
        group_inputs=w.shape[1],
        group_outputs=w.shape[0] // problem.groups,
        rows=_axis(problem, 0),
        columns=_axis(problem, 1),
        padding_mode=problem.padding_mode,
        pool=2 if problem.pool else 1,
    )
    return Plan((launch,))


def _candidates(problem: ConvProblem, device: Device) -> Iterator[Candidate]:
    variant = VARIANTS[problem.pass_, problem.dtype]
    yield Candidate(variant, problem.flops / (device.sms * device.clock), lambda: _plan(problem, variant))


FAMILIES = (Family("general", ConvProblem, tuple(VARIANTS.values()), _candidates, Tier.GENERAL),)
