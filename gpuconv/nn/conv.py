"""Convolution layers. They add no state to PyTorch's, so `convert` can swap the class of a live module."""

from typing import Any

from torch import Tensor, nn

from gpuconv.functional.conv import conv2d, conv_transpose2d


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d` on gpuconv's kernels."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return conv2d(
            input, weight, bias, self.stride, self.padding, self.dilation, self.groups, padding_mode=self.padding_mode
        )


class ConvTranspose2d(nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on gpuconv's kernels."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"ConvTranspose2d: padding_mode is {self.padding_mode!r}; only 'zeros' is supported")
        layer: Any = self  # PyTorch declares these options as tuples, and takes them as lists.
        extra = self._output_padding(
            input, output_size, layer.stride, layer.padding, layer.kernel_size, 2, layer.dilation
        )
        return conv_transpose2d(
            input, self.weight, self.bias, self.stride, layer.padding, extra, self.groups, self.dilation
        )
