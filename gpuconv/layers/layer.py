"""One layer, apart from its dtype and layout."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from gpuconv.shapes.arguments import Pair

_WINDOW = ("sh", "sw", "ph", "pw")
_FILTER = ("k", *_WINDOW, "dh", "dw", "groups", "bias")
# What each op takes, besides the input's sizes and `kh`, `kw`.
OPTIONS = {
    "conv2d": (*_FILTER, "padding_mode", "residual", "activation", "pool"),
    "conv_transpose2d": (*_FILTER, "oh", "ow"),
    "max_pool2d": (*_WINDOW, "dh", "dw", "ceil_mode", "return_indices"),
    "avg_pool2d": (*_WINDOW, "ceil_mode", "count_include_pad", "divisor_override"),
    "adaptive_max_pool2d": ("return_indices",),
    "adaptive_avg_pool2d": (),
}
SIZES = ("n", "c", "h", "w", "kh", "kw")
# A width that is not given equals its height.
WIDTHS = {"w": "h", "kw": "kh", "sw": "sh", "pw": "ph", "dw": "dh", "ow": "oh"}
CLASSES = (
    "stem", "1x1", "dense", "transposed", "narrow_groups", "depthwise", "large_depthwise",
    "max_pool", "avg_pool", "global_pool", "adaptive_pool",
)  # fmt: skip


@dataclass(frozen=True)
class Layer:
    """The fields are the columns of a layer file. For adaptive pooling, `kh` and `kw` are the output's size."""

    op: str
    n: int = 1
    c: int = 1
    h: int = 1
    w: int = 1
    k: int = 1  # output channels
    kh: int = 1
    kw: int = 1
    sh: int = 1  # stride
    sw: int = 1
    ph: int = 0  # padding
    pw: int = 0
    dh: int = 1  # dilation
    dw: int = 1
    oh: int = 0  # output padding
    ow: int = 0
    groups: int = 1
    bias: bool = False
    padding_mode: str = "zeros"
    residual: bool = False
    activation: str = "none"
    pool: bool = False  # 2x2 max pooling after the activation
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int = 0  # 0 for none
    return_indices: bool = False
    model: str = field(default="", repr=False)
    count: int = field(default=1, repr=False)  # uses in the model

    @classmethod
    def of(cls, op: str, **given: Any) -> "Layer":
        """With what is not given implied: square sizes, as many outputs as inputs, windows that do not overlap."""
        values = {"k": given.get("c", 1), **given}
        if op in ("max_pool2d", "avg_pool2d") and "sh" not in given:
            values = {"sh": given.get("kh", 1), "sw": given.get("kw", given.get("kh", 1)), **values}
        for width, height in WIDTHS.items():
            if height in values:
                values.setdefault(width, values[height])
        return cls(op, **values)

    @property
    def kernel(self) -> Pair:
        return self.kh, self.kw

    @property
    def stride(self) -> Pair:
        return self.sh, self.sw

    @property
    def padding(self) -> Pair:
        return self.ph, self.pw

    @property
    def dilation(self) -> Pair:
        return self.dh, self.dw

    @property
    def convolves(self) -> bool:
        return self.op.startswith("conv")

    @property
    def transposed(self) -> bool:
        return self.op == "conv_transpose2d"

    @property
    def adaptive(self) -> bool:
        return self.op.startswith("adaptive")

    @property
    def takes_maximum(self) -> bool:
        return "max" in self.op

    @property
    def has_epilogue(self) -> bool:
        return self.residual or self.pool or self.activation != "none"

    @property
    def bare(self) -> "Layer":
        """Without what only a forward pass has."""
        return replace(self, residual=False, activation="none", pool=False, return_indices=False)

    @property
    def class_(self) -> str:
        if self.adaptive:
            return "global_pool" if self.kernel == (1, 1) else "adaptive_pool"
        if not self.convolves:
            return self.op.removesuffix("2d")
        if self.transposed:
            return "transposed"
        if self.groups == self.c > 1:
            return "large_depthwise" if max(self.kernel) >= 7 else "depthwise"
        if self.groups > 1 and self.c // self.groups <= 32:
            return "narrow_groups"
        if self.kernel == (1, 1):
            return "1x1"
        return "stem" if self.c <= 4 else "dense"

    def __str__(self) -> str:
        """The shortest form that `--shape` reads back."""
        given: dict[str, Any] = {}
        for name in (entry.name for entry in fields(self) if entry.name in (*SIZES, *OPTIONS[self.op])):
            value = getattr(self, name)
            if name in ("n", "c", "h", "kh") or value != getattr(Layer.of(self.op, **given), name):
                given[name] = int(value) if isinstance(value, bool) else value
        return " ".join([self.op, *(f"{name}={value}" for name, value in given.items())])
