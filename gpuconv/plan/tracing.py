"""Recording which kernels run."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuconv.plan.types import Launch, Plan

# Process-wide, since autograd runs a CUDA backward pass on a thread of its own.
recorders: dict[int, list[Launch]] = {}


@contextmanager
def trace() -> Iterator[list[Launch]]:
    """Collect every launch, from any thread, in a list. Each has `.kernel` and `.family`."""
    launches: list[Launch] = []
    recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del recorders[id(launches)]


def record(plan: Plan) -> None:
    for launches in list(recorders.values()):
        launches.extend(plan.launches)
