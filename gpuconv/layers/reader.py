"""Reading layers: a CSV file with a header, or one shape written as `conv2d n=8 c=64 h=56 kh=3`."""

import csv
import re
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path

from gpuconv.layers.case import Case
from gpuconv.layers.layer import OPTIONS, SIZES, Layer

BUILT_IN = Path(__file__).with_name("layers.csv")
_DEFAULTS = {entry.name: entry.default for entry in fields(Layer) if entry.name != "op"}
_REQUIRED = ("c", "h", "kh")
_ALIASES = {"kernel": "kh", "kernel_size": "kh", "stride": "sh", "padding": "ph", "dilation": "dh"}
# Other unknown columns are refused: a misspelt option would otherwise change the layer unseen.
_FREE_TEXT = ("name", "note", "notes", "comment", "comments", "remark", "remarks")
_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}


def _name(text: str) -> str:
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    return _ALIASES.get(name, name)


def _value(name: str, text: str) -> str | int | bool:
    if name not in _DEFAULTS:
        raise ValueError(f"{name!r} is not a property of a layer; choose from op, {', '.join(_DEFAULTS)}")
    if isinstance(_DEFAULTS[name], str):
        return text if name == "model" else text.lower()
    if isinstance(_DEFAULTS[name], bool):
        if text.lower() not in _TRUTH:
            raise ValueError(f"{name} is {text!r}; write 1 or 0")
        return _TRUTH[text.lower()]
    # Spreadsheets write 64 as 64.0. With three zeros it could as well be 64 thousand.
    number = re.fullmatch(r"([+-]?\d+)(?:[.,]00?)?", text)
    if not number:
        raise ValueError(f"{name} is {text!r}; write a whole number, with no separators")
    return int(number[1])


def _pairs(text: str) -> list[tuple[str, str]]:
    words = re.sub(r"\s*=\s*", "=", text).replace(";", " ").replace(", ", " ").split()
    if stray := [word for word in words if "=" not in word]:
        raise ValueError(f"{stray[0]!r} is not of the form name=value")
    return [(_name(name), value) for name, _, value in (word.partition("=") for word in words)]


def _layer(op: str, pairs: Iterable[tuple[str, str]]) -> Layer:
    if op not in OPTIONS:
        raise ValueError(f"op is {op!r}; choose from {', '.join(OPTIONS)}")
    given: dict[str, str | int | bool] = {}
    for name, text in pairs:
        if name in given:
            raise ValueError(f"{name} is given twice; keep one")
        given[name] = _value(name, text)
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"{op} needs a value for {', '.join(missing)}")
    # A table has a column for every op's options, so a value that changes nothing may stand in any row.
    for name in given.keys() - {*SIZES, *OPTIONS[op], "model", "count"}:
        value = given.pop(name)
        if value != _DEFAULTS[name] and not (name in ("k", "groups") and value == given["c"]):
            raise ValueError(f"{name} is {value}, but {op} has no such option; leave it out")
    layer = Layer.of(op, **given)
    for name in (*SIZES, "k", "groups", "count"):
        if getattr(layer, name) < 1:
            raise ValueError(f"{name} is {getattr(layer, name)}; it must be at least 1")
    if layer.c % layer.groups or layer.k % layer.groups:
        raise ValueError(f"groups is {layer.groups}; it must divide c={layer.c} and k={layer.k}")
    try:
        Case(layer).problem()
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    return layer


def parse_shape(text: str) -> Layer:
    op, *rest = text.split(maxsplit=1) or [""]
    try:
        return _layer(op.lower(), _pairs("".join(rest)))
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}. A shape reads like 'conv2d n=8 c=64 h=56 k=128 kh=3 ph=1'") from error


def _header(lines: list[str], path: Path) -> tuple[int, str]:
    """The index of the line that names the columns, below any title, and the delimiter that it uses."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            if {"op", "c"} <= set(map(_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))):
                return index, delimiter
    raise ValueError(f"{path} has no header; start a UTF-8 CSV file with a line like op,n,c,h,w,k,kh,kw")


def _row(columns: list[str], cells: list[str]) -> Layer:
    if any(cells[len(columns) :]) or any(cell and not name for name, cell in zip(columns, cells, strict=False)):
        raise ValueError("a value stands in a column that the header does not name; name the column or remove it")
    if any(name not in ("", "extra", *_FREE_TEXT) for name in columns[len(cells) :]):
        raise ValueError(f"the row has {len(cells)} cells, and the header {len(columns)}; give one for each column")
    pairs = [(name, cell) for name, cell in zip(columns, cells, strict=False) if cell]
    named = dict(pairs)
    options = [(name, cell) for name, cell in pairs if name not in ("op", "extra", *_FREE_TEXT)]
    return _layer(named.get("op", "").lower(), [*options, *_pairs(named.get("extra", ""))])


def read_layers(path: Path = BUILT_IN) -> list[Layer]:
    """An empty cell takes the default. A column `extra` may hold more properties, as `name=value` words."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    start, delimiter = _header(lines, path)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    columns, layers = [_name(cell) for cell in next(reader)], []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if not any(cells) or cells[0].startswith("#") or list(map(_name, cells)) == columns:
            continue
        try:
            layer = _row(columns, cells)
        except ValueError as error:
            raise ValueError(f"{path}, line {start + reader.line_num}: {error}") from error
        layers.append(layer if layer.model else replace(layer, model=path.stem))
    if not layers:
        raise ValueError(f"{path} has a header but no layers; add a row for each")
    return layers
