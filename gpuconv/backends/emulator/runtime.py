"""One launch on the emulator: the binding to csrc/emulator."""

import ctypes
import re
import subprocess
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuconv.backends.emulator.compiler import runtime_library
from gpuconv.plan.device import H100, MAX_GRID, MAX_THREADS, Device


class EmulatorError(RuntimeError):
    """A kernel did something that is wrong, or unsafe, on a GPU."""


class Buffer(NamedTuple):
    name: str
    address: int
    size: int
    written: NDArray[np.uint8] | None = None  # a flag per byte, which the launch updates; None for an input


class Counter(NamedTuple):
    """Totals for one access site. `block_load` and `block_store` count each block's distinct sectors instead.

    The row `mma` counts each warp's tensor-core instructions as requests, and their multiply-adds as bytes.
    """

    access: str  # global_load, global_store, copy_load; shared_load, shared_store, copy_store, ldmatrix
    site: str
    requests: int
    bytes: int
    units: int  # 32-byte sectors of global memory, or wavefronts of shared memory
    ideal: int  # wavefronts without bank conflicts
    widest: int  # bytes per lane


_Dim = ctypes.c_uint * 3


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p), ("begin", ctypes.c_void_p), ("size", ctypes.c_size_t), ("written", ctypes.c_void_p),
    )  # fmt: skip


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p), ("arguments", ctypes.c_void_p), ("grid", _Dim), ("block", _Dim),
        ("shared_bytes", ctypes.c_int), ("shared_limit", ctypes.c_int), ("counting", ctypes.c_int),
        ("buffer_count", ctypes.c_int), ("buffers", ctypes.POINTER(_Buffer)),
        ("block_count", ctypes.c_int64), ("blocks", ctypes.POINTER(ctypes.c_int64)),
    )  # fmt: skip


_one_at_a_time = threading.Lock()


@cache
def _runtime() -> ctypes.CDLL:
    runtime = ctypes.CDLL(str(runtime_library()))
    runtime.gpuconv_emulate.restype = runtime.gpuconv_counters.restype = ctypes.c_char_p
    return runtime


@cache
def _entry(library: Path) -> ctypes.c_void_p:
    return ctypes.cast(ctypes.CDLL(str(library)).entry, ctypes.c_void_p)


@cache
def _source_line(library: Path, address: str) -> str:
    command = ["addr2line", "-e", str(library), address]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]


def _locate(text: str, library: Path) -> str:
    return re.sub(r"<code (\w+)>", lambda match: _source_line(library, match[1]), text)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised memory, aligned like a CUDA allocation."""
    memory = np.empty(size + 256, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]


def launch(
    library: Path,
    grid: tuple[int, int, int],
    block: tuple[int, int, int],
    shared_bytes: int,
    arguments: bytes,
    buffers: Sequence[Buffer],
    *,
    device: Device = H100,
    blocks: Sequence[int] | None = None,
    count: bool = False,
) -> list[Counter]:
    """Run the whole grid, or only `blocks`, given as flat indices. With `count`, return the counters."""
    if not all(0 < size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
        raise EmulatorError(f"a grid of {grid} is outside the hardware's limits, {MAX_GRID}")
    if min(block) < 1 or block[0] * block[1] * block[2] > MAX_THREADS or block[2] > 64:
        raise EmulatorError(f"a block of {block} is outside the hardware's limit of {MAX_THREADS} threads")
    table = [
        _Buffer(b.name.encode(), b.address, b.size, None if b.written is None else b.written.ctypes.data)
        for b in buffers
    ]
    parameters = aligned_bytes(len(arguments))
    parameters[:] = np.frombuffer(arguments, np.uint8)
    request = _Launch(
        _entry(library), parameters.ctypes.data, _Dim(*grid), _Dim(*block), shared_bytes, device.shared_per_block,
        count, len(table), (_Buffer * len(table))(*table),
        grid[0] * grid[1] * grid[2] if blocks is None else len(blocks),
        None if blocks is None else (ctypes.c_int64 * len(blocks))(*blocks),
    )  # fmt: skip
    with _one_at_a_time:
        failure = _runtime().gpuconv_emulate(ctypes.byref(request))
        report = _runtime().gpuconv_counters().decode() if count else ""
    if failure:
        raise EmulatorError(_locate(failure.decode(), library))
    rows = (line.split("\t") for line in _locate(report, library).splitlines())
    return [Counter(access, site, *map(int, numbers)) for access, site, *numbers in rows]


def require_written(buffer: Buffer) -> None:
    if buffer.written is not None and not buffer.written.all():
        raise EmulatorError(f"unwritten output: nothing wrote byte {buffer.written.argmin()} of {buffer.name!r}")
