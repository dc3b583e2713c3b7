"""The pooling kernels that take every problem."""

from collections.abc import Iterator

from gpuconv.plan.cost import ceil_div
from gpuconv.plan.device import Device
from gpuconv.plan.families.pool.windows import index_kind
from gpuconv.plan.structs import tensor_ref
from gpuconv.plan.types import CPP_TYPES, Candidate, Family, Plan, Tier, Variant
from gpuconv.shapes.pool import PASSES, PoolProblem
from gpuconv.shapes.view import FLOATS

THREADS = 128
VARIANTS = {
    (pass_, dtype): Variant(
        f"general_pool_{pass_}_{dtype}", "general", "general/pool.cuh", f"general_pool_{pass_}<{CPP_TYPES[dtype]}>",
        "GeneralPoolParams", THREADS,
    )
    for pass_ in PASSES
    for dtype in FLOATS
}  # fmt: skip
INTEGERS = Variant(
    "general_pool_forward_integers",
    "general",
    "general/pool.cuh",
    "general_pool_integers",
    "GeneralPoolParams",
    THREADS,
)


def _plan(problem: PoolProblem, variant: Variant) -> Plan:
    x, y, (rows, columns) = problem.x, problem.y, problem.axes
    launch = variant.launch(
        ceil_div((y if problem.pass_ == "forward" else x).numel, THREADS),
        x=tensor_ref("x", x),
        y=tensor_ref("y", y),
        index=tensor_ref("index", problem.index),
        batch=x.shape[0],
        channels=x.shape[1],
        rows=rows._asdict(),
        columns=columns._asdict(),
        divisor=problem.divisor,
        count_include_pad=problem.count_include_pad,
        op=problem.op,
        index_kind=index_kind(problem),
        integer=None if problem.dtype in FLOATS else problem.dtype,
    )
    return Plan((launch,))


def _candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    variant = VARIANTS.get((problem.pass_, problem.dtype), INTEGERS)
    yield Candidate(variant, problem.x.numel / (device.sms * device.clock), lambda: _plan(problem, variant))


FAMILY = Family("general", PoolProblem, (*VARIANTS.values(), INTEGERS), _candidates, Tier.GENERAL)
