"""The kernel table: the `FAMILIES` of every module in `families`."""

import importlib
import pkgutil

from gpuconv.plan import families
from gpuconv.plan.types import Family, Variant

FAMILIES: tuple[Family, ...] = tuple(
    family
    for module in pkgutil.iter_modules(families.__path__)
    for family in importlib.import_module(f"{families.__name__}.{module.name}").FAMILIES
)
VARIANTS: dict[str, Variant] = {variant.name: variant for family in FAMILIES for variant in family.variants}
