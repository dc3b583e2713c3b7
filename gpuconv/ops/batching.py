"""Rules for `torch.vmap`. Each runs the whole batch in one call, by merging its axis into one that the op has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Takes the op, the batch's size, each input's batch axis or None, and the inputs. Every output has its batch in front.
Rule = Callable[[Callable[..., Any], int, Sequence[int | None], Sequence[Any]], Any]


def _merge(tensor: Any, batch_axis: int | None, size: int, axis: int) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    if batch_axis is None:
        tensor, batch_axis = tensor.expand(size, *tensor.shape), 0
    return tensor.movedim(batch_axis, axis).flatten(axis, axis + 1).contiguous()


def _split(output: Any, size: int, axis: int) -> Any:
    if isinstance(output, tuple):
        return tuple(_split(tensor, size, axis) for tensor in output)
    return None if output is None else output.unflatten(axis, (size, output.shape[axis] // size)).movedim(axis, 0)


def as_images(call: Callable[..., Any], size: int, batch_axes: Sequence[int | None], inputs: Sequence[Any]) -> Any:
    """For an op whose tensors all begin with the axis of images."""
    merged = [_merge(value, batch_axis, size, 0) for value, batch_axis in zip(inputs, batch_axes, strict=True)]
    return _split(call(*merged), size, 0)


@dataclass(frozen=True)
class AsGroups:
    """For a convolution: where filters differ across the batch, each of its entries becomes a group of its own."""

    channel_axes: tuple[int, ...]  # of each tensor input: 1 for images, 0 for filters and biases
    output_axis: int
    groups: int  # the position of that argument

    def __call__(
        self, call: Callable[..., Any], size: int, batch_axes: Sequence[int | None], inputs: Sequence[Any]
    ) -> Any:
        tensors = list(zip(inputs, batch_axes, self.channel_axes, strict=False))
        options = list(inputs[len(tensors) :])
        if self.output_axis == 1 and all(batch_axis is None for _, batch_axis, axis in tensors if axis == 0):
            merged = [_merge(tensor, batch_axis, size, 0) if axis else tensor for tensor, batch_axis, axis in tensors]
            return _split(call(*merged, *options), size, 0)
        options[self.groups - len(tensors)] *= size
        merged = [_merge(tensor, batch_axis, size, axis) for tensor, batch_axis, axis in tensors]
        return _split(call(*merged, *options), size, self.output_axis)
