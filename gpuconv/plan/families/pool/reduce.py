"""Global pooling, and other windows large enough for many threads to share one. See pool/reduce.cuh."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuconv.plan.cost import LAUNCH_SECONDS, MEMORY_LATENCY, ceil_div, round_up
from gpuconv.plan.device import Device
from gpuconv.plan.epilogue import TUNED_DTYPES
from gpuconv.plan.families.pool import tiles, windows
from gpuconv.plan.families.pool.tiles import CHUNK, Box
from gpuconv.plan.structs import tensor_ref
from gpuconv.plan.types import CPP_TYPES, Candidate, Family, Launch, Plan, Variant
from gpuconv.shapes.pool import PoolProblem
from gpuconv.shapes.view import ITEMSIZE, View

THREADS = 256
_WIDE_THREADS = 3 * THREADS  # as many as an SM has registers for
_SECTOR = 32  # bytes
_SHORTEST_CUT = 160  # bytes of a pixel, beside which half a sector read twice is under a tenth
_CANDIDATE_BYTES = 8
_BATCH = 8  # loads that a thread has in flight, as in reduce.cuh
_MOST_BATCHES = 64  # per thread, before a float32 sum would drift
_TILE_BYTES = 36 * 1024  # six blocks share an H100's SM
_WHOLE_PLANE_BYTES = 64 * 1024  # up to here, a large tile is cheaper than a second launch


def _variant(family: str, form: str, kernel: str, dtype: str, threads: int, min_blocks: int) -> Variant:
    """`kernel` is a struct of reduce.cuh, with places for the element type and the threads."""
    return Variant(
        f"pool_{family}{form}_{dtype}", f"pool_{family}", "pool/reduce.cuh",
        f"pool::reduce<pool::{kernel.format(CPP_TYPES[dtype], threads)}>", f"Pool{family.title()}Params",
        threads, min_blocks,
    )  # fmt: skip


def _channels_variant(vector: int, dtype: str, threads: int) -> Variant:
    form = f"_x{vector}" if threads == THREADS else f"_x{vector}_wide"
    kernel = f"ChannelReduction<{{}}, {vector}, {{}}>"
    return _variant("channels", form, kernel, dtype, threads, _WIDE_THREADS // threads)


PLANES = {dtype: _variant("planes", "", "PlaneReduction<{}, {}>", dtype, THREADS, 6) for dtype in TUNED_DTYPES}
FINISH = {dtype: _variant("finish", "", "Finish<{}, {}>", dtype, THREADS, 1) for dtype in TUNED_DTYPES}
CHANNELS = {
    (vector, dtype): _channels_variant(vector, dtype, THREADS)
    for dtype in TUNED_DTYPES
    for vector in (1, CHUNK // ITEMSIZE[dtype])
}
WIDE_CHANNELS = {dtype: _channels_variant(CHUNK // ITEMSIZE[dtype], dtype, _WIDE_THREADS) for dtype in TUNED_DTYPES}


def _results(problem: PoolProblem, y: View, splits: int) -> dict[str, Any]:
    """The `PoolResults` struct. The index is laid out like y."""
    return {
        "windows": windows.window_params(problem),
        "y": tensor_ref("y", y),
        "index": tensor_ref("index", problem.index and y),
        "partials": "partials" if splits > 1 else None,
        "splits": splits,
        **dict(zip(("channels", "rows", "columns"), y.shape[1:], strict=True)),
    }


def _finished(problem: PoolProblem, launch: Launch, results: dict[str, Any]) -> Plan:
    if results["splits"] == 1:
        return Plan((launch,))
    outputs = problem.y.numel
    finish = FINISH[problem.dtype].launch(ceil_div(32 * outputs, THREADS), results=results, outputs=outputs)
    return Plan((launch, finish), {"partials": outputs * results["splits"] * _CANDIDATE_BYTES})


def _plane_tile(totals: Box, planes: int, itemsize: int, device: Device) -> Box:
    """Whole planes, a power of two of them so that they share the threads evenly, or else a piece of one."""
    plane_bytes = totals.columns * itemsize
    if plane_bytes > _WHOLE_PLANE_BYTES:
        return Box(1, 1, round_up(ceil_div(totals.columns, ceil_div(plane_bytes, _TILE_BYTES)), 64), 1)
    budget = min(_TILE_BYTES, max(planes * plane_bytes // (2 * device.sms), 4096))
    most = THREADS if plane_bytes % 64 else THREADS // 2  # Two lanes to a plane halve the bank conflicts.
    return totals._replace(layers=min(1 << max(budget // plane_bytes, 1).bit_length() - 1, most))


def _planes_plan(problem: PoolProblem, variant: Variant, device: Device) -> Plan:
    x, (n, c, h, w) = problem.x, problem.x.shape
    flat = x._replace(shape=(n, c, 1, h * w), strides=(*x.strides[:2], 0, 1))
    tensor = tiles.layer("x", flat, False, tiles.planes_run_on(x))
    totals = tensor.sizes
    tile = _plane_tile(totals, n * c, x.itemsize, device)
    lanes = THREADS // tile.layers
    tile = tile._replace(layers=min(tile.layers, totals.layers))
    stage = tiles.stage(tensor, tile, tiles.whole_dimensions(tile, totals), spread_layers=lanes < 32)
    y = View((tensor.outer, totals.layers, 1, 1), (totals.layers, 1, 1, 1), x.dtype)
    results = _results(problem, y, ceil_div(totals.columns, tile.columns))
    launch = variant.launch(
        tensor.outer * tiles.tile_count(tile, totals),
        stage.bytes + THREADS // 32 * _CANDIDATE_BYTES,
        results=results,
        tiling=tiles.tiling(tile, totals),
        x=stage.at(0),
        lane_shift=lanes.bit_length() - 1,
        exchange=stage.bytes,
    )
    return _finished(problem, launch, results)


def _planes_candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    if problem.pass_ != "forward" or not problem.x.run(3, 2) or (axes := windows.tuned_axes(problem)) is None:
        return
    if axes[0].is_whole and axes[1].is_whole:
        variant, predicted = PLANES[problem.dtype], windows.seconds(problem, device, 4 * problem.x.numel)
        yield Candidate(variant, predicted, lambda: _planes_plan(problem, variant, device))


class _Shape(NamedTuple):
    """A block is `lanes` vectors of channels by `slices` of a window's cells, and `splits` blocks share a window."""

    lanes: int
    slices: int
    splits: int


