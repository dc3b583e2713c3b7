"""Sharing a weight gradient among blocks: the `DepthwiseGradient` struct, and the launches that finish it."""

from typing import Any

from gpuconv.plan.cost import ceil_div
from gpuconv.plan.epilogue import WORKSPACE_BYTES, combine
from gpuconv.plan.structs import Pointer, tensor_ref
from gpuconv.plan.types import Launch, Plan
from gpuconv.shapes.conv import ConvProblem


def _row(problem: ConvProblem) -> int:
    return problem.w.numel + problem.w.shape[0]


def count_splits(problem: ConvProblem, tiles: int, blocks: int, capacity: int) -> int:
    """Into how many parts to cut the `tiles` of each of `blocks` blocks, for a card that holds `capacity` at once."""
    if tiles <= 2:  # A second tile is quicker than a second launch.
        return 1
    splits = max(min(tiles, capacity // blocks, WORKSPACE_BYTES // (4 * _row(problem))), 1)
    return ceil_div(tiles, ceil_div(tiles, splits))


def gradient(problem: ConvProblem, splits: int) -> dict[str, Any]:
    filters, _, rows, columns = problem.w.shape
    return {
        "filter": tensor_ref("w", problem.w),
        "bias": problem.bias and "bias",
        "partials": "partials" if splits > 1 else None,
        "filters": filters,
        "rows": rows,
        "columns": columns,
        "splits": splits,
    }


def finish(problem: ConvProblem, launch: Launch, splits: int) -> Plan:
    if splits == 1:
        return Plan((launch,))
    row = _row(problem)
    launches = [launch, combine("partials", splits, "w", problem.w, split_stride=row)]
    if problem.bias:
        launches.append(
            combine(Pointer("partials", 4 * problem.w.numel), splits, "bias", problem.bias, split_stride=row)
        )
    return Plan(tuple(launches), {"partials": 4 * splits * row})
