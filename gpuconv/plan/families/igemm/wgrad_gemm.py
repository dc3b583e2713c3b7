"""wgrad seen as a GEMM: what the planners of both main loops share."""

from typing import Any, NamedTuple

from gpuconv.plan.cost import ceil_div, predict, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import TUNED_DTYPES, WORKSPACE_BYTES, combine, combine_seconds
from gpuconv.plan.families.igemm.patches import (
    Axis,
    Operand,
    Tiling,
    fits_indices,
    is_pointwise,
    tile_widths,
    tilings,
    with_flat_planes,
)
from gpuconv.plan.families.igemm.tiles import SWIZZLE_BYTES, Stages
from gpuconv.plan.precision import precision
from gpuconv.plan.structs import Pointer, tensor_ref
from gpuconv.plan.types import Plan, Variant
from gpuconv.shapes.conv import ConvProblem
from gpuconv.shapes.view import dense

# A float32 sum's rounding errors grow with its length; this many steps keep them to a few units in the last place.
_STRICT_STEPS = 256


class Block(NamedTuple):
    """The part of the weight gradient that a block owns."""

    channels: int
    filters: int
    taps: int


class WgradGemm:
    def __init__(self, problem: ConvProblem) -> None:
        pointwise = is_pointwise(problem)
        self.problem = problem = with_flat_planes(problem) if pointwise else problem
        self.input = Operand.of("x", problem.x, problem.groups, pointwise)
        self.gradient = Operand.of("y", problem.y, problem.groups, pointwise)
        if self.input.source != self.gradient.source:
            self.input, self.gradient = self.input.gathered(), self.gradient.gathered()
        self.precision = precision(problem)
        self.rows, self.columns = Axis.of(problem, 0), Axis.of(problem, 1)
        self.traffic = problem.x.nbytes + problem.y.nbytes + problem.w.nbytes
        self.split_stride = problem.w.numel + (problem.w.shape[0] if problem.bias else 0)
        self.most_splits = max(1, max(WORKSPACE_BYTES - 1, problem.x.nbytes) // (4 * self.split_stride))

    @classmethod
    def of(cls, problem: ConvProblem) -> "WgradGemm | None":
        if problem.pass_ != "wgrad" or problem.dtype not in TUNED_DTYPES:
            return None
        gemm = cls(problem)
        return gemm if fits_indices(gemm.problem) else None

    def load_cycles(self, tiling: Tiling, block: Block) -> float:
        """Per step."""
        whole_rows = tiling.tile_columns == self.columns.outputs
        run, row = 32 if whole_rows else tiling.tile_columns, 128 // self.input.view.itemsize
        gradient = tiling.tile_rows * tiling.tile_columns * block.filters * self.gradient.slot_cycles(run)
        return (gradient + tiling.slots * block.channels * self.input.slot_cycles(run + tiling.columns.halo)) / row

    def tiling(self, pixels: int, block: Block, multiplying: float) -> Tiling:
        """The best, where a step's products take `multiplying` cycles."""
        axes = (self.rows, self.columns) if block.taps > 1 else (self.rows.without_halo(), self.columns.without_halo())
        found = tilings(self.problem.x.shape[0], *axes, pixels, tile_widths(self.columns.outputs, pixels))
        return min(found, key=lambda tiling: tiling.tiles * (multiplying + self.load_cycles(tiling, block) / 2))

    def _counts(self, tiling: Tiling, block: Block) -> dict[str, int]:
        return {
            "filter_tiles": ceil_div(self.gradient.channels, block.filters),
            "channel_tiles": ceil_div(self.input.channels, block.channels),
            "tap_parts": ceil_div(tiling.rows.group_taps * tiling.columns.group_taps, block.taps),
            "column_groups": tiling.columns.period,
            "row_groups": tiling.rows.period,
            "groups": self.problem.groups,
        }

    def blocks(self, tiling: Tiling, block: Block) -> int:
        """Per split."""
        count = 1
        for size in self._counts(tiling, block).values():
            count *= size
        return count

    def best_split(
        self, tiling: Tiling, block: Block, device: Device, resident: int, busy: float, waiting: float
    ) -> tuple[float, int]:
        """Predicted seconds and splits, for steps that cost these cycles."""
        blocks, options = self.blocks(tiling, block), []
        least = ceil_div(tiling.tiles, _STRICT_STEPS) if self.precision == "float32" else 1
        storing = block.channels * block.filters * block.taps / 8
        wanted = {least, *(max(least, waves * resident * device.sms // (2 * blocks)) for waves in (1, 2, 4, 6))}
        for steps in {ceil_div(tiling.tiles, min(splits, self.most_splits)) for splits in wanted}:
            splits = ceil_div(tiling.tiles, steps)
            seconds = predict(
                device, blocks=blocks * splits, resident=resident, traffic=self.traffic,
                busy=steps * busy + storing, waiting=(steps + 4) * waiting,
            )  # fmt: skip
            options.append((seconds + combine_seconds(device, splits, self.split_stride) * (splits > 1), splits))
        return min(options)

    def stages(self, tiling: Tiling, block: Block, pixels: int, buffers: int) -> Stages:
        """As wgrad_loader.cuh lays them out. `pixels` is the depth of a step."""
        slots = max(tiling.slots, pixels)
        stage = round_up((pixels * block.filters + slots * block.channels) * self.input.view.itemsize, SWIZZLE_BYTES)
        tables = SWIZZLE_BYTES + buffers * stage
        return Stages(SWIZZLE_BYTES, stage, buffers, tables, tables + 2 * 8 * (pixels + slots) + 4 * buffers * pixels)

    def _params(self, tiling: Tiling, block: Block, pixels: int, splits: int) -> dict[str, Any]:
        problem, w = self.problem, self.problem.w
        unit = {"step": 1, "taps": 1, "period": 1}
        plain = tiling._replace(rows=tiling.rows._replace(**unit), columns=tiling.columns._replace(**unit))
        if splits == 1:
            target, bias = tensor_ref("w", w), Pointer("bias")
        else:
            target, bias = tensor_ref("partials", dense(w.shape, "float32", True)), Pointer("partials", 4 * w.numel)
        return {
            "grid": tiling.grid_params(),
            "input": tiling.patch_params(self.input, problem.padding_mode, max(tiling.slots, pixels)),
            "gradient": plain.patch_params(self.gradient, "zeros", pixels),
            "target": target,
            "bias_gradient": problem.bias and bias,
            "split_stride": self.split_stride if splits > 1 else 0,
            "rows": tiling.rows.params(problem, 0),
            "columns": tiling.columns.params(problem, 1),
            "pixel_tiles": tiling.tiles,
            "split_tiles": ceil_div(tiling.tiles, splits),
            **self._counts(tiling, block),
        }

    def plan(self, variant: Variant, tiling: Tiling, block: Block, pixels: int, buffers: int, splits: int) -> Plan:
        stages, params = self.stages(tiling, block, pixels, buffers), self._params(tiling, block, pixels, splits)
        launch = variant.launch(self.blocks(tiling, block) * splits, stages.total, shared=stages.params(), **params)
        if splits == 1:
            return Plan((launch,))
        w, bias, stride = self.problem.w, self.problem.bias, self.split_stride
        launches = [launch, combine("partials", splits, "w", w, (0, 2, 3, 1), split_stride=stride)]
        if bias:
            launches.append(combine(Pointer("partials", 4 * w.numel), splits, "bias", bias, split_stride=stride))
        return Plan(tuple(launches), {"partials": 4 * splits * stride})
