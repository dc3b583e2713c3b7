"""A layer in one pass, precision and layout: its tensors, its work, and the problem that the planner sees."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from gpuconv.layers.layer import Layer
from gpuconv.plan.cost import ceil_div
from gpuconv.shapes import conv, pool
from gpuconv.shapes.view import ITEMSIZE, View, dense, is_channels_last

# For pooling, dgrad is the backward pass. "fused" is fprop with a bias and ReLU, for a conv2d with no epilogue yet.
PASSES = ("fprop", "dgrad", "wgrad", "fused")
# "tf32" is float32 with TF32 allowed, and "float32" is strict.
TUNED_PRECISIONS = ("float16", "bfloat16", "tf32", "float32")
PRECISIONS = (*TUNED_PRECISIONS, "float64", *(dtype for dtype in ITEMSIZE if "int" in dtype))
LAYOUTS = ("nchw", "nhwc")


def _is_nhwc(*views: View) -> bool:
    return any(is_channels_last(view.shape, view.strides) for view in views)


class Case(NamedTuple):
    layer: Layer
    pass_: str = "fprop"
    precision: str = "float16"
    layout: str = "nchw"

    def __str__(self) -> str:
        """As the options that run this case alone."""
        return f"--shape '{self.layer}' --pass {self.pass_} --dtype {self.precision} --layout {self.layout}"

    @property
    def labels(self) -> dict[str, Any]:
        """What a result file says of the case."""
        layer = self.layer
        return {
            "model": layer.model, "count": layer.count, "layer": str(layer), "class": layer.class_,
            "pass": self.pass_, "dtype": self.precision, "layout": self.layout,
        }  # fmt: skip

    @property
    def dtype(self) -> str:
        return "float32" if self.precision == "tf32" else self.precision

    @property
    def floating(self) -> bool:
        return "float" in self.dtype

    @property
    def differentiated(self) -> tuple[str, ...]:
        """The operands whose gradients the pass gives."""
        if self.pass_ == "wgrad":
            return ("w", "bias") if self.layer.bias else ("w",)
        return ("x",) if self.pass_ == "dgrad" else ()

    @property
    def keeps_indices(self) -> bool:
        """Whether the forward pass that comes first records where each maximum was."""
        return self.layer.takes_maximum and self.pass_ == "dgrad"

    @property
    def results(self) -> tuple[str, ...]:
        gradients = tuple(f"the gradient of {role}" for role in self.differentiated)
        return gradients or ("the output", "the index")[: 1 + self.layer.return_indices]

    def _view(self, *shape: int) -> View:
        return dense(shape, self.dtype, self.layout == "nhwc" and len(shape) == 4)

    @property
    def _inputs(self) -> dict[str, View]:
        layer = self.layer
        views = {"x": self._view(layer.n, layer.c, layer.h, layer.w)}
        if layer.convolves:
            outer, inner = (layer.c, layer.k) if layer.transposed else (layer.k, layer.c)
            views["w"] = self._view(outer, inner // layer.groups, *layer.kernel)
        if layer.bias:
            views["bias"] = self._view(layer.k)
        return views

    @property
    def output(self) -> View:
        """Of the forward pass."""
        return next(view for view in self._forward().outputs.values() if view)

    @property
    def operands(self) -> dict[str, View]:
        views = self._inputs
        if self.layer.residual:
            views["residual"] = self.output
        if self.differentiated:
            views["gradient"] = self.output
        return views

    @property
    def terms(self) -> int:
        """The most terms that one element of the result sums."""
        layer = self.layer
        if layer.adaptive:
            sizes = (layer.h, layer.kh), (layer.w, layer.kw)
            rows, columns = (ceil_div(*(pair[::-1] if self.differentiated else pair)) + 1 for pair in sizes)
            return rows * columns
        if self.pass_ == "wgrad":
            return self.output.numel // layer.k
        channels = (layer.k if self.pass_ == "dgrad" else layer.c) // layer.groups if layer.convolves else 1
        return channels * layer.kh * layer.kw

    @property
    def flops(self) -> int:
        return self._forward().flops if self.layer.convolves else 0

    @property
    def bytes(self) -> int:
        """With each tensor that is read or written moved once. An index kept for the backward pass is left out."""
        output = self.output
        extra = self.layer.residual * output.nbytes + self.layer.return_indices * output.numel * ITEMSIZE["int64"]
        return sum(view.nbytes for view in self._inputs.values()) + output.nbytes + extra

    @property
    def _geometry(self) -> conv.Geometry:
        layer = self.layer
        if layer.transposed:
            extra = layer.oh, layer.ow
            return conv.transposed_geometry(layer.stride, layer.padding, extra, layer.dilation, layer.groups)
        return conv.conv_geometry(layer.kernel, layer.stride, layer.padding, layer.dilation, layer.groups)

    def _forward(self) -> Any:
        layer, views = self.layer, self._inputs
        x, bias = views["x"], views.get("bias")
        if layer.transposed:
            size = conv.transposed_size(x.shape[2:], layer.kernel, self._geometry)
            return conv.dgrad(x, views["w"], bias, size, *self._geometry)
        if layer.convolves:
            options = *self._geometry, layer.padding_mode, layer.activation, 0.01, layer.pool
            problem = conv.fprop(x, views["w"], bias, None, *options)
            return conv.fprop(x, views["w"], bias, problem.y, *options) if layer.residual else problem
        window: pool.Window = layer.kernel
        if not layer.adaptive:
            window = pool.sliding_window(layer.op, window, layer.stride, layer.padding, layer.dilation, layer.ceil_mode)
        if layer.takes_maximum:
            indices = "plane" if layer.return_indices else "compact" if self.keeps_indices else "none"
            return pool.max_forward(x, window, indices)
        return pool.avg_forward(x, window, layer.count_include_pad, layer.divisor_override or None)

    def _conv_gradient(self) -> conv.ConvProblem:
        layer, geometry, y = self.layer, self._geometry, self.output
        x, w = self._inputs["x"], self._inputs["w"]
        if self.pass_ == "wgrad":
            image, gradient = (y, x) if layer.transposed else (x, y)
            with_bias = layer.bias and not layer.transposed
            return conv.wgrad(image, gradient, layer.kernel, *geometry, layer.padding_mode, with_bias, _is_nhwc(w))
        if layer.transposed:
            return conv.fprop(y, w, None, None, *geometry, channels_last=_is_nhwc(y))
        size, (stride, padding, dilation, groups) = (layer.h, layer.w), geometry
        if layer.padding_mode != "zeros":  # The borders' gradients are computed too, and folded in afterwards.
            size, padding = conv.padded(size, padding), (0, 0, 0, 0)
        return conv.dgrad(y, w, None, size, stride, padding, dilation, groups, _is_nhwc(y))

    def problem(self, setup: bool = False) -> Any:
        """What the pass asks of the planner; with `setup`, what the forward pass before it asks."""
        problem = self._forward()
        if self.layer.convolves:
            problem = self._conv_gradient() if self.differentiated and not setup else problem
            return problem._replace(tf32=self.precision == "tf32")
        return problem._replace(pass_="backward") if self.differentiated and not setup else problem


def _passes(layer: Layer, passes: Sequence[str]) -> Iterator[tuple[Layer, str]]:
    for pass_ in passes:
        if pass_ == "fprop" or (pass_ == "fused" and layer.has_epilogue and "fprop" not in passes):
            yield layer, pass_
        elif pass_ == "fused" and layer.op == "conv2d" and not layer.has_epilogue:
            yield replace(layer, bias=True, activation="relu"), pass_
        elif pass_ == "dgrad" or (pass_ == "wgrad" and layer.convolves):
            yield layer.bare, pass_


def _exists(case: Case) -> bool:
    """Only convolution knows TF32, and only some forward pooling takes integers."""
    layer = case.layer
    if case.floating:
        return case.precision != "tf32" or layer.convolves
    takes_dtype = layer.op == "max_pool2d" or (layer.op == "avg_pool2d" and case.dtype == "int64")
    return takes_dtype and case.pass_ == "fprop"


def cases_of(
    layers: Iterable[Layer],
    passes: Sequence[str] = PASSES,
    precisions: Sequence[str] = PRECISIONS,
    layouts: Sequence[str] = LAYOUTS,
) -> list[Case]:
    """Every combination that exists."""
    work = (entry for layer in layers for entry in _passes(layer, passes))
    cases = (Case(*entry, precision, layout) for entry, precision, layout in product(work, precisions, layouts))
    return list(dict.fromkeys(filter(_exists, cases)))
