"""Convolution and pooling on inputs small enough to check by hand, on the GPU if there is one, else on the emulator."""

import torch
from torch import Tensor

import gpuconv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def image(values: object) -> Tensor:
    return torch.tensor([[values]], dtype=torch.float32, device=DEVICE)


def counting(side: int) -> Tensor:
    """1, 2, 3 and so on, row by row."""
    return torch.arange(1.0, side * side + 1, device=DEVICE).view(1, 1, side, side)


def show(title: str, result: Tensor) -> None:
    print(title)
    for row in result.flatten(0, -2).tolist():
        print("".join(f"{value:7g}" for value in row))
    print()


def convolution() -> None:
    cross = image([[0, 1, 0], [1, 2, 1], [0, 1, 0]])
    show("1..36 as 6x6, convolved with [[0,1,0],[1,2,1],[0,1,0]]", gpuconv.conv2d(counting(6), cross))
    show("The same with a bias of 1", gpuconv.conv2d(counting(6), cross, torch.ones(1, device=DEVICE)))

    print("1..49 as 7x7, convolved with 3x3 ones\n  stride padding dilation span output")
    for stride, padding, dilation in (1, 0, 1), (2, 0, 1), (1, 1, 1), (2, 1, 1), (1, 0, 2), (1, 0, 3):
        *_, height, width = gpuconv.conv2d(counting(7), torch.ones_like(cross), None, stride, padding, dilation).shape
        print(f"{stride:8}{padding:8}{dilation:9}{2 * dilation + 1:5}{height:5}x{width}")
    print()


def pooling() -> None:
    x = image([
        [1, 3, 2, 4, 1, 2], [5, 8, 6, 7, 2, 1], [4, 2, 9, 6, 3, 5],
        [7, 6, 5, 8, 4, 3], [2, 4, 3, 5, 9, 6], [1, 5, 6, 2, 7, 8],
    ])  # fmt: skip
    show("An image", x)
    show("Its 2x2 maxima", gpuconv.max_pool2d(x, 2))
    show("Its 2x2 averages", gpuconv.avg_pool2d(x, 2))

    for row, column in (0, 0), (0, 1), (1, 1):
        spot = torch.zeros(1, 1, 4, 4, device=DEVICE)
        spot[..., row, column] = 9
        show(f"2x2 maxima of 4x4 zeros with a 9 at ({row}, {column})", gpuconv.max_pool2d(spot, 2))
    show("2x2 maxima of 1..16 as 4x4, in int64", gpuconv.max_pool2d(counting(4).long(), 2))

    means = gpuconv.global_avg_pool2d(torch.arange(1.0, 33, device=DEVICE).view(2, 4, 4))
    show(f"Global average of 1..32 as (2, 4, 4), with shape {tuple(means.shape)}", means)


def main() -> None:
    with gpuconv.emulate(), gpuconv.trace() as launches:  # emulate() affects only CPU tensors.
        convolution()
        pooling()
    print("Kernels:", *sorted({launch.kernel for launch in launches}))


if __name__ == "__main__":
    main()
