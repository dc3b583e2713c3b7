"""A prototype as an implementation that `check` and `bench` can run: a RawKernel on a GPU, or else the emulator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpuconv.backends.cupy import compiler, cupy, kernels
from gpuconv.backends.emulator import runtime
from gpuconv.backends.emulator.compiler import kernel_library
from gpuconv.check.calls import Call, Operands
from gpuconv.layers.case import Case
from gpuconv.plan.device import H100
from gpuconv.prototype import arguments, source
from gpuconv.prototype.arguments import Dimensions
from gpuconv.shapes.view import View
from gpuconv.toolchain.targets import Target


@dataclass(frozen=True)
class _Launch:
    unit: str
    name: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int
    arguments: tuple[np.generic, ...]


def _poisoned(view: View, device: torch.device) -> Tensor:
    """An output in which an element that is never written cannot pass for a right one."""
    tensor = torch.empty_strided(view.shape, view.strides, dtype=getattr(torch, view.dtype), device=device)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


@dataclass(frozen=True)
class Prototype:
    """A kernel in a file. `grid`, `block` and `shared` are Python expressions of the sizes and of whole `defines`."""

    path: Path
    grid: str
    block: str
    shared: str = "0"
    kernel: str | None = None
    defines: Mapping[str, str] = field(default_factory=dict)

    def bind(self, case: Case, operands: Operands) -> Call:
        """Compile for the operands' device, and return the call."""
        device = operands["x"].device
        inputs = {arguments.INPUT_NAMES[role]: tensor for role, tensor in operands.items()}
        outputs = {name: _poisoned(view, device) for name, view in arguments.outputs(case).items()}
        tensors = inputs | outputs
        launch = self._describe(case, tensors)
        card = kernels.device(device.index) if device.type == "cuda" else H100
        if launch.shared_bytes > card.shared_per_block:
            raise ValueError(
                f"--shared gives {launch.shared_bytes} bytes; the card has {card.shared_per_block} a block"
            )
        cubin = self._compile(launch, card.arch)
        run = _on_gpu(launch, cubin) if device.type == "cuda" else partial(self._emulate, launch, inputs, outputs)

        def call() -> tuple[Tensor, ...]:
            run()
            return tuple(tensors[name] for name in outputs)  # The launch has only addresses; this keeps all alive.

        return call

    def _describe(self, case: Case, tensors: Mapping[str, Tensor]) -> _Launch:
        signature = source.find_kernel(self.path, self.kernel)
        names = {name: int(value) for name, value in self.defines.items() if value.isdecimal()} | arguments.sizes(case)
        names["itemsize"] = case.output.itemsize
        return _Launch(
            source.translation_unit(self.path, case.dtype, self.defines),
            signature.name,
            *arguments.geometry(self.grid, self.block, names),
            arguments.evaluate("--shared", self.shared, names)[0],
            arguments.values(signature.parameters, case, {name: t.data_ptr() for name, t in tensors.items()}),
        )

    def _compile(self, launch: _Launch, arch: int) -> Path:
        cubin = compiler.compiled(launch.unit, Target(arch).machine, (self.path.parent, *compiler.cuda_headers()))
        if f".text.{launch.name}\0".encode() not in cubin.read_bytes():
            raise ValueError(f'{self.path}: {launch.name} has no symbol of that name; declare it `extern "C"`')
        return cubin

    def _emulate(self, launch: _Launch, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        library = kernel_library(source.for_emulator(launch.unit), launch.name, (self.path.parent,))
        read = [runtime.Buffer(name, t.data_ptr(), t.nbytes) for name, t in inputs.items()]
        written = [
            runtime.Buffer(name, t.data_ptr(), t.nbytes, np.zeros(t.nbytes, np.uint8)) for name, t in outputs.items()
        ]
        struct = arguments.as_struct(launch.arguments)
        runtime.launch(library, launch.grid, launch.block, launch.shared_bytes, struct, [*read, *written])
        for buffer in written:
            runtime.require_written(buffer)


def _on_gpu(launch: _Launch, cubin: Path) -> Callable[[], None]:
    kernel = kernels.load(cubin, launch.name, launch.shared_bytes)
    stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
    return partial(kernel, launch.grid, launch.block, launch.arguments, shared_mem=launch.shared_bytes, stream=stream)
