"""Sending a method's own calls of PyTorch's functions to gpuconv.

A function mode costs every op a few microseconds, so it is on only inside the methods that need it, and off again in
their children.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from gpuconv.models.replacements import FUNCTIONS


def _saved_tensor_hooks() -> Any:
    return None if torch.compiler.is_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(True)


class Redirect(TorchFunctionMode):
    def __init__(self) -> None:
        self.hooks = _saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A checkpoint that began inside this mode recomputes outside it, and both runs must save the same tensors.
        if func in FUNCTIONS and _saved_tensor_hooks() == self.hooks:
            func = FUNCTIONS[func]
        return func(*args, **(kwargs or {}))


def scoped(method: Callable[..., Any], redirect: bool) -> Callable[..., Any]:
    """The method with redirection on or off, whatever its caller has."""

    @wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        outer = _pop_mode() if isinstance(_get_current_function_mode(), Redirect) else None
        try:
            if not redirect:
                return method(*args, **kwargs)
            with Redirect():
                return method(*args, **kwargs)
        finally:
            if outer is not None:
                _push_mode(outer)

    # torch.compile keeps a few graphs per code object, which every wrapped method would otherwise share.
    wrapper.__code__ = wrapper.__code__.replace()  # type: ignore[attr-defined]
    return wrapper
