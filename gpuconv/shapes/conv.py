"""Convolution's three passes. A transposed convolution is a dgrad with a bias."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuconv.shapes.arguments import Pair, integer, pair, require_at_least
from gpuconv.shapes.view import FLOATS, View, dense, is_channels_last

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
ACTIVATIONS = ("none", "relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish", "hardsigmoid", "sigmoid")
PASSES = ("fprop", "dgrad", "wgrad")

# Top, bottom, left, right. Bottom and right may be negative: a transposed convolution's output_padding lowers them.
Padding = tuple[int, int, int, int]
Geometry = tuple[Pair, Padding, Pair, int]  # stride, padding, dilation, groups


class ConvProblem(NamedTuple):
    """In every pass x, w and y have the shapes of the forward input, filter and output.

    fprop writes y, dgrad writes x, and wgrad writes w. `bias` is added by the first two; for wgrad it is the bias
    gradient, an output. Whatever is written is dense and 16-byte aligned.
    """

    pass_: str
    x: View  # (n, c, h, w)
    w: View  # (k, c / groups, r, s)
    y: View  # (n, k, p, q)
    stride: Pair
    padding: Pair  # top and left; the sizes imply the rest
    dilation: Pair
    groups: int
    bias: View | None = None
    padding_mode: str = "zeros"  # always zeros for dgrad
    residual: View | None = None
    activation: str = "none"
    negative_slope: float = 0.0
    pool: bool = False  # y is the 2x2, stride-2 maximum of the activated result
    tf32: bool = False  # float32 operands may be rounded to TF32

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def inputs(self) -> dict[str, View | None]:
        if self.pass_ == "fprop":
            return {"x": self.x, "w": self.w, "bias": self.bias, "residual": self.residual}
        return {"y": self.y, "w": self.w, "bias": self.bias} if self.pass_ == "dgrad" else {"x": self.x, "y": self.y}

    @property
    def outputs(self) -> dict[str, View | None]:
        if self.pass_ == "wgrad":
            return {"w": self.w, "bias": self.bias}
        return {"y": self.y} if self.pass_ == "fprop" else {"x": self.x}

    @property
    def flops(self) -> int:
        return 2 * self.y.numel * (4 if self.pool else 1) * self.w.numel // max(self.w.shape[0], 1)


def conv_geometry(kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any) -> Geometry:
    """The options of `conv2d`, as users give them, in one form."""
    stride, dilation = pair("conv2d", "stride", stride), pair("conv2d", "dilation", dilation)
    if not isinstance(padding, str):
        top, left = pair("conv2d", "padding", padding)
        padding = top, top, left, left
    elif padding == "valid":
        padding = 0, 0, 0, 0
    elif padding != "same":
        raise RuntimeError(f"conv2d: padding is {padding!r}; pass 'same', 'valid' or a size")
    elif stride != (1, 1):
        raise RuntimeError(f"conv2d: padding='same' needs stride 1, not {stride}; give the padding as a size")
    else:
        rows, columns = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
        padding = rows // 2, rows - rows // 2, columns // 2, columns - columns // 2
    return stride, padding, dilation, integer("conv2d", "groups", groups)


def transposed_geometry(stride: Any, padding: Any, output_padding: Any, dilation: Any, groups: Any) -> Geometry:
    """The geometry of the convolution whose input gradient `conv_transpose2d` is."""
    op = "conv_transpose2d"
    stride, dilation = pair(op, "stride", stride), pair(op, "dilation", dilation)
    (top, left), extra = pair(op, "padding", padding), pair(op, "output_padding", output_padding)
    require_at_least(op, "output_padding", extra, 0)
    if extra[0] >= max(stride[0], dilation[0], 1) or extra[1] >= max(stride[1], dilation[1], 1):
        raise RuntimeError(
            f"{op}: output_padding is {extra}; it must be smaller than stride {stride} or dilation {dilation}"
        )
    return stride, (top, top - extra[0], left, left - extra[1]), dilation, integer(op, "groups", groups)


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> Pair:
    return dilation[0] * (kernel[0] - 1) + 1, dilation[1] * (kernel[1] - 1) + 1


def padded(size: Sequence[int], padding: Sequence[int]) -> Pair:
    return size[0] + padding[0] + padding[1], size[1] + padding[2] + padding[3]


def transposed_size(size: Sequence[int], kernel: Sequence[int], geometry: Geometry) -> Pair:
    stride, (top, bottom, left, right), dilation, _ = geometry
    rows, columns = spans(kernel, dilation)
    return (size[0] - 1) * stride[0] + rows - top - bottom, (size[1] - 1) * stride[1] + columns - left - right


def require_ranks(op: str, image: Sequence[int], weight: Sequence[int]) -> None:
    if len(image) not in (3, 4):
        raise RuntimeError(f"{op}: input has shape {tuple(image)}; pass (N, C, H, W) or (C, H, W)")
    if len(weight) != 4:
        raise RuntimeError(f"{op}: weight has shape {tuple(weight)}; it needs 4 dimensions")


def _check_operands(op: str, image: View, others: dict[str, View | None], geometry: Geometry) -> None:
    stride, padding, dilation, groups = geometry
    if len(image.shape) != 4:
        raise RuntimeError(f"{op}: input has shape {image.shape}; the registered op takes (N, C, H, W)")
    for name, view in others.items():
        if view is not None and view.dtype != image.dtype:
            raise RuntimeError(f"{op}: input is {image.dtype} but {name} is {view.dtype}; convert one of them")
    if image.dtype not in FLOATS:
        raise NotImplementedError(f"{op}: input is {image.dtype}; convert it to one of {', '.join(FLOATS)}")
    require_at_least(op, "stride", stride, 1)
    require_at_least(op, "padding", (padding[0], padding[2]), 0)
    require_at_least(op, "dilation", dilation, 1)
    if groups < 1:
        raise RuntimeError(f"{op}: groups is {groups}; it must be at least 1")
    n, c, h, w = image.shape
    if n != 0 and c != 0 and (h == 0 or w == 0):
        raise RuntimeError(f"{op}: input has shape {image.shape}; only the batch and the channels may be empty")


def _check_filter(op: str, w: View, groups: int) -> None:
    if len(w.shape) != 4 or w.shape[0] == 0 or w.shape[2] == 0 or w.shape[3] == 0:
        raise RuntimeError(f"{op}: weight has shape {w.shape}; it needs 4 dimensions, a filter, and a tap per axis")
    if w.shape[0] % groups != 0:
        raise RuntimeError(f"{op}: weight has shape {w.shape}; its first size must be a multiple of groups={groups}")


def _check_bias(op: str, bias: View | None, channels: int) -> None:
    if bias is None:
        return
    if len(bias.shape) != 1 or bias.shape[0] != channels:
        raise RuntimeError(f"{op}: bias has shape {bias.shape}; it needs one value per output channel, ({channels},)")
    if channels > 1 and bias.strides[0] != 1:
        raise RuntimeError(f"{op}: bias has stride {bias.strides[0]}; the registered op takes a contiguous one")


def require_padding_mode(mode: str) -> None:
    if mode not in PADDING_MODES:
        raise ValueError(f"conv2d: padding_mode is {mode!r}; choose from {', '.join(PADDING_MODES)}")


def require_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"fused_conv2d: activation is {activation!r}; choose from {', '.join(ACTIVATIONS[1:])}")


def _check_padding_mode(mode: str, size: Sequence[int], padding: Padding) -> None:
    require_padding_mode(mode)
    if mode in ("reflect", "circular"):
        slack = 1 if mode == "reflect" else 0
        if max(padding[:2]) > size[0] - slack or max(padding[2:]) > size[1] - slack:
            raise RuntimeError(
                f"conv2d: {mode} padding {padding} is too wide for a {size[0]}x{size[1]} input; use less padding"
            )


def output_size(size: Sequence[int], kernel: Sequence[int], geometry: Geometry) -> Pair:
    stride, padding, dilation, _ = geometry
    (rows, columns), (height, width) = spans(kernel, dilation), padded(size, padding)
    if height < rows or width < columns:
        raise RuntimeError(
            f"conv2d: a {kernel[0]}x{kernel[1]} kernel with dilation {dilation} spans {rows}x{columns}, more than the "
            f"padded {height}x{width} input; add padding or lower the dilation"
        )
    return (height - rows) // stride[0] + 1, (width - columns) // stride[1] + 1


def _check_gradient(op: str, y: View, x_shape: Sequence[int], kernel: Sequence[int], geometry: Geometry) -> None:
    if x_shape[0] == 0 and len(y.shape) == 4 and y.shape[0] == 0:  # An empty batch may have any planes.
        return
    expected = (x_shape[0], *output_size(x_shape[2:], kernel, geometry))
    if len(y.shape) != 4 or (y.shape[0], *y.shape[2:]) != expected:
        raise RuntimeError(f"{op}: the output gradient has shape {y.shape}; its batch and plane must be {expected}")


def output_format(image: View, w: View, channels_last: bool | None) -> bool:
    if channels_last is not None:
        return channels_last
    return is_channels_last(image.shape, image.strides) or is_channels_last(w.shape, w.strides)


def fprop(
    x: View,
    w: View,
    bias: View | None,
    residual: View | None,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
    padding_mode: str = "zeros",
    activation: str = "none",
    negative_slope: float = 0.01,
    pool: bool = False,
    channels_last: bool | None = None,
) -> ConvProblem:
    """`channels_last` chooses the output's format; None follows PyTorch's rule."""
    geometry = stride, padding, dilation, groups
    _check_operands("conv2d", x, {"weight": w, "bias": bias, "residual": residual}, geometry)
    _check_filter("conv2d", w, groups)
    n, c, k = x.shape[0], x.shape[1], w.shape[0]
    if c != w.shape[1] * groups:
        raise RuntimeError(
            f"conv2d: input has {c} channels, but weight {w.shape} with groups={groups} takes {w.shape[1] * groups}; "
            "match the input's channels to the weight's"
        )
    _check_bias("conv2d", bias, k)
    _check_padding_mode(padding_mode, x.shape[2:], padding)
    require_activation(activation)
    p, q = output_size(x.shape[2:], w.shape[2:], geometry)
    k = k if c != 0 else 0  # as in PyTorch
    if residual is not None and residual.shape != (n, k, p, q):
        raise RuntimeError(f"fused_conv2d: residual has shape {residual.shape}; it needs the output's, {(n, k, p, q)}")
    if pool:
        if p < 2 or q < 2 or residual is not None:
            raise RuntimeError(f"conv2d: pooling needs no residual and a result of at least 2x2, here {p}x{q}")
        p, q = p // 2, q // 2
    y = dense((n, k, p, q), x.dtype, output_format(x, w, channels_last))
    corner = padding[0], padding[2]
    return ConvProblem(
        "fprop",
        x,
        w,
        y,
        stride,
        corner,
        dilation,
        groups,
        bias,
        padding_mode,
        residual,
        activation,
        negative_slope,
        pool,
    )


def dgrad(
    y: View,
    w: View,
    bias: View | None,
    size: Pair | None,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
    channels_last: bool | None = None,
) -> ConvProblem:
    """`size` is the height and width of x. A transposed convolution gives None, and leaves it to the geometry."""
    op, geometry = "conv_transpose2d", (stride, padding, dilation, groups)
    _check_operands(op, y, {"weight": w, "bias": bias}, geometry)
    _check_filter(op, w, groups)
    if y.shape[1] != w.shape[0]:
        raise RuntimeError(
            f"{op}: input has {y.shape[1]} channels, but weight {w.shape} takes {w.shape[0]}; "
            "the weight is (in_channels, out_channels / groups, kh, kw)"
        )
    if w.shape[1] == 0:
        raise RuntimeError(f"{op}: weight has shape {w.shape}; it needs at least one output channel")
    _check_bias(op, bias, w.shape[1] * groups)
    if size is None:
        size = transposed_size(y.shape[2:], w.shape[2:], geometry)
    least = 1 if y.shape[0] != 0 else 0
    if size[0] < least or size[1] < least:
        raise RuntimeError(f"{op}: the output would be {size[0]}x{size[1]}; lower the padding")
    x = dense((y.shape[0], w.shape[1] * groups, *size), y.dtype, output_format(y, w, channels_last))
    _check_gradient(op, y, x.shape, w.shape[2:], geometry)
    return ConvProblem("dgrad", x, w, y, stride, (padding[0], padding[2]), dilation, groups, bias)


def wgrad(
    x: View,
    y: View,
    kernel: Pair,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
    padding_mode: str = "zeros",
    bias: bool = False,
    channels_last: bool = False,
) -> ConvProblem:
    """`bias` asks for the bias gradient too."""
    op, geometry = "conv2d_wgrad", (stride, padding, dilation, groups)
    _check_operands(op, x, {"the output gradient": y}, geometry)
    require_at_least(op, "kernel", kernel, 1)
    _check_padding_mode(padding_mode, x.shape[2:], padding)
    _check_gradient(op, y, x.shape, kernel, geometry)
    c, k = x.shape[1], y.shape[1]
    if c % groups != 0 or k % groups != 0:
        raise RuntimeError(f"{op}: there are {c} input and {k} output channels; groups={groups} must divide both")
    w = dense((k, c // groups, *kernel), x.dtype, channels_last)
    bias_gradient = dense((k,), x.dtype) if bias else None
    return ConvProblem(
        "wgrad", x, w, y, stride, (padding[0], padding[2]), dilation, groups, bias_gradient, padding_mode
    )
