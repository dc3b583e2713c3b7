"""The classes that `convert` gives to modules. Only `__class__` changes, so all of a module's state stays in place."""

from functools import cache
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from gpuconv.models.redirect import scoped
from gpuconv.models.replacements import LAYERS, STOCK_LAYERS


class Recipe(NamedTuple):
    """How a converted class derives from the original. Pickles store this, since the class has no importable name."""

    original: type
    use_our_layer: bool = False  # where `original` is, or extends, a stock layer
    redirected: frozenset[str] = frozenset()  # methods that call the functions themselves
    shielded: bool = False  # `forward` turns its caller's redirection off


def _our_layer(cls: type) -> type | None:
    return next((ours for stock, ours in LAYERS.items() if issubclass(cls, stock) and not issubclass(cls, ours)), None)


def _allocate(recipe: Recipe) -> Any:
    return object.__new__(derive(recipe))


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _allocate, (module._gpuconv_recipe,), module.__getstate__()


@cache
def derive(recipe: Recipe) -> type:
    original, layer = recipe.original, _our_layer(recipe.original) if recipe.use_our_layer else None
    if original in LAYERS and layer:
        bases: tuple[type, ...] = (layer,)
    else:
        # Our layer goes between a subclass and its stock base, so that the subclass's own methods still come first.
        bases = (original, layer) if layer else (original,)
    if len(bases) == 1 and not recipe.redirected and not recipe.shielded:
        return bases[0]
    namespace = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    cls = type(original.__name__, bases, namespace | {"_gpuconv_recipe": recipe, "__reduce_ex__": _reduce})
    for name in recipe.redirected | ({"forward"} if recipe.shielded else set()):
        setattr(cls, name, scoped(getattr(cls, name), redirect=name in recipe.redirected))
    if becomes := getattr(original, "cls_to_become", None):  # A lazy module swaps its own class on its first call.
        setattr(cls, "cls_to_become", derive(recipe._replace(original=becomes)))  # noqa: B010
    return cls


def original_class(module: nn.Module) -> type:
    """The module's class without conversion or parametrisation."""
    cls = parametrize.type_before_parametrizations(module)
    recipe = vars(cls).get("_gpuconv_recipe")
    return recipe.original if recipe else cls


def stock_class(module: nn.Module) -> type:
    cls = original_class(module)
    return STOCK_LAYERS.get(cls, cls)


def set_class(module: nn.Module, cls: type) -> None:
    if cls is parametrize.type_before_parametrizations(module):
        return
    if parametrize.is_parametrized(module):
        # PyTorch keeps a parametrised module's properties on a subclass, and finds the real class as its first base.
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls
