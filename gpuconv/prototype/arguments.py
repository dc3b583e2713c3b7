"""What a prototype may ask for by name: a case's tensors and sizes, for its parameters and its launch geometry."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuconv.layers.case import Case
from gpuconv.plan.cost import ceil_div
from gpuconv.plan.device import MAX_GRID, MAX_THREADS
from gpuconv.plan.types import CPP_TYPES
from gpuconv.prototype.source import Parameter
from gpuconv.shapes.view import View

Dimensions = tuple[int, int, int]

# A case's operands, under PyTorch's names: `w` alone is the width.
INPUT_NAMES = {"x": "input", "w": "weight", "bias": "bias", "residual": "residual", "gradient": "grad_output"}
_LAYER_SIZES = (
    "n", "c", "h", "w", "kh", "kw", "sh", "sw", "ph", "pw", "dh", "dw", "groups",
    "ceil_mode", "count_include_pad", "divisor_override",
)  # fmt: skip
_SCALARS = {
    "int": np.int32, "unsigned": np.uint32, "unsigned int": np.uint32, "long": np.int64, "long long": np.int64,
    "int64": np.int64, "size_t": np.uint64, "bool": np.bool_, "float": np.float32, "double": np.float64,
}  # fmt: skip
_ELEMENTS = {cpp: dtype for dtype, cpp in CPP_TYPES.items()} | {
    "half": "float16", "__half": "float16", "__nv_bfloat16": "bfloat16", "long long": "int64",
}  # fmt: skip


def sizes(case: Case) -> dict[str, int]:
    layer, (_, k, p, q) = case.layer, case.output.shape
    given = {name: int(getattr(layer, name)) for name in _LAYER_SIZES}
    return {**given, "k": k, "p": p, "q": q, "r": layer.kh, "s": layer.kw}


def inputs(case: Case) -> dict[str, View]:
    return {INPUT_NAMES[role]: view for role, view in case.operands.items()}


def outputs(case: Case) -> dict[str, View]:
    """In the order of the case's results."""
    if case.differentiated:
        return {f"grad_{INPUT_NAMES[role]}": case.operands[role] for role in case.differentiated}
    indices = {"indices": case.output._replace(dtype="int64")} if case.layer.return_indices else {}
    return {"output": case.output, **indices}


def _value(parameter: Parameter, case: Case, addresses: Mapping[str, int]) -> np.generic:
    name, kind = parameter.name, parameter.type
    if not parameter.is_pointer:
        known = sizes(case)
        if name not in known or kind not in _SCALARS:
            raise ValueError(
                f"nothing is passed as `{kind} {name}`; a number is one of {', '.join(known)}, "
                f"with a type among {', '.join(_SCALARS)}"
            )
        scalar: np.generic = _SCALARS[kind](known[name])
        return scalar
    views = inputs(case) | outputs(case)
    if name not in views and name not in ("bias", "residual", "indices", "grad_bias"):
        raise ValueError(f"nothing is passed as `{kind}* {name}`; this case has the pointers {', '.join(views)}")
    if name in views and _ELEMENTS.get(kind, views[name].dtype) != views[name].dtype:
        raise ValueError(f"`{kind}* {name}` would get {views[name].dtype}; change --dtype, or use GPUCONV_ELEMENT*")
    return np.uint64(addresses.get(name, 0))


def values(parameters: Sequence[Parameter], case: Case, addresses: Mapping[str, int]) -> tuple[np.generic, ...]:
    """The kernel's arguments. An optional tensor that the case lacks is a null pointer."""
    arguments = tuple(_value(parameter, case, addresses) for parameter in parameters)
    if missing := outputs(case).keys() - {parameter.name for parameter in parameters}:
        raise ValueError(f"the kernel has no parameter for its result; add a pointer called {', '.join(missing)}")
    return arguments


def as_struct(arguments: Sequence[np.generic]) -> bytes:
    layout = np.dtype([(f"argument{i}", argument.dtype) for i, argument in enumerate(arguments)], align=True)
    return np.array(tuple(arguments), layout).tobytes()


def evaluate(option: str, expression: str, names: Mapping[str, int], most: int = 1) -> tuple[int, ...]:
    """Up to `most` whole numbers, from the author's Python expression."""
    scope: dict[str, Any] = {"ceil_div": ceil_div, "min": min, "max": max, **names}
    try:
        result = eval(expression.strip(), {"__builtins__": {}}, scope)
    except Exception as error:
        raise ValueError(f"{option} is {expression!r}: {error}; it may use {', '.join(scope)}") from None
    numbers = result if isinstance(result, tuple) else (result,)
    if not 1 <= len(numbers) <= most or any(type(number) is not int or number < 0 for number in numbers):
        raise ValueError(f"{option} gives {result}; it takes at most {most}, whole and not negative (divide with //)")
    return numbers


def geometry(grid: str, block: str, names: Mapping[str, int]) -> tuple[Dimensions, Dimensions]:
    gx, gy, gz, *_ = *evaluate("--grid", grid, names, 3), 1, 1
    bx, by, bz, *_ = *evaluate("--block", block, names, 3), 1, 1
    if not all(0 < size <= limit for size, limit in zip((gx, gy, gz), MAX_GRID, strict=True)):
        raise ValueError(f"--grid gives {gx, gy, gz}; each size must be from 1 to {MAX_GRID}")
    if not 0 < bx * by * bz <= MAX_THREADS or bz > 64:
        raise ValueError(f"--block gives {bx, by, bz}; a block has from 1 to {MAX_THREADS} threads, at most 64 along z")
    return (gx, gy, gz), (bx, by, bz)
