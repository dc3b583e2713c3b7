"""Max and average pooling, over sliding or adaptive windows. Global pooling is adaptive pooling to 1x1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuconv.shapes.arguments import Pair, integer, pair, require_at_least
from gpuconv.shapes.view import FLOATS, ITEMSIZE, View, dense, is_channels_last

PASSES = ("forward", "backward")
# What max pooling records of each maximum. "plane" is PyTorch's int64 `h * W + w`. "compact" is for the backward pass
# only: a byte that counts from the window's corner, or "plane" where a window spans over 256 cells.
INDICES = ("none", "compact", "plane")

# Sliding windows: kernel, stride, padding and dilation, each as height then width, and ceil_mode as 0 or 1.
# Adaptive windows: the output's height and width. It is flat so that a registered op can take it.
Window = tuple[int, ...]
GLOBAL: Window = (1, 1)
_LARGEST_OPTION = 2**31 - 1
_LARGEST_PLANE = 2**38  # cells; the grid of the general kernels ends there


class Axis(NamedTuple):
    """Window o holds the cells o * stride - padding + t * dilation, for t below `taps`.

    A stride of 0 stands for uneven adaptive windows, none of which is longer than `taps`.
    """

    inputs: int
    outputs: int
    taps: int
    stride: int = 0
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, which is exactly the axis."""
        return self.outputs == 1 and self.padding == 0 and self.taps == self.span == self.inputs