class _Channels(NamedTuple):
    """A problem for the kernel whose threads each read `vector` channels of a cell at a time."""

    problem: PoolProblem
    vector: int
    cells: int  # of a window

    @property
    def vectors(self) -> int:
        return self.problem.x.shape[1] // self.vector

    @property
    def vector_bytes(self) -> int:
        return self.vector * self.problem.x.itemsize

    @property
    def splits_sectors(self) -> bool:
        """Whether pixels start within sectors, so that every cut between channels has some sectors read twice."""
        return self.vectors * self.vector_bytes % _SECTOR != 0

    def blocks(self, lanes: int) -> int:
        """Before any window is split."""
        n, _, p, q = self.problem.y.shape
        return n * p * q * ceil_div(self.vectors, lanes)

    def variant(self, device: Device) -> Variant:
        """Pixels too short to cut can leave fewer blocks than SMs. Larger blocks then keep more loads in flight."""
        uncut = self.vector > 1 and self.splits_sectors and self.vectors * self.vector_bytes < 2 * _SHORTEST_CUT
        wide = uncut and self.blocks(self.vectors) <= device.sms and self.cells * self.vectors > THREADS * _BATCH
        return WIDE_CHANNELS[self.problem.dtype] if wide else CHANNELS[self.vector, self.problem.dtype]

    def _lane_counts(self) -> list[int]:
        if not self.problem.x.run(1):
            return [1]  # Threads that are adjacent should read along a row.
        even = (ceil_div(self.vectors, ceil_div(self.vectors, most)) for most in (256, 128, 64, 32, 16, 8, 4))
        counts = [min(round_up(lanes, _SECTOR // self.vector_bytes), self.vectors) for lanes in even]
        shortest = _SHORTEST_CUT if self.splits_sectors else 0
        return [lanes for lanes in counts if lanes == self.vectors or lanes * self.vector_bytes >= shortest]

    def _shapes(self, variant: Variant, device: Device) -> Iterator[_Shape]:
        """For each number of lanes: as few splits as accuracy allows, and as many as fill the card."""
        for lanes in self._lane_counts():
            slices = min(variant.threads // lanes, self.cells)
            batches = ceil_div(self.cells, slices * _BATCH)
            needed, filling = ceil_div(batches, _MOST_BATCHES), variant.min_blocks * device.sms // self.blocks(lanes)
            yield _Shape(lanes, slices, needed)
            yield _Shape(lanes, slices, max(needed, min(filling, batches)))

    def _seconds(self, shape: _Shape, variant: Variant, device: Device) -> float:
        """A thread waits once per batch, in a queue behind other loads. Short requests waste DRAM bursts."""
        per_sm = ceil_div(self.blocks(shape.lanes) * shape.splits, device.sms)
        batches = ceil_div(self.cells, shape.splits * shape.slices * _BATCH)
        waiting = ceil_div(per_sm, variant.min_blocks) * (batches + 0.5) * 3 * MEMORY_LATENCY / device.clock
        memory = self.problem.x.nbytes / device.bandwidth
        if shape.lanes < self.vectors:
            memory *= 1 + (16 if self.splits_sectors else 4) / (shape.lanes * self.vector_bytes)
        finishing = LAUNCH_SECONDS + 2 * self.problem.y.numel * shape.splits * _CANDIDATE_BYTES / device.bandwidth
        return max(waiting, memory) + 0.2 * min(waiting, memory) + (finishing if shape.splits > 1 else 0)

    def plan(self, variant: Variant, device: Device) -> Plan:
        problem = self.problem
        lanes, slices, splits = min(self._shapes(variant, device), key=lambda s: self._seconds(s, variant, device))
        split_cells = round_up(ceil_div(self.cells, splits), slices)
        results = _results(problem, problem.y, ceil_div(self.cells, split_cells))
        sharers = min(max(variant.threads // (lanes * self.vector), 1), 32)
        launch = variant.launch(
            self.blocks(lanes) * results["splits"],
            self.vector * (variant.threads + 2) * _CANDIDATE_BYTES,
            results=results,
            x=tensor_ref("x", problem.x),
            groups=ceil_div(self.vectors, lanes),
            lanes=lanes,
            slices=slices,
            split_cells=split_cells,
            lane_shift=sharers.bit_length() - 1,
            flat_stride=_flat_stride(problem),
        )
        return _finished(problem, launch, results)


def _flat_stride(problem: PoolProblem) -> int:
    x, (rows, columns) = problem.x, problem.axes
    flat = rows.is_whole and columns.is_whole and x.strides[2] == columns.inputs * x.strides[3]
    return x.strides[3] * x.itemsize if flat and x.strides[3] * x.itemsize < windows.INT_LIMIT else 0


def _channels_candidates(problem: PoolProblem, device: Device) -> Iterator[Candidate]:
    if problem.pass_ != "forward" or (axes := windows.tuned_axes(problem)) is None:
        return
    x, y, (rows, columns) = problem.x, problem.y, axes
    cells = rows.span * columns.span
    # Offsets within a plane, and the numbers of outputs and of blocks, have 32 bits.
    reach = (rows.inputs - 1) * x.strides[2] + (columns.inputs - 1) * x.strides[3]
    blocks = y.numel * ceil_div(cells, _BATCH * _MOST_BATCHES)
    if rows.dilation > 1 or columns.dilation > 1 or reach >= 2**32 or blocks >= windows.INT_LIMIT:
        return
    vector = x.vector(1) if x.vector(1) == windows.chunk_elements(x) else 1
    set_up = 250 * THREADS / (min(x.shape[1], 640) if x.run(1) else 1)  # per output
    predicted = windows.seconds(problem, device, y.numel * (cells * (1.5 + 16 / vector) + set_up))
    channels = _Channels(problem, vector, cells)
    variant = channels.variant(device)
    yield Candidate(variant, predicted, lambda: channels.plan(variant, device))


FAMILIES = (
    Family("pool_planes", PoolProblem, (*PLANES.values(), *FINISH.values()), _planes_candidates),
    Family(
        "pool_channels",
        PoolProblem,
        (*CHANNELS.values(), *WIDE_CHANNELS.values(), *FINISH.values()),
        _channels_candidates,
    ),
)
