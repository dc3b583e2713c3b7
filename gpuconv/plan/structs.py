"""Lays out kernel parameters from their C++ definitions, so that each struct is written once."""

import re
import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpuconv.shapes.view import View

CSRC = Path(__file__).parents[1] / "csrc"
KERNELS = CSRC / "kernels"
_SCALARS = {"int": "i", "unsigned": "I", "int64": "q", "float": "f", "double": "d", "pointer": "q"}


class Pointer(NamedTuple):
    """An address inside a buffer. A plain role name stands for its start."""

    role: str
    offset: int = 0  # bytes


class Field(NamedTuple):
    name: str
    type: str
    offset: int


class Layout(NamedTuple):
    size: int
    alignment: int
    fields: tuple[Field, ...] = ()
    members: tuple[str, ...] = ()  # of an enum


class Arguments(NamedTuple):
    """A struct's bytes. The backend adds each role's address to the 64-bit value at its offset."""

    data: bytes
    pointers: tuple[tuple[int, str], ...]
    tensor_maps: tuple[int, ...] = ()  # offsets of `TensorMap` fields, which the launcher encodes

    def bind(self, addresses: Mapping[str, int]) -> bytes:
        data = bytearray(self.data)
        for offset, role in self.pointers:
            struct.pack_into("q", data, offset, struct.unpack_from("q", data, offset)[0] + addresses[role])
        return bytes(data)


@cache
def _definitions() -> dict[str, tuple[str, int, str]]:
    """name -> kind, least alignment, body"""
    text = re.sub(r"//.*", "", "".join(path.read_text() for path in KERNELS.glob("*/params.h")))
    found = re.findall(r"(struct|enum class) (?:alignas\((\d+)\) )?(\w+) \{(.*?)\};", text, re.S)
    return {name: (kind, int(alignment or 1), body) for kind, alignment, name, body in found}


@cache
def layout(name: str) -> Layout:
    if name in _SCALARS:
        size = struct.calcsize(_SCALARS[name])
        return Layout(size, size)
    kind, alignment, body = _definitions()[name]
    if kind != "struct":
        return Layout(4, 4, members=tuple(re.findall(r"\w+", body)))
    fields, size = [], 0
    for declared, star, names in re.findall(r"(\w+)(\*?) ([\w,\s]+);", body.replace("const ", "")):
        type_name = "pointer" if star else declared
        inner = layout(type_name)
        alignment = max(alignment, inner.alignment)
        for field_name in re.findall(r"\w+", names):
            size += -size % inner.alignment
            fields.append(Field(field_name, type_name, size))
            size += inner.size
    return Layout(size + -size % alignment, alignment, tuple(fields))


def _divisor(value: int) -> dict[str, int]:
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": (2**32 * (2**shift - value)) // value + 1, "shift": shift}


def _write(data: bytearray, pointers: list[tuple[int, str]], name: str, offset: int, value: Any) -> None:
    if value is None:
        return
    if name == "pointer":
        role, value = Pointer(value) if isinstance(value, str) else value
        pointers.append((offset, role))
    if name in _SCALARS:
        return struct.pack_into(_SCALARS[name], data, offset, value)
    shape = layout(name)
    if shape.members:
        return struct.pack_into("i", data, offset, shape.members.index(value))
    value = _divisor(value) if name == "Divisor" else value
    if mismatch := value.keys() ^ {field.name for field in shape.fields}:
        raise KeyError(f"{name}: missing or unknown fields {sorted(mismatch)}")
    for field in shape.fields:
        _write(data, pointers, field.type, offset + field.offset, value[field.name])


def pack(name: str, values: Mapping[str, Any]) -> Arguments:
    """Every field must be given, and must fit: nested structs as mappings, enums by name, None for all zeros."""
    data = bytearray(layout(name).size)
    pointers: list[tuple[int, str]] = []
    _write(data, pointers, name, 0, values)
    maps = tuple(field.offset for field in layout(name).fields if field.type == "TensorMap" and values[field.name])
    return Arguments(bytes(data), tuple(pointers), maps)


def tensor_ref(role: str | Pointer, view: View | None) -> dict[str, Any] | None:
    """The stride of a dimension of size 1 is arbitrary. It becomes 0, so that masked-off addresses stay aligned too."""
    if view is None:
        return None
    strides = (stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
    return dict(zip(("data", "n", "c", "h", "w"), (role, *strides), strict=True))