class PoolProblem(NamedTuple):
    """In both passes x and y have the shapes of the forward input and output. Whatever is written is dense.

    The op "pick" copies the cell that `index` names: it is the derivative of max pooling's backward pass.
    """

    pass_: str
    op: str  # "max", "avg" or "pick"
    x: View
    y: View
    window: Window
    index: View | None = None  # type: ignore[assignment]  # uint8 or int64, shaped like y; see INDICES
    count_include_pad: bool = True
    divisor: int | None = None

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def inputs(self) -> dict[str, View | None]:
        source: dict[str, View | None] = {"x": self.x} if self.pass_ == "forward" else {"y": self.y}
        return source if self.op == "avg" or self._writes_index else {**source, "index": self.index}

    @property
    def outputs(self) -> dict[str, View | None]:
        if self._writes_index:
            return {"y": self.y, "index": self.index}
        return {"y": self.y} if self.pass_ == "forward" else {"x": self.x}

    @property
    def _writes_index(self) -> bool:
        return self.op == "max" and self.pass_ == "forward"

    @property
    def axes(self) -> tuple[Axis, Axis]:
        """Rows and columns, with adaptive windows that divide an axis evenly given as sliding ones."""
        rows, columns = (
            axis._replace(taps=axis.inputs // axis.outputs, stride=axis.inputs // axis.outputs)
            if axis.stride == 0 and axis.outputs and axis.inputs % axis.outputs == 0
            else axis
            for axis in _axes(self.op, self.x.shape, self.window)
        )
        return rows, columns


def flag(op: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{op}: {name} is {value!r}; pass True or False")
    return value


def sliding_window(op: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> Window:
    """The options of `max_pool2d` or `avg_pool2d`, as users give them, in one form."""
    kernel = pair(op, "kernel_size", kernel_size)
    unset = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    return (
        *kernel,
        *(kernel if unset else pair(op, "stride", stride)),
        *pair(op, "padding", padding),
        *pair(op, "dilation", dilation),
        1 if flag(op, "ceil_mode", ceil_mode) else 0,
    )


def adaptive_window(op: str, output_size: Any, shape: Sequence[int]) -> Window:
    """`output_size` as users give it, for an input of this shape. An entry of None keeps that axis."""
    if not isinstance(output_size, (tuple, list, range)) and getattr(output_size, "ndim", 0) == 0:
        return pair(op, "output_size", output_size)
    if len(shape) <= len(output_size):
        raise ValueError(f"{op}: input has shape {tuple(shape)}; it needs more dimensions than {tuple(output_size)}")
    if len(output_size) != 2:
        raise RuntimeError(f"{op}: output_size is {tuple(output_size)}; pass one int, or (height, width)")
    height, width = output_size
    return (
        shape[-2] if height is None else integer(op, "output_size", height),
        shape[-1] if width is None else integer(op, "output_size", width),
    )


def average_options(count_include_pad: Any, divisor_override: Any) -> tuple[bool, int | None]:
    divisor = None if divisor_override is None else integer("avg_pool2d", "divisor_override", divisor_override)
    return flag("avg_pool2d", "count_include_pad", count_include_pad), divisor


def _is_adaptive(window: Window) -> bool:
    return len(window) == 2


def _is_mean(op: str, window: Window) -> bool:
    """PyTorch computes a global average with `mean`, which takes more shapes than pooling does."""
    return op == "avg" and _is_adaptive(window) and window[0] == 1 and window[1] == 1


def _name(op: str, window: Window) -> str:
    return f"{'adaptive_' if _is_adaptive(window) else ''}{'avg' if op == 'avg' else 'max'}_pool2d"


def batched_shape(op: str, shape: Sequence[int], window: Window) -> tuple[int, ...]:
    """The 4-D shape under which the op "max" or "avg" pools an input of another rank."""
    mean = _is_mean(op, window)
    if len(shape) != 3 and not (mean and len(shape) >= 2):
        error = IndexError if op == "avg" and len(shape) < 3 and (mean or not _is_adaptive(window)) else RuntimeError
        raise error(f"{_name(op, window)}: input has shape {tuple(shape)}; pass (N, C, H, W) or (C, H, W)")
    planes = 1
    for size in shape[:-2]:
        planes *= size
    # Without a batch, only adaptive pooling takes zero planes.
    return (planes, 1, *shape[-2:]) if _is_adaptive(window) else (1, *shape)


def _check_window(name: str, window: Window) -> None:
    if _is_adaptive(window):
        if window[0] * window[1] > _LARGEST_PLANE or window[0] + window[1] > _LARGEST_PLANE:
            raise RuntimeError(f"{name}: output_size is {window}, more than any memory holds; pass a smaller size")
        return require_at_least(name, "output_size", window, 0)
    if len(window) != 9:
        raise RuntimeError(f"{name}: window is {window}; build it with sliding_window or adaptive_window")
    kernel, padding = window[0:2], window[4:6]
    for at, option in enumerate(("kernel_size", "stride", "padding", "dilation")):
        values = window[2 * at : 2 * at + 2]
        require_at_least(name, option, values, 0 if option == "padding" else 1)
        if values[0] > _LARGEST_OPTION or values[1] > _LARGEST_OPTION:
            raise RuntimeError(f"{name}: {option} is {values}; every entry must be under 2^31")
    if padding[0] > kernel[0] // 2 or padding[1] > kernel[1] // 2:
        raise RuntimeError(f"{name}: padding {padding} is over half of kernel_size {kernel}; lower the padding")


def _sliding_axis(size: int, taps: int, stride: int, padding: int, dilation: int, ceil_mode: int) -> Axis:
    slack = size + 2 * padding - (taps - 1) * dilation - 1
    outputs = (slack + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (outputs - 1) * stride >= size + padding:  # that window would start past the image
        outputs -= 1
    return Axis(size, outputs, taps, stride, padding, dilation)


def _adaptive_axis(size: int, outputs: int) -> Axis:
    return Axis(size, outputs, (size + 2 * outputs - 2) // outputs if outputs != 0 else 1)


def _axes(op: str, shape: Sequence[int], window: Window) -> tuple[Axis, Axis]:
    height, width = shape[2:]
    if _is_adaptive(window):
        return _adaptive_axis(height, window[0]), _adaptive_axis(width, window[1])
    rows, columns = (_sliding_axis(shape[2 + i], *window[i:8:2], *window[8:]) for i in (0, 1))
    if rows.outputs < 1 or columns.outputs < 1:
        raise RuntimeError(
            f"{_name(op, window)}: the window spans {rows.span}x{columns.span}, more than the {height}x{width} input "
            f"with padding {window[4:6]}; add padding or use a smaller window"
        )
    return rows, columns


def _checked_axes(op: str, shape: Sequence[int], dtype: str, window: Window) -> tuple[Axis, Axis]:
    name = _name(op, window)
    _check_window(name, window)
    if len(shape) != 4:
        raise RuntimeError(f"{name}: input has shape {tuple(shape)}; the registered op takes (N, C, H, W)")
    no_channels = shape[1] == 0 and not (op == "avg" and _is_adaptive(window))
    if (no_channels or shape[2] == 0 or shape[3] == 0) and not _is_mean(op, window):
        raise RuntimeError(f"{name}: input has shape {tuple(shape)}; only the batch may be empty")
    if op == "avg" and not _is_adaptive(window) and window[6:8] != (1, 1):
        raise RuntimeError(f"{name}: dilation is {window[6:8]}; average pooling takes only 1")
    axes = _axes(op, shape, window)
    dtypes = FLOATS if _is_adaptive(window) else (*FLOATS, "int64") if op == "avg" else tuple(ITEMSIZE)
    if dtype not in dtypes:
        raise NotImplementedError(f"{name}: input is {dtype}; convert it to one of {', '.join(dtypes)}")
    return axes


def _check_divisor(divisor: int | None) -> None:
    if divisor is not None and (divisor == 0 or abs(divisor) >= 2**63):
        raise RuntimeError(f"avg_pool2d: divisor_override is {divisor}; pass None or a 64-bit integer other than 0")


def _output(x: View, rows: Axis, columns: Axis) -> View:
    return dense((*x.shape[:2], rows.outputs, columns.outputs), x.dtype, is_channels_last(x.shape, x.strides))


def _compact_dtype(rows: Axis, columns: Axis) -> str:
    return "uint8" if rows.span * columns.span <= 256 else "int64"


def _check_index(index: View, y: View, rows: Axis, columns: Axis) -> None:
    if index.shape != y.shape or (index.dtype != "int64" and index.dtype != _compact_dtype(rows, columns)):
        raise RuntimeError(f"max_pool2d: index is {index.dtype} {index.shape}; pass what the forward op returned")


def _input_gradient(op: str, y: View, size: Pair, window: Window, channels_last: bool) -> tuple[View, Axis, Axis]:
    name, shape = f"{_name(op, window)}_backward", (*y.shape[:2], *size)
    if y.dtype not in FLOATS:
        raise NotImplementedError(f"{name}: the gradient is {y.dtype}; convert it to one of {', '.join(FLOATS)}")
    rows, columns = _checked_axes(op, shape, y.dtype, window)
    if y.shape[2:] != (rows.outputs, columns.outputs):
        raise RuntimeError(
            f"{name}: the gradient has shape {y.shape}; its planes must be {rows.outputs}x{columns.outputs}"
        )
    if (y.shape[1] == 0 or y.shape[2] == 0 or y.shape[3] == 0) and not _is_mean(op, window):
        raise RuntimeError(f"{name}: the gradient has shape {y.shape}; only the batch may be empty")
    return dense(shape, y.dtype, channels_last), rows, columns


def max_forward(x: View, window: Window, indices: str = "none") -> PoolProblem:
    if indices not in INDICES:
        raise ValueError(f"max_pool2d: indices is {indices!r}; choose from {', '.join(INDICES)}")
    axes = _checked_axes("max", x.shape, x.dtype, window)
    y = _output(x, *axes)
    index = None if indices == "none" else y._replace(dtype="int64" if indices == "plane" else _compact_dtype(*axes))
    return PoolProblem("forward", "max", x, y, window, index)


def max_backward(y: View, index: View, size: Pair, window: Window, channels_last: bool = False) -> PoolProblem:
    """`index` comes from `max_forward`. `size` and `channels_last` are the height, width and format of x."""
    x, rows, columns = _input_gradient("max", y, size, window, channels_last)
    _check_index(index, y, rows, columns)
    return PoolProblem("backward", "max", x, y, window, index)


def max_pick(x: View, index: View, window: Window) -> PoolProblem:
    axes = _checked_axes("pick", x.shape, x.dtype, window)
    y = _output(x, *axes)
    _check_index(index, y, *axes)
    return PoolProblem("forward", "pick", x, y, window, index)


def avg_forward(x: View, window: Window, count_include_pad: bool = True, divisor: int | None = None) -> PoolProblem:
    _check_divisor(divisor)
    y = _output(x, *_checked_axes("avg", x.shape, x.dtype, window))
    return PoolProblem("forward", "avg", x, y, window, None, count_include_pad, divisor)


def avg_backward(
    y: View,
    size: Pair,
    window: Window,
    count_include_pad: bool = True,
    divisor: int | None = None,
    channels_last: bool = False,
) -> PoolProblem:
    """`size` and `channels_last` are the height, width and format of x."""
    _check_divisor(divisor)
    x, _, _ = _input_gradient("avg", y, size, window, channels_last)
    return PoolProblem("backward", "avg", x, y, window, None, count_include_pad, divisor)
