"""The command-line options that choose cases, for `check` and `bench`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuconv.layers.case import LAYOUTS, PASSES, PRECISIONS, Case, cases_of
from gpuconv.layers.layer import CLASSES
from gpuconv.layers.reader import BUILT_IN, parse_shape, read_layers


def natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
    return int(text)


def positive(text: str) -> int:
    return natural(text, 1)


def add_arguments(parser: argparse.ArgumentParser, precisions: Sequence[str], passes: Sequence[str]) -> None:
    """`precisions` and `passes` are the command's defaults."""
    group = parser.add_argument_group("choosing cases")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--layers", type=Path, nargs="?", const=BUILT_IN, metavar="FILE",
        help="a CSV file of layers; with no FILE, the built-in set",
    )  # fmt: skip
    source.add_argument("--shape", help="one layer, as in 'conv2d n=8 c=64 h=56 k=128 kh=3 ph=1'")
    group.add_argument("--model", nargs="+", metavar="NAME", help="only these models' layers")
    group.add_argument("--batch", type=positive, metavar="N", help="replace every layer's batch size")
    for flag, name, choices, default in (
        ("--class", "classes", CLASSES, CLASSES),
        ("--dtype", "precisions", PRECISIONS, precisions),
        ("--layout", "layouts", LAYOUTS, LAYOUTS),
        ("--pass", "passes", PASSES, passes),
    ):
        shown = "all" if tuple(default) == tuple(choices) else " ".join(default)
        group.add_argument(
            flag, dest=name, nargs="+", choices=choices, default=default, metavar=flag[2:].upper(),
            help=f"of {', '.join(choices)} (default: {shown})",
        )  # fmt: skip


def names_layers(options: argparse.Namespace) -> bool:
    return options.layers is not None or options.shape is not None or options.model is not None


def chosen_cases(options: argparse.Namespace, default: Path | None = None) -> list[Case]:
    path = options.layers or default or BUILT_IN
    layers = read_layers(path) if options.shape is None else [parse_shape(options.shape)]
    if options.model:
        models = dict.fromkeys(layer.model for layer in layers)
        if unknown := [name for name in options.model if name not in models]:
            raise ValueError(f"no layer belongs to the model {unknown[0]!r}; choose from {', '.join(models)}")
        layers = [layer for layer in layers if layer.model in options.model]
    layers = [replace(layer, n=options.batch or layer.n) for layer in layers if layer.class_ in options.classes]
    cases = cases_of(layers, options.passes, options.precisions, options.layouts)
    if not cases:
        raise ValueError("no layer has that class, pass and dtype; widen --class, --pass or --dtype")
    return cases
