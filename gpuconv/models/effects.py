"""What a node of a traced graph does besides computing a value, and the functions that record in-place operators."""

import operator
from typing import Any

from torch import fx
from torch.overrides import handle_torch_function, has_torch_function_variadic

IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "setitem")
_RANDOM = ("rand", "normal", "bernoulli", "dropout", "multinomial", "poisson", "rrelu", "gumbel")


def in_place(name: str, *operands: Any) -> Any:
    """`a += b` and its like. Plain fx records `a + b`, which loses the change to whatever shares memory with `a`."""
    if has_torch_function_variadic(*operands):
        return handle_torch_function(in_place, operands, name, *operands)
    return getattr(operator, name)(*operands)


def name_of(node: fx.Node) -> str:
    """The name of the function or method that the node calls, if it calls one."""
    if node.op == "call_method":
        return str(node.target)
    return str(getattr(node.target, "__name__", "")) if node.op == "call_function" else ""


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def mutated(node: fx.Node) -> Any:
    """The argument that a call of a function or method overwrites, if any."""
    if node.target is in_place:
        return node.args[1]
    if is_in_place(name_of(node)) or node.kwargs.get("inplace") is True:
        return next(iter(node.all_input_nodes), None)
    return node.kwargs.get("out")


def is_random(node: fx.Node) -> bool:
    return any(word in name_of(node) for word in _RANDOM)


def reads_only(node: fx.Node, properties: tuple[str, ...]) -> bool:
    """Whether the node just asks a tensor for one of these, as in `x.ndim` or `x.size()`."""
    if node.target is getattr:
        return node.args[1] in properties
    return node.op == "call_method" and node.target in properties


def is_size(node: fx.Node) -> bool:
    """Whether the node is a tensor's shape, or a part of it."""
    source = node.args[0] if node.target is operator.getitem else node
    return isinstance(source, fx.Node) and reads_only(source, ("shape", "size"))
