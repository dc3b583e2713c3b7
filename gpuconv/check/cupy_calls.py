"""A case as a call to gpuconv.cupy, or to cupyx.scipy. Tensors on the CPU become NumPy arrays, for the emulator."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import cupy
import ml_dtypes  # noqa: F401  (it gives NumPy and CuPy their bfloat16)
import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import gpuconv.cupy
from gpuconv.backends.tensors import dtype_name
from gpuconv.check.calls import Call, Operands, as_tuple, library_forward, positional
from gpuconv.layers.case import Case

ArrayCall = Callable[[], tuple[Any, ...]]
# DLPack carries each dtype as the integer of its size, since not every release has bfloat16 there.
_CARRIERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}
_GRADIENT_NAMES = {"x": "input", "w": "weight", "bias": "bias"}


def to_array(tensor: Tensor) -> Any:
    """Of a dense tensor, sharing its memory. The strides are set apart, as DLPack may change those of unit axes."""
    library, size = cupy if tensor.is_cuda else np, tensor.element_size()
    flat = tensor.as_strided((tensor.numel(),), (1,)).view(getattr(torch, _CARRIERS[size]))
    strides = tuple(size * stride for stride in tensor.stride())
    array = library.lib.stride_tricks.as_strided(library.from_dlpack(flat), tuple(tensor.shape), strides)
    return array.view(dtype_name(tensor.dtype))


def to_tensor(array: Any) -> Tensor:
    return from_dlpack(array.view(_CARRIERS[array.itemsize])).view(getattr(torch, array.dtype.name))


@cache
def _shared(stream: torch.cuda.Stream) -> Any:
    return cupy.cuda.Stream.from_external(stream)


def _poisoned(size: int) -> Any:
    memory = cupy.get_default_memory_pool().malloc(size)
    memory.memset_async(0xFF, size)  # NaN in every floating-point dtype
    return memory


@contextmanager
def settings(case: Case, device: torch.device) -> Iterator[None]:
    """The case's precision, and PyTorch's current stream. New arrays start as NaN whenever new tensors do."""
    stream = _shared(torch.cuda.current_stream(device)) if device.type == "cuda" else nullcontext()
    allocator = cupy.cuda.using_allocator(_poisoned) if torch.are_deterministic_algorithms_enabled() else nullcontext()
    with stream, allocator, gpuconv.cupy.tf32(case.precision == "tf32"):
        yield


def on_arrays(case: Case, operands: Operands) -> ArrayCall:
    """Bind, and call, inside `settings`."""
    layer, arrays = case.layer, {role: to_array(tensor) for role, tensor in operands.items()}
    if not case.differentiated:
        return partial(library_forward, gpuconv.cupy, layer, arrays)
    backward = partial(getattr(gpuconv.cupy, f"{layer.op}_backward"), arrays["gradient"], *positional(layer, arrays))
    if not layer.convolves:
        return lambda: as_tuple(backward())
    keywords: dict[str, Any] = {"wanted": tuple(_GRADIENT_NAMES[role] for role in case.differentiated)}
    if not layer.transposed:
        keywords["padding_mode"] = layer.padding_mode
    return lambda: tuple(gradient for gradient in backward(**keywords) if gradient is not None)


def ours(case: Case, operands: Operands) -> Call:
    def call() -> tuple[Tensor, ...]:
        with settings(case, operands["x"].device):
            return tuple(map(to_tensor, on_arrays(case, operands)()))

    return call


def has_filter(case: Case) -> bool:
    """Whether one of scipy's filters does the case's job: a centred window that keeps the image's size."""
    layer = case.layer
    centred = all(taps == 2 * padding + 1 for taps, padding in zip(layer.kernel, layer.padding, strict=True))
    if case.pass_ != "fprop" or not centred or layer.stride != (1, 1) or layer.dilation != (1, 1):
        return False
    if layer.op == "conv2d":
        return layer.c == layer.k == 1 and not (layer.bias or layer.has_epilogue) and layer.padding_mode == "zeros"
    if layer.op == "avg_pool2d":
        return layer.count_include_pad and not layer.divisor_override
    return layer.op == "max_pool2d" and not layer.return_indices


def scipy_filter(case: Case, operands: Operands) -> ArrayCall:
    ndimage = importlib.import_module("cupyx.scipy.ndimage" if operands["x"].is_cuda else "scipy.ndimage")
    x, size = to_array(operands["x"]), (1, 1, *case.layer.kernel)
    if case.layer.convolves:
        w = to_array(operands["w"])
        return lambda: (ndimage.correlate(x, w, mode="constant"),)
    if case.layer.takes_maximum:
        return lambda: (ndimage.maximum_filter(x, size, mode="nearest"),)
    return lambda: (ndimage.uniform_filter(x, size, mode="constant"),)
