"""Recognising, in a traced graph, the operations that a convolution's kernel can take over."""

import inspect
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from gpuconv.functional.pool import max_pool2d
from gpuconv.models import effects
from gpuconv.models.tracer import Tracer

_ACTIVATION_MODULES = {
    nn.ReLU: "relu", nn.ReLU6: "relu6", nn.LeakyReLU: "leaky_relu", nn.SiLU: "silu", nn.GELU: "gelu",
    nn.Hardswish: "hardswish", nn.Hardsigmoid: "hardsigmoid", nn.Sigmoid: "sigmoid",
}  # fmt: skip
_ACTIVATION_CALLS: dict[Any, str] = {
    target: name
    for name in _ACTIVATION_MODULES.values()
    for spelling in (name, f"{name}_")
    for target in (spelling, getattr(F, spelling, None), getattr(torch, spelling, None))
    if target is not None
}
_ARITHMETIC: dict[Any, str] = {
    target: name
    for name, infix in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}.items()
    for target in (name, f"{name}_", f"i{infix}", getattr(torch, name), getattr(operator, infix))
}


class Arithmetic(NamedTuple):
    name: str
    left: Any
    right: Any
    in_place: bool


class Affine(NamedTuple):
    """`x * scale + shift`, with float64 vectors of one value, or of one per channel."""

    scale: Tensor
    shift: Tensor
    batched: bool = False  # whether broadcasting gives the result a batch axis, if `x` has none


def arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of a call of a Python function, by name."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def arithmetic(node: fx.Node) -> Arithmetic | None:
    target, *operands = node.args if node.target is effects.in_place else (node.target, *node.args)
    if not effects.name_of(node) or target not in _ARITHMETIC or len(operands) != 2 or node.kwargs:
        return None
    return Arithmetic(_ARITHMETIC[target], operands[0], operands[1], effects.mutated(node) is not None)


def is_identity(node: fx.Node) -> bool:
    """Dropout and torchvision's stochastic depth, outside training."""
    known = node.target in (F.dropout, F.dropout2d) or (
        effects.name_of(node) == "stochastic_depth" and node.target.__module__.startswith("torchvision.")
    )
    return known and arguments(node)["training"] is False


def is_halving_max_pool(node: fx.Node) -> bool:
    if node.target is not max_pool2d:
        return False
    given = arguments(node)
    wanted = {"kernel_size": 2, "stride": 2, "padding": 0, "dilation": 1}
    if given["stride"] in (None, (), []):
        given["stride"] = given["kernel_size"]
    plain = given["ceil_mode"] is False and given["return_indices"] is False
    return plain and all(given[name] in (value, (value, value), [value, value]) for name, value in wanted.items())


class Matcher:
    """The patterns that need the traced module's state."""

    def __init__(self, tracer: Tracer) -> None:
        self.root, self.constants, self._is_opaque = tracer.root, tracer.constants, tracer.is_opaque
        self._interpreter = fx.Interpreter(self.root, graph=fx.Graph())

    def is_constant(self, value: Any) -> bool:
        nodes: list[fx.Node] = []
        fx.map_arg(value, nodes.append)
        return self.constants.issuperset(nodes)

    def evaluate(self, value: Any) -> Any:
        """A constant argument, with its nodes replaced by their values."""
        return fx.map_arg(
            value,
            lambda node: getattr(self._interpreter, node.op)(
                node.target, self.evaluate(node.args), self.evaluate(node.kwargs)
            ),
        )

    def _stock_module(self, node: fx.Node) -> Any:
        module = self.root.get_submodule(str(node.target)) if node.op == "call_module" else None
        return None if module is None or self._is_opaque(module) else module

    def activation(self, node: fx.Node) -> tuple[str, float] | None:
        """Its name and its negative slope."""
        if module := self._stock_module(node):
            name, options = _ACTIVATION_MODULES.get(type(module)), vars(module)
        else:
            name = _ACTIVATION_CALLS.get(node.target) if effects.name_of(node) else None
            options = dict(zip(["negative_slope"] if name == "leaky_relu" else [], node.args[1:], strict=False))
            options |= node.kwargs
        slope = options.get("negative_slope", 0.01)
        if name is None or options.get("approximate", "none") != "none" or not isinstance(slope, (int, float)):
            return None
        return None if "out" in options else (name, float(slope))

    def _batch_norm(self, node: fx.Node) -> Affine | None:
        names = "running_mean", "running_var", "weight", "bias", "eps"
        if type(module := self._stock_module(node)) in (nn.BatchNorm2d, nn.SyncBatchNorm):
            values = [getattr(module, name) for name in names]
        elif node.target is F.batch_norm and (given := arguments(node))["training"] is False:
            values = [given[name] for name in names]
        else:
            return None
        if not self.is_constant(values) or values[0] is None:
            return None
        mean, variance, weight, bias, eps = self.evaluate(values)
        scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight.double())
        return Affine(scale, (0 if bias is None else bias.double()) - mean.double() * scale)

    def affine(self, node: fx.Node, output: fx.Node, like: Tensor) -> Affine | None:
        """BatchNorm, or arithmetic with a constant per channel. `like` has one value for each channel of `output`."""
        if (found := arithmetic(node)) is None:
            return self._batch_norm(node)
        other = found.right if found.left is output else found.left
        if not self.is_constant(other) or (found.left is not output and found.name in ("sub", "div")):
            return None
        value = self.evaluate(other)
        if isinstance(value, Tensor):
            shapes = (), (1,), (len(like), 1, 1), (1, len(like), 1, 1)
            if value.shape not in shapes or value.dtype != like.dtype:
                return None
        elif not isinstance(value, (int, float)):
            return None
        batched = isinstance(value, Tensor) and value.dim() == 4
        value = torch.as_tensor(value, dtype=torch.float64, device=like.device).flatten()
        one, zero = torch.ones_like(value), torch.zeros_like(value)
        forms = {"add": (one, value), "sub": (one, -value), "mul": (value, zero), "div": (1 / value, zero)}
        return Affine(*forms[found.name], batched)
