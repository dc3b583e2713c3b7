"""PyTorch's global switches, for the length of a call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def switched(owner: object, **flags: bool) -> Iterator[None]:
    outer = {name: getattr(owner, name) for name in flags}
    for name, value in flags.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in outer.items():
            setattr(owner, name, value)


def cudnn_flags(**flags: bool) -> AbstractContextManager[None]:
    """Unlike `torch.backends.cudnn.flags`, this leaves the flags that are not named alone."""
    return switched(torch.backends.cudnn, **flags)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """New tensors start as NaN. Otherwise an output that is never written may hold the last call's right answer."""
    outer = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(outer)
