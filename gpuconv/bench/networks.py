"""The networks of the whole-model benchmark, with random weights."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


def _double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True),
    )  # fmt: skip


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox's U-Net (2015), with padding and BatchNorm."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512, 1024), classes: int = 2) -> None:
        super().__init__()
        rising = list(pairwise(reversed(widths)))
        self.encoders = nn.ModuleList(_double_convolution(*pair) for pair in pairwise((3, *widths)))
        self.pool = nn.MaxPool2d(2)
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, stride=2) for wide, narrow in rising)
        self.decoders = nn.ModuleList(_double_convolution(2 * narrow, narrow) for _, narrow in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for encoder in self.encoders:
            levels.append(encoder(self.pool(levels[-1]) if levels else x))
        x = levels.pop()
        for upsample, decoder in zip(self.upsamplers, self.decoders, strict=True):
            x = decoder(torch.cat([levels.pop(), upsample(x)], 1))
        return self.head(x)


def _from_torchvision(name: str) -> nn.Module:
    from torchvision.models import get_model  # noqa: PLC0415  (torchvision is optional)

    return get_model(name)


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    batch: int  # the large one
    side: int  # of the square image


_BATCHES = {"resnet50": 256, "mobilenet_v2": 128, "efficientnet_b0": 128, "convnext_tiny": 128, "vgg16": 64}
NETWORKS = {name: Network(partial(_from_torchvision, name), batch, 224) for name, batch in _BATCHES.items()}
NETWORKS["unet"] = Network(UNet, 8, 512)
