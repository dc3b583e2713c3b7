"""Classify a photo with a pretrained ResNet-18, with every convolution and pool on gpuconv's kernels.

It runs on the GPU if there is one, and else on the emulator. The weights, timm/resnet18.a1_in1k (Apache-2.0), are
downloaded from Hugging Face on first use.
"""

import argparse
import copy
import sys
import time
from collections import Counter
from importlib.resources import files
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn

import gpuconv

PHOTO = files("sklearn.datasets.images") / "china.jpg"
CREDIT = "china.jpg from scikit-learn, by danielbuechele on Flickr, CC BY 2.0"
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
# Rounding to float16 in each of twenty layers moves a logit by about a thousandth of the largest.
TOLERANCE = 0.01


def read_photo(path: Path, model: nn.Module) -> Tensor:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    try:
        with Image.open(path) as image:
            return transform(image.convert("RGB")).unsqueeze(0)
    except OSError as error:
        sys.exit(f"cannot read {path} as an image: {error}")


def classify(stock: nn.Module, photo: Tensor, expected: Tensor, layout: str) -> bool:
    """Print the result in one layout, and say whether it matches PyTorch's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    placement = {"device": device, "dtype": torch.float16, "memory_format": LAYOUTS[layout]}
    model = gpuconv.convert(copy.deepcopy(stock).to(**placement))

    start = time.perf_counter()
    with gpuconv.emulate(), gpuconv.trace() as launches:  # emulate() affects only CPU tensors.
        logits = model(photo.to(**placement))[0].float().cpu()
    where = torch.cuda.get_device_name() if device == "cuda" else "the emulator"
    print(f"\n{layout}, float16, on {where} ({time.perf_counter() - start:.1f} s, first-call set-up included)")

    labels = timm.data.ImageNetInfo()
    for probability, index in zip(*logits.softmax(0).topk(5), strict=True):
        print(f"  {probability:6.1%}  {labels.index_to_description(int(index))}")
    print("  Kernels:")
    for kernel, count in Counter(launch.kernel for launch in launches).most_common():
        print(f"  {count:5d}x  {kernel}")
    difference, largest = (logits - expected).abs().max(), expected.abs().max()
    print(f"  Largest difference from PyTorch in float32: {difference:.4f}, on logits of up to {largest:.1f}")
    return bool(difference <= TOLERANCE * largest)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, default=PHOTO, help=f"(default: {CREDIT})")
    path = parser.parse_args().photo
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    photo = read_photo(path, stock)
    print(f"Photo: {CREDIT if path == PHOTO else path}")
    expected = stock(photo)[0]
    if not all([classify(stock, photo, expected, layout) for layout in LAYOUTS]):
        sys.exit("gpuconv's result differs from PyTorch's; `python -m gpuconv check` can find the kernel at fault")


if __name__ == "__main__":
    main()
