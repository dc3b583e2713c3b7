"""The gradient of global pooling. See pool/spread.cuh."""

from collections.abc import Iterator

from gpuconv.plan.cost import ceil_div
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import TUNED_DTYPES
from gpuconv.plan.families.pool import windows
from gpuconv.plan.structs import tensor_ref
from gpuconv.plan.types import CPP_TYPES, Candidate, Family, Plan, Variant
from gpuconv.shapes.pool import PoolProblem

THREADS = 256
_TURNS = 4  # chunks per thread along planes, as in spread.cuh
_MOST_CELLS = 16  # per thread along channels
VARIANTS = {
    dtype: Variant(
        f"pool_spread_{dtype}", "pool_spread", "pool/spread.cuh", f"pool::spread<{CPP_TYPES[dtype]}, {THREADS}>",
        "PoolSpreadParams", THREADS, 4,
    )
    for dtype in TUNED_DTYPES
}  # fmt: skip


def _plan(problem: PoolProblem, variant: Variant, device: Device) -> Plan:
    x, (n, c, h, w) = problem.x, problem.x.shape
    cells, chunk, planar = h * w, windows.chunk_elements(x), bool(x.run(3, 2, 1))
    if planar and cells >= chunk:
        vector, sharers, count = 0, 1, x.numel
        blocks = ceil_div(count, THREADS * _TURNS * chunk)
    else:
        vector = chunk if windows.has_channel_vectors(problem) else 1
        each = min(ceil_div(x.numel // vector, device.sms * device.threads_per_sm // 2), _MOST_CELLS)
        sharers = ceil_div(cells, each)
        count = n * sharers * c // vector
        blocks = ceil_div(count, THREADS)
    launch = variant.launch(
        blocks,
        windows=windows.window_params(problem),
        y=tensor_ref("y", problem.y),
        index=tensor_ref("index", problem.index),
        x="x",
        count=count,
        vector=vector,
        cell_stride=1 if planar else c,
        channel_stride=cells if planar else 1,
        cells=cells,
        channels=c,
        vectors=c // max(vector, 1),
        sharers=sharers,
    )
    return Plan((launch,))


def _candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    if problem.pass_ != "backward" or (axes := windows.tuned_axes(problem)) is None:
        return
    # Elements are counted in 32 bits, and the last block's run past the end.
    small = all(view.extent[1] // view.itemsize < windows.INT_LIMIT - 2**16 for view in windows.views(problem))
    if small and axes[0].is_whole and axes[1].is_whole:
        variant, predicted = VARIANTS[problem.dtype], windows.seconds(problem, device, 2 * problem.x.numel)
        yield Candidate(variant, predicted, lambda: _plan(problem, variant, device))


FAMILY = Family("pool_spread", PoolProblem, tuple(VARIANTS.values()), _candidates)
