"""Pooling layers. They add no state to PyTorch's, so `convert` can swap the class of a live module."""

from typing import Any

from torch import Tensor, nn

from gpuconv.functional.pool import adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool2d, max_pool2d


class MaxPool2d(nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on gpuconv's kernels."""

    def forward(self, input: Tensor) -> Any:
        return max_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
        )


class AvgPool2d(nn.AvgPool2d):
    """`torch.nn.AvgPool2d` on gpuconv's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return avg_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad,
            self.divisor_override,
        )  # fmt: skip


class AdaptiveMaxPool2d(nn.AdaptiveMaxPool2d):
    """`torch.nn.AdaptiveMaxPool2d` on gpuconv's kernels."""

    def forward(self, input: Tensor) -> Any:
        return adaptive_max_pool2d(input, self.output_size, self.return_indices)  # type: ignore[arg-type]


class AdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """`torch.nn.AdaptiveAvgPool2d` on gpuconv's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)  # type: ignore[arg-type]


class GlobalMaxPool2d(AdaptiveMaxPool2d):
    """Each channel's maximum, as (..., C, 1, 1)."""

    def __init__(self) -> None:
        super().__init__(1)

    def extra_repr(self) -> str:
        return ""


class GlobalAvgPool2d(AdaptiveAvgPool2d):
    """Each channel's mean, as (..., C, 1, 1)."""

    def __init__(self) -> None:
        super().__init__(1)

    def extra_repr(self) -> str:
        return ""
