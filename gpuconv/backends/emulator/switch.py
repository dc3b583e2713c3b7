"""Whether CPU tensors run on the emulator, and which card it stands in for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpuconv.plan.device import H100, Device


class _Switch(threading.local):
    def __init__(self) -> None:
        self.on = False  # Not a class attribute, which torch.compile 2.11 would read instead.


switch = _Switch()
device = H100


@contextmanager
def emulate() -> Iterator[None]:
    """On this thread, run gpuconv's kernels on the emulator for CPU tensors, instead of PyTorch's CPU ops."""
    outer, switch.on = switch.on, True
    try:
        yield
    finally:
        switch.on = outer


@contextmanager
def stand_in_for(card: Device) -> Iterator[None]:
    """Plan and check emulated launches for another card, in the whole process."""
    global device
    outer, device = device, card
    try:
        yield
    finally:
        device = outer
