"""Reading what a module's methods do from their code, without running them."""

import dis
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from inspect import getattr_static, unwrap
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from gpuconv.models.effects import is_in_place
from gpuconv.models.replacements import FUNCTIONS

_CALL_DEPTH = 4  # how many helper functions deep a call is looked for
_NAMES = {function.__name__ for function in FUNCTIONS} - {"mean"}
_IDENTITIES = {id(function) for function in FUNCTIONS if function.__name__ != "mean"}
_LIBRARIES = ("torch", "gpuconv", "builtins")
_WRITERS = {"train", "setattr", "load_state_dict", "functional_call"}  # of a module's state, without naming it


def _is_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


def _methods(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """Those that are not PyTorch's or ours, with the overridden ones, which `super()` reaches."""
    for owner in cls.__mro__:
        for name, method in () if _is_library(owner) else vars(owner).items():
            if isinstance(method, FunctionType) and not name.startswith("__"):
                yield name, method


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(function: FunctionType) -> set[str]:
    return {name for code in _codes(function.__code__) for name in code.co_names}


def _referents(function: FunctionType) -> list[Any]:
    """The constants, defaults, closure and globals that the function uses, and what it takes from imported modules."""
    names = _names(function)
    values = [constant for code in _codes(function.__code__) for constant in code.co_consts]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    values += [function.__globals__[name] for name in names & function.__globals__.keys()]
    imported = [vars(value) for value in values if isinstance(value, ModuleType)]
    return values + [namespace[name] for namespace in imported for name in names & namespace.keys()]


def _has_plane_axes(values: Iterable[Any]) -> bool:
    flat = [item for value in values for item in (value if isinstance(value, (tuple, list)) else (value,))]
    axes = {item for item in flat if type(item) is int}
    return axes >= {2, 3} or axes >= {-2, -1}


def _reaches(value: Any, depth: int) -> bool:
    if id(value) in _IDENTITIES:
        return True
    if isinstance(value, partial):
        return _reaches(value.func, depth)
    if isinstance(value, (staticmethod, classmethod, MethodType)):
        return _reaches(value.__func__, depth)
    return isinstance(value, FunctionType) and depth > 0 and not _is_library(value) and _helper_calls(value, depth - 1)


def _calls(names: set[str], values: list[Any], depth: int) -> bool:
    if names & _NAMES or ("mean" in names and _has_plane_axes(values)):
        return True
    return any(_reaches(value, depth) for value in values)


@lru_cache(maxsize=8192)
def _helper_calls(function: FunctionType, depth: int) -> bool:
    return _calls(_names(function), _referents(function), depth)


def plain_helper(frame: FrameType) -> FunctionType | None:
    """The frame's function, if it is a module-level one of the user's that neither convolves nor pools."""
    function = frame.f_globals.get(frame.f_code.co_name)
    if not isinstance(function, FunctionType) or function.__code__ is not frame.f_code or _is_library(function):
        return None
    return None if _reaches(function, _CALL_DEPTH) else function


def _method_calls(method: FunctionType, module: nn.Module, cls: type) -> bool:
    names = _names(method) - module._modules.keys()
    own = [vars(module)[name] for name in names & vars(module).keys()]
    # Other methods are left out: each is scanned for itself.
    shared = [value for name in names if not isinstance(value := getattr_static(cls, name, None), FunctionType)]
    return _calls(names, [*_referents(method), *own, *shared], _CALL_DEPTH)


def calling_methods(module: nn.Module, cls: type) -> frozenset[str]:
    """The methods that call convolution or pooling functions themselves. `cls` is the class before conversion.

    A wrong yes costs a little host time, and a wrong no leaves a call on PyTorch. Neither changes a result.
    """
    return frozenset(
        name
        for name, method in _methods(cls)
        if isinstance(getattr_static(cls, name), FunctionType) and _method_calls(method, module, cls)
    )


def _written(code: CodeType) -> Iterator[str]:
    """What the code assigns, and what it overwrites in other objects. Tracing shows a module overwriting its own."""
    instructions = list(dis.get_instructions(code))
    yield from (i.argval for i in instructions if i.opname == "STORE_ATTR")
    for owner, tensor, method in zip(instructions, instructions[1:], instructions[2:], strict=False):
        chained = tensor.opname == "LOAD_ATTR" and method.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if chained and is_in_place(method.argval) and owner.argval != "self":
            yield tensor.argval


@lru_cache(maxsize=1024)
def written_attributes(cls: type) -> frozenset[str]:
    """The attributes, of any object, that `forward` or a method that it calls assigns or overwrites.

    Where they cannot be told, the answer holds `training`, which every module has.
    """
    methods, reached, count = list(_methods(cls)), {"forward"}, 0
    while len(reached) > count:
        count = len(reached)
        reached |= {used for name, method in methods if name in reached for used in _names(unwrap(method))}
    codes = [code for name, method in methods if name in reached for code in _codes(unwrap(method).__code__)]
    written = {name for code in codes for name in _written(code)}
    return frozenset({"training"} if "data" in written or reached & _WRITERS else written)
