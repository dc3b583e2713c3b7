"""The common windows: 2x2 with stride 2, and 3x3 with stride 1 or 2. See pool/slide.cuh."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, product
from math import gcd, prod
from statistics import fmean
from typing import Any, NamedTuple

from gpuconv.plan.cost import ceil_div, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import TUNED_DTYPES
from gpuconv.plan.families.pool import tiles, windows
from gpuconv.plan.families.pool.tiles import Box, Layered, Stage, Tiler
from gpuconv.plan.structs import tensor_ref
from gpuconv.plan.types import CPP_TYPES, Candidate, Family, Plan, Variant
from gpuconv.shapes.pool import Axis, PoolProblem

THREADS = 128
_TILE_BYTES = 37 * 1024  # six blocks share an H100's SM
_SET_UP_STEPS = 10  # what staging a tile costs a block, whatever its size
_PASSES = {
    "max": "SlideForward<{}, pool::Maximum>",
    "argmax": "SlideForward<{}, pool::LocatedMaximum>",
    "avg": "SlideForward<{}, pool::Sum>",
    "max_backward": "SlideBackward<{}, true>",
    "avg_backward": "SlideBackward<{}, false>",
}


def _variants(kind: str, min_blocks: int) -> dict[tuple[str, str], Variant]:
    return {
        (name, dtype): Variant(
            f"pool_{kind}_{name}_{dtype}", f"pool_{kind}", f"pool/slide_{kind}.cuh",
            f"pool::slide_{kind}<pool::{pass_.format(CPP_TYPES[dtype])}, {THREADS}>",
            f"PoolSlide{kind.title()}Params", THREADS, min_blocks,
        )
        for name, pass_ in _PASSES.items()
        for dtype in TUNED_DTYPES
    }  # fmt: skip


DIRECT, STAGED = _variants("direct", 4), _variants("staged", 6)


def _key(problem: PoolProblem) -> tuple[str, str]:
    if problem.pass_ == "backward":
        return f"{problem.op}_backward", problem.dtype
    return "argmax" if problem.index else problem.op, problem.dtype


def _common_axes(problem: PoolProblem, staged: bool = False) -> tuple[Axis, Axis] | None:
    """The axes, if the kernel has a `Shape` for them."""
    axes = windows.tuned_axes(problem)
    if axes is None or len({(axis.taps, axis.stride, axis.dilation) for axis in axes}) > 1 or axes[0].dilation > 1:
        return None
    window = axes[0].taps, axes[0].stride
    if windows.index_kind(problem) == "plane":
        return axes if window == (2, 2) else None
    if window == (5, 1):
        return axes if staged and problem.op == "max" and problem.pass_ == "forward" else None
    return axes if window in ((2, 2), (3, 2), (3, 1)) or (window == (1, 1) and problem.op == "avg") else None


def _steps(problem: PoolProblem, axis: Axis) -> int:
    if problem.pass_ == "forward":
        return axis.outputs
    return ceil_div(axis.inputs + axis.padding % axis.stride, axis.stride)


def _lanes(vectors: int, overlapping: bool) -> int:
    """Vectors of channels per block. Overlapping windows want few, so that a block holds many neighbours."""
    if vectors <= 12 or not overlapping:
        return vectors
    return next((lanes for lanes in (8, 12, 10, 6, 14, 4) if vectors % lanes == 0), 8)


def _direct_candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    if not windows.has_channel_vectors(problem) or (axes := _common_axes(problem)) is None:
        return
    rows, columns = axes
    batch, vectors = problem.x.shape[0], problem.x.shape[1] // windows.chunk_elements(problem.x)
    lanes = _lanes(vectors, rows.taps > rows.stride)
    short = rows.stride == 2 or _key(problem)[0] == "max_backward"  # as in slide_direct.cuh
    strips = ceil_div(_steps(problem, rows), 2 if short else 4)
    threads, groups = batch * strips * _steps(problem, columns) * lanes, ceil_div(vectors, lanes)
    image_bytes = max(view._replace(shape=(1, *view.shape[1:])).extent[1] for view in windows.views(problem))
    if max((threads + THREADS) * groups, image_bytes) >= windows.INT_LIMIT:
        return
    variant = DIRECT[_key(problem)]

    def build() -> Plan:
        tensors = {name: tensor_ref(*tensor) for name, tensor in windows.roles(problem).items()}
        launch = variant.launch(
            ceil_div(threads, THREADS) * groups,
            **{"index": None, **tensors},
            windows=windows.window_params(problem),
            batch=batch,
            channels=problem.x.shape[1],
            groups=groups,
            lanes=lanes,
            columns=_steps(problem, columns),
            strips=strips,
        )
        return Plan((launch,))

    yield Candidate(variant, windows.seconds(problem, device, 3 * problem.x.numel), build)


def _bank_conflicts(addresses: Iterable[int]) -> float:
    """The most words on one bank when a block's threads take the first of `addresses`, averaged over warps."""
    words = [address // 4 for address in islice(addresses, THREADS)]
    warps = [Counter(word % 32 for word in set(words[at : at + 32])) for at in range(0, len(words), 32)]
    return fmean(max(banks.values()) for banks in warps)


class _Walk(NamedTuple):
    """How a block's threads share a tile."""

    tile: Box
    strip: int  # steps that a thread takes down
    layer_step: int = 1


class _Staged(NamedTuple):
    """A problem for the staged kernel, whose tiles are counted in steps."""

    problem: PoolProblem
    axes: tuple[Axis, Axis]
    tensors: dict[str, Layered]
    totals: Box

    @property
    def width(self) -> int:
        """Of a strip, as in slide_staged.cuh."""
        return 2 if self.axes[0].stride * self.problem.x.itemsize == 2 or self.axes[0].taps == 5 else 3

    def boxes(self, tile: Box) -> dict[str, Box]:
        def cells(axis: Axis, steps: int) -> tuple[int, int]:
            if self.problem.pass_ == "forward":
                return tiles.inputs_of(axis, steps), steps
            return min(steps + axis.taps - axis.stride, axis.outputs), min(steps * axis.stride, axis.inputs)

        rows, columns = cells(self.axes[0], tile.rows), cells(self.axes[1], tile.columns)
        source, target = (tile._replace(rows=rows[i], columns=columns[i]) for i in (0, 1))
        return {"source": source, "target": target, "index": target if self.problem.pass_ == "forward" else source}

    def stages(self, tile: Box) -> dict[str, Stage]:
        boxes, whole = self.boxes(tile), tiles.whole_dimensions(tile, self.totals)
        spread = tile.columns * tile.depth <= 16 * self.width  # A warp then reaches over several layers.
        return {name: tiles.stage(tensor, boxes[name], whole, spread) for name, tensor in self.tensors.items()}

    @property
    def tiler(self) -> Tiler:
        return Tiler(
            self.totals,
            self.tensors["source"],
            lambda tile: self.boxes(tile)["source"],
            lambda tile: sum(stage.bytes for stage in self.stages(tile).values()),
        )

    def items(self, tile: Box, strip: int) -> Box:
        return tile._replace(rows=ceil_div(tile.rows, strip), columns=ceil_div(tile.columns, self.width))

    def _walks(self, tile: Box) -> Iterator[_Walk]:
        """Ways to share a tile, or slightly fewer layers, among the threads."""
        lines = ceil_div(tile.columns, self.width) * tile.depth  # per layer
        strips = max(THREADS // (lines * tile.layers), 1)
        shortest = ceil_div(tile.rows, strips)
        for strip in {ceil_div(shortest, 2), shortest, min(shortest + 1, tile.rows)}:
            yield _Walk(tile, strip)
        # Strips left over would cost the block another turn, and idle threads the same instructions as busy ones.
        if layers := lines * tile.layers // THREADS * THREADS // lines:
            yield _Walk(tile._replace(layers=layers), tile.rows)
        elif layers := THREADS // (lines * (strips + 1)):
            yield _Walk(tile._replace(layers=layers), ceil_div(tile.rows, strips + 1))

    def _reach(self, name: str) -> tuple[int, range]:
        """In the source or the target: the cells to a step, and the columns that the first strip touches."""
        axis = self.axes[1]
        overlap, across = axis.taps - axis.stride, self.width * axis.stride
        if self.problem.pass_ == "forward":
            if name == "source":
                return axis.stride, range(-axis.padding, across + overlap - axis.padding)
            return 1, range(self.width)
        first_step, padding = divmod(axis.padding, axis.stride)
        if name == "source":
            return 1, range(first_step - overlap, first_step + self.width)
        return axis.stride, range(-padding, across - padding)

    def _conflicts(self, walk: _Walk, name: str, stage: dict[str, Any]) -> Iterator[float]:
        """The bank conflicts of each column of a strip. They differ, since the nearest cell stands in for padding."""
        counts, last = self.items(walk.tile, walk.strip), self.boxes(walk.tile)[name].columns - 1
        stride, reach = self._reach(name)
        turns, rows, strips, depths = (range(min(count, THREADS)) for count in counts)
        layers = [turn * walk.layer_step % counts.layers * stage["layer_pitch"] for turn in turns]
        tops = [row * walk.strip * stride * stage["row_pitch"] for row in rows]
        channels = [depth * stage["element"] for depth in depths]
        for column in reach:
            columns = [min(max(i * self.width * stride + column, 0), last) * stage["column_pitch"] for i in strips]
            yield _bank_conflicts(map(sum, product(layers, tops, columns, channels)))

    def _cost(self, walk: _Walk, stages: dict[str, Stage]) -> float:
        """Per layer, in steps of one warp. Up to two-way bank conflicts mostly hide behind other instructions."""
        overlap = self.axes[0].taps - self.axes[0].stride
        steps = round_up(walk.strip, max(overlap, 1)) + overlap / 2
        conflicts = fmean(c for name in ("source", "target") for c in self._conflicts(walk, name, stages[name].params))
        each = 1.5 + steps * max(0.8 + conflicts / 10, conflicts / 2)
        warps = ceil_div(prod(self.items(walk.tile, walk.strip)), 32)
        turns = ceil_div(warps, THREADS // 32)
        return (each * (warps + turns) + _SET_UP_STEPS) / walk.tile.layers

    def _staggered(self, walk: _Walk, x: dict[str, Any]) -> _Walk:
        """With the layer step that comes closest to starting each layer on the bank after the last one's."""
        counts = self.items(walk.tile, walk.strip)
        reach = counts.columns * self.width * self.axes[0].stride * x["column_pitch"]
        steps = [step for step in range(1, min(counts.layers, 64) + 1) if gcd(step, counts.layers) == 1]
        return walk._replace(layer_step=min(steps, key=lambda s: abs((s * x["layer_pitch"] - reach + 64) % 128 - 64)))

    def plan(self, variant: Variant, device: Device) -> Plan:
        tile = self.tiler.choose(device, _TILE_BYTES)
        layout = self.stages(tile)
        x = layout["source" if self.problem.pass_ == "forward" else "target"].params
        walks = {option for walk in self._walks(tile) for option in (walk, self._staggered(walk, x))}
        walk = min(sorted(walks), key=lambda walk: self._cost(walk, layout))
        stages, shared_bytes = tiles.pack_stages(self.stages(walk.tile))
        staged = {"windows": windows.window_params(self.problem), "tiling": tiles.tiling(walk.tile, self.totals)}
        launch = variant.launch(
            self.tensors["source"].outer * tiles.tile_count(walk.tile, self.totals),
            shared_bytes,
            staged={**staged, "index": None, **stages},
            items=tiles.items(self.items(walk.tile, walk.strip), walk.layer_step),
            strip=walk.strip,
            strip_columns=self.width,
        )
        return Plan((launch,))


def _staged_candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    axes = _common_axes(problem, staged=True)
    if axes is None or (tensors := tiles.layered(problem, windows.roles(problem))) is None:
        return
    totals = tensors["source"].sizes._replace(rows=_steps(problem, axes[0]), columns=_steps(problem, axes[1]))
    staged, variant = _Staged(problem, axes, tensors, totals), STAGED[_key(problem)]
    predicted = windows.seconds(problem, device, (7 if axes[0].taps < 5 else 25) * problem.x.numel)
    yield Candidate(variant, predicted, lambda: staged.plan(variant, device))


FAMILIES = (
    Family("pool_direct", PoolProblem, tuple(DIRECT.values()), _direct_candidates),
    Family("pool_staged", PoolProblem, tuple(STAGED.values()), _staged_candidates),
)
