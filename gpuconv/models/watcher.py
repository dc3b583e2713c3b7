"""Following the user's code line by line while it is traced, for what a proxy cannot notice by itself.

Python asks no object about `x is None`, `type(x)` or `match x`, and tells none of an `except` or an assignment.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import fx, nn
from torch.utils._pytree import tree_leaves

_LIBRARIES = {"torch", "gpuconv", *sys.stdlib_module_names}
_CONSTRUCTORS = ("__init__", "__post_init__")
_TYPE_QUESTIONS = {("LOAD_GLOBAL", "type"), ("LOAD_GLOBAL", "callable"), ("LOAD_ATTR", "__class__")}


class UntraceableError(Exception):
    """A graph would not do what the module does."""


@dataclass
class _Line:
    assigns: bool = False  # to an attribute or a global
    optional: set[str] = field(default_factory=set)  # variables that it compares with None
    inspected: set[str] = field(default_factory=set)  # variables in any other question of identity or type


def _variables(instructions: Sequence[dis.Instruction]) -> set[str]:
    loads = [i.argval for i in instructions if "LOAD_FAST" in i.opname or i.opname == "LOAD_DEREF"]
    return {name for load in loads for name in (load if isinstance(load, tuple) else (load,))}


def _operands(before: Sequence[dis.Instruction], count: int) -> list[dis.Instruction]:
    """The instructions that push the top `count` values of the stack, but for a None."""
    start = len(before)
    while start and count > 0:
        start -= 1
        count -= dis.stack_effect(before[start].opcode, before[start].arg)
        count += before[start].opname in ("COPY", "DUP_TOP")  # What was copied is an operand too.
    return [i for i in before[start:] if (i.opname, i.argval) != ("LOAD_CONST", None)]


@lru_cache(maxsize=4096)
def _lines(code: CodeType) -> dict[int | None, _Line]:
    numbers = {offset: number for start, end, number in code.co_lines() for offset in range(start, end, 2)}
    instructions = list(dis.get_instructions(code))
    lines: dict[int | None, _Line] = defaultdict(_Line)
    for index, instruction in enumerate(instructions):
        name, number = instruction.opname, numbers.get(instruction.offset)
        if name in ("STORE_ATTR", "STORE_GLOBAL"):
            lines[number].assigns = code.co_name not in _CONSTRUCTORS
        elif name.startswith("MATCH_"):
            lines[number].inspected |= _variables(instructions[:index])
        elif (name, instruction.argval) in _TYPE_QUESTIONS:
            lines[number].inspected |= _variables([i for i in instructions if numbers.get(i.offset) == number])
        elif name == "IS_OP" or (name.startswith("POP_JUMP") and name.endswith("NONE")):
            operands = _operands(instructions[:index], 2 if name == "IS_OP" else 1)
            asked = _variables(operands)
            bare = len(operands) == len(asked) == 1
            (lines[number].optional if bare else lines[number].inspected).update(asked)
    return dict(lines)


class Watcher:
    """Raises before a line whose outcome, for proxies, may not be that for their values.

    Any error ends the watch. If it is found to have ended, the user's code caught an error and went another way.
    """

    def __init__(self, may_be_none: Callable[[fx.Node], bool]) -> None:
        self._may_be_none = may_be_none

    def __enter__(self) -> None:
        self._outer = sys.gettrace()
        self.resume()

    def __exit__(self, *_: Any) -> None:
        sys.settrace(self._outer)

    def resume(self) -> None:
        sys.settrace(self._on_call)

    def require_unbroken(self) -> None:
        if sys.gettrace() != self._on_call:
            raise UntraceableError("it catches an error, which may be the tracer's")

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
            return None
        from_watched = frame.f_back is not None and frame.f_back.f_trace == self._on_event
        given_ours = any(issubclass(type(value), (fx.Proxy, nn.Module)) for value in frame.f_locals.values())
        return self._on_event if from_watched or given_ours else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and argument[0] not in (StopIteration, GeneratorExit):
            sys.settrace(None)
        elif event == "line" and (line := _lines(frame.f_code).get(frame.f_lineno)):
            self._check(line, frame.f_locals)
        return self._on_event

    def _check(self, line: _Line, variables: dict[str, Any]) -> None:
        if line.assigns:
            raise UntraceableError("it keeps state between calls")
        for name in line.inspected:
            if any(isinstance(leaf, fx.Proxy) for leaf in tree_leaves(variables.get(name))):
                raise UntraceableError(f"it asks about the type or identity of {name}")
        for name in line.optional:
            if isinstance(value := variables.get(name), fx.Proxy) and self._may_be_none(value.node):
                raise UntraceableError(f"it asks whether {name} is None")
