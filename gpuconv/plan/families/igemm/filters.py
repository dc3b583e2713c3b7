"""The filter operand of fprop and dgrad: read in place where its channels are contiguous, else repacked first."""

from typing import Any, NamedTuple

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.types import Launch, Variant
from gpuconv.shapes.conv import ConvProblem
from gpuconv.shapes.view import WIDEST_ACCESS, View, dense

_THREADS = 256


def _packer(name: str, family: str, element: str, packing: str) -> Variant:
    function = f"pack_filter<{element}, Packing::{packing}>"
    return Variant(name, family, "igemm/filter.cuh", function, "PackFilterParams", _THREADS)


# by element size
PACK = {
    2: _packer("pack_filter_16bit", "igemm", "unsigned short", "copy"),
    4: _packer("pack_filter_32bit", "igemm", "unsigned", "copy"),
}
# by precision, for wgmma
PREPARE = {
    "tf32": _packer("round_filter", "igemm", "unsigned", "round"),
    "float32": _packer("split_filter", "igemm", "unsigned", "split"),
}


class Filter(NamedTuple):
    role: str
    view: View  # (group, filter, r, s, channel), in the GEMM's sense of filter and channel
    launches: tuple[Launch, ...] = ()

    @property
    def scratch(self) -> dict[str, int]:
        return {self.role: self.view.nbytes} if self.launches else {}

    def params(self) -> dict[str, Any]:
        names = "group_stride", "filter_stride", "row_stride", "column_stride"
        shape, strides = self.view.shape, self.view.strides
        return {
            "data": self.role,
            "filters": shape[1],
            **{name: strides[d] * self.view.itemsize if shape[d] > 1 else 0 for d, name in enumerate(names)},
        }


def _as_gemm_operand(problem: ConvProblem) -> View:
    (k, c, r, s), (k_stride, c_stride, r_stride, s_stride) = problem.w.shape, problem.w.strides
    k //= problem.groups
    view = problem.w._replace(
        shape=(problem.groups, k, r, s, c), strides=(k * k_stride, k_stride, r_stride, s_stride, c_stride)
    )
    return view.permute(0, 4, 2, 3, 1) if problem.pass_ == "dgrad" else view


def filter_operand(problem: ConvProblem, packer: Variant | None = None) -> Filter:
    """`packer` forces a repacking launch of that kernel. A split filter has its low parts as further groups."""
    source = _as_gemm_operand(problem)
    chunk = WIDEST_ACCESS // source.itemsize
    begin, end = source.extent
    if packer is None and source.vector(4) == chunk and end - begin < 2**31:
        return Filter("w", source)
    channels = source.shape[4]
    target = dense((*source.shape[:4], round_up(channels, chunk)), source.dtype)
    dimensions = [
        {
            "size": ceil_div(source.shape[d], step),
            "source_stride": source.strides[d] * step,
            "target_stride": target.strides[d] * step,
            "channel_step": step if d == 4 else 0,
        }
        for d, step in enumerate((1, 1, 1, 1, chunk))
    ]
    dimensions.sort(key=lambda dimension: abs(dimension["source_stride"]))
    chunks = target.numel // chunk
    launch = (packer or PACK[source.itemsize]).launch(
        ceil_div(chunks, _THREADS),
        source="w",
        target="packed_filter",
        channel_stride=source.strides[4],
        chunks=chunks,
        channels=channels,
        **dict(zip(("first", "second", "third", "fourth", "fifth"), dimensions, strict=True)),
    )
    if packer == PREPARE["float32"]:
        target = dense((2 * problem.groups, *target.shape[1:]), target.dtype)
    return Filter("packed_filter", target, (launch,))
