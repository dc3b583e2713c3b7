"""The result that ours is compared with on a GPU: cuDNN's wherever cuDNN has one."""

from typing import NamedTuple

import torch

from gpuconv.check import calls, cudnn_pooling
from gpuconv.check.calls import Call, Operands
from gpuconv.layers.case import Case
from gpuconv.layers.layer import Layer

_BACKENDS = (torch._C._ConvBackend.Cudnn, torch._C._ConvBackend.CudnnTranspose)  # type: ignore[attr-defined]


class Peer(NamedTuple):
    name: str  # "cuDNN" only if cuDNN is what runs
    call: Call


def runs_on_cudnn(layer: Layer, operands: Operands) -> bool:
    """This is the function by which PyTorch picks the backend of a convolution, and of its gradients."""
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, (layer.oh, layer.ow), layer.groups
    return torch._C._select_conv_backend(operands["x"], operands["w"], operands.get("bias"), *geometry) in _BACKENDS


def _restrided(operands: Operands, memory_format: torch.memory_format) -> Operands:
    return {
        role: torch.empty_like(tensor, memory_format=memory_format).copy_(tensor) if tensor.dim() == 4 else tensor
        for role, tensor in operands.items()
    }


def for_cudnn(layer: Layer, operands: Operands) -> Operands | None:
    """PyTorch keeps most NCHW depthwise layers for kernels of its own, but gives channels_last ones to cuDNN."""
    if runs_on_cudnn(layer, operands):
        return operands
    restrided = _restrided(operands, torch.channels_last)
    return restrided if runs_on_cudnn(layer, restrided) else None


def peer(case: Case, operands: Operands) -> Peer | None:
    if not operands["x"].is_cuda or not case.floating:  # PyTorch pools integers on the CPU only.
        return None
    if case.layer.convolves:
        accepted = for_cudnn(case.layer, operands)
        return Peer("cuDNN" if accepted else "PyTorch", calls.pytorch(case, accepted or operands))
    try:
        return Peer("cuDNN", cudnn_pooling.bind(case, operands))
    except cudnn_pooling.UnsupportedError:
        # Some releases' channels_last kernels mishandle dilation and padding.
        return Peer("PyTorch", calls.pytorch(case, _restrided(operands, torch.contiguous_format)))
