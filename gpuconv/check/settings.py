"""PyTorch's global switches, for the length of a call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def cudnn_flags(**flags: bool) -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, this leaves the flags that are not named alone."""
    outer = {name: getattr(torch.backends.cudnn, name) for name in flags}
    for name, value in flags.items():
        setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        for name, value in outer.items():
            setattr(torch.backends.cudnn, name, value)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """New tensors start as NaN. Otherwise an output that is never written may hold the last call's right answer."""
    outer = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(outer)
