"""Train a small network on handwritten digits, with every convolution, pool and gradient on gpuconv's kernels.

It runs on the GPU if there is one, and else on the emulator. The data are the 1,797 8x8 images that scikit-learn ships,
from Alpaydin and Kaynak's "Optical Recognition of Handwritten Digits" (UCI Machine Learning Repository, CC BY 4.0).
"""

import argparse
import hashlib
from collections.abc import Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import gpuconv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, EPOCHS, COMPARED_STEPS = 32, 4, 5


def load() -> list[Tensor]:
    """Training images, test images, training labels and test labels."""
    digits = load_digits()
    images = (digits.images[:, None] / 8 - 0.6).astype("float32")
    parts = train_test_split(images, digits.target, test_size=0.2, random_state=0, stratify=digits.target)
    return [torch.from_numpy(part).to(DEVICE) for part in parts]


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(1),
        nn.Flatten(), nn.Linear(64, 10),
    ).to(DEVICE)  # fmt: skip


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> Iterator[float]:
    """Yields each step's loss."""
    shuffler = torch.Generator().manual_seed(0)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images), generator=shuffler).split(BATCH)]
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=len(batches))
    for batch in batches:
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        yield loss.item()


def fingerprint(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=EPOCHS, help=f"(default: {EPOCHS})")
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error(f"--epochs is {epochs}; pass 1 or more")
    images, test_images, labels, test_labels = load()
    print(f"Training on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the emulator'}.")
    expected = list(islice(train(network(), images, labels, epochs), COMPARED_STEPS))

    model = gpuconv.convert(network())
    with gpuconv.emulate():  # It affects only CPU tensors.
        for step, loss in enumerate(train(model, images, labels, epochs), 1):
            if step <= COMPARED_STEPS:
                print(f"step {step:3d}  loss {loss:.4f}  PyTorch {expected[step - 1]:.4f}", flush=True)
            elif step % 20 == 0:
                print(f"step {step:3d}  loss {loss:.4f}", flush=True)
        with torch.no_grad():
            correct = int((model(test_images).argmax(1) == test_labels).sum())
    print(f"Test accuracy: {correct / len(test_labels):.1%} ({correct} of {len(test_labels)})")
    print(f"Hash of the weights, the same on every run on this machine: {fingerprint(model)}")


if __name__ == "__main__":
    main()
