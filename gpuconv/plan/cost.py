"""A rough model of a launch's time. It only ranks candidates, and its constants are not fitted to measurements."""

from gpuconv.plan.device import Device

LAUNCH_SECONDS = 2e-6
MEMORY_LATENCY = 800  # cycles


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def predict(device: Device, *, blocks: int, resident: int, traffic: float, busy: float, waiting: float) -> float:
    """Seconds for `blocks` blocks, `resident` at a time on an SM, that move `traffic` bytes of device memory in all.

    Each block keeps its SM's busiest unit occupied for `busy` cycles, and is stalled for `waiting` more, which other
    resident blocks can fill.
    """
    per_sm = ceil_div(blocks, device.sms)
    cycles = max(per_sm * busy, ceil_div(per_sm, resident) * (busy + waiting))
    compute, memory = cycles / device.clock, traffic / device.bandwidth
    # The two never overlap fully, and the share breaks ties between launches with the same limit.
    return LAUNCH_SECONDS + max(compute, memory) + 0.2 * min(compute, memory)
