"""Reading options the way PyTorch does."""

import operator
from collections.abc import Sequence
from typing import Any

Pair = tuple[int, int]
IntOrPair = int | Sequence[int]


def integer(op: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{op}: {name} takes whole numbers, but got {value!r}; pass an int")
    # Converting a symbolic size would tie a compiled graph to its present value.
    return value if hasattr(value, "node") else operator.index(value)


def pair(op: str, name: str, value: Any) -> Pair:
    """An int or a sequence of one serves both axes."""
    if type(value) is int:
        return value, value
    if type(value) is tuple and len(value) == 2 and type(value[0]) is int and type(value[1]) is int:
        return value
    if not isinstance(value, (tuple, list)):
        value = (value,)
    if len(value) not in (1, 2):
        raise RuntimeError(f"{op}: {name} has {len(value)} entries, {tuple(value)}; pass one int, or (height, width)")
    return integer(op, name, value[0]), integer(op, name, value[-1])


def require_at_least(op: str, name: str, values: Sequence[int], least: int) -> None:
    for value in values:
        if type(value) is int and value >= 2**63:
            raise ValueError(f"{op}: {name} is {tuple(values)}; every entry must fit in 64 bits")
        if value < least:
            raise RuntimeError(f"{op}: {name} is {tuple(values)}; every entry must be at least {least}")
