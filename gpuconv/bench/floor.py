"""The least time that a layer could take, from rates measured on this card."""

from functools import cache
from typing import NamedTuple

import torch

from gpuconv.check.settings import switched
from gpuconv.timing import Clock, device_times

GEMM_SIZE = 8192
_COPY_CACHES = 16  # The copy's source is this many times the L2 cache.
_EMPTY_LAUNCHES = 32
_SPLIT_PRODUCTS = 3  # TF32 products that make one of strict float32
REACHABLE = 0.85  # of the floor


class Rates(NamedTuple):
    bandwidth: float  # bytes a second, read and written
    flops: float
    launch: float  # seconds

    def floor(self, bytes_: int, flops: int) -> float:
        return max(bytes_ / self.bandwidth, flops / self.flops, self.launch)


def target(eager: float, floor: float) -> float:
    """Half of PyTorch's time, unless that is too near the floor; and never slower than PyTorch."""
    return min(eager, max(eager / 2, floor / REACHABLE))


def _gemm_rate(clock: Clock, dtype: torch.dtype, tf32: bool = False) -> float:
    # On random data: a card multiplies zeros faster, since they draw less power.
    a, b = torch.randn(2, GEMM_SIZE, GEMM_SIZE, dtype=dtype, device=clock.device)
    with switched(torch.backends.cuda.matmul, allow_tf32=tf32):
        return 2 * GEMM_SIZE**3 / device_times({"gemm": lambda: a @ b.T}, clock)["gemm"].median


@cache
def rates(clock: Clock, precision: str) -> Rates:
    source = torch.randn(_COPY_CACHES * clock.cache_bytes // 4, device=clock.device)
    copy, one = torch.empty_like(source), source[:1]
    runs = {"copy": lambda: copy.copy_(source), "launch": lambda: [one.neg_() for _ in range(_EMPTY_LAUNCHES)]}
    times = device_times(runs, clock)
    dtype = getattr(torch, precision) if "float" in precision else torch.float32
    flops = _gemm_rate(clock, dtype, precision == "tf32")
    if precision == "float32":
        flops = max(flops, _gemm_rate(clock, dtype, tf32=True) / _SPLIT_PRODUCTS)
    return Rates(2 * source.nbytes / times["copy"].median, flops, times["launch"].median / _EMPTY_LAUNCHES)
