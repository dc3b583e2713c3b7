"""Choosing among the best few candidates by timing them, for `torch.backends.cudnn.benchmark = True`."""

from collections.abc import Callable
from functools import partial

import torch

from gpuconv.backends import extension
from gpuconv.plan import planner
from gpuconv.plan.types import Plan
from gpuconv.shapes.view import Problem, View

TIMED_CANDIDATES = 5
_REPEATS = 5
_HEAD_START_CYCLES = 200_000  # long enough for the host to queue the repeats, so that its own time is left out


def _stand_in(view: View, index: int) -> torch.Tensor:
    """Memory with the view's extent and alignment. Zeros, since they are valid as values and as indices."""
    slack = view.alignment % 16
    return torch.zeros(slack + view.extent[1], dtype=torch.uint8, device=index)[slack:]


def _milliseconds(run: Callable[[], None]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(_REPEATS):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def plan(problem: Problem, index: int, only: frozenset[str], tune: bool) -> Plan:
    """The plan for card `index`: the cost model's choice, or with `tune` the fastest of its first few."""
    card = extension.device(index)
    predicted = planner.plan(problem, card, only)
    if not tune or not predicted.launches:
        return predicted
    choices = planner.choices(problem, card, only)[:TIMED_CANDIDATES]
    with torch.cuda.device(index):
        if len(choices) == 1 or torch.cuda.is_current_stream_capturing():
            return predicted
        views = {**problem.inputs, **problem.outputs}
        try:
            memory = [view and _stand_in(view, index) for view in views.values()]
            arguments = torch.cuda.current_stream().cuda_stream, *(0 if m is None else m.data_ptr() for m in memory)
            return min(
                (choice.build() for choice in choices),
                key=lambda plan: _milliseconds(partial(extension.launcher(plan, list(views), index), *arguments)),
            )
        except torch.OutOfMemoryError:  # The stand-ins double the call's memory; the call itself may still fit.
            return predicted
