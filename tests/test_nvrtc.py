"""Kernels through the CuPy backend's own compiler, which needs no GPU."""

import struct

import pytest

from gpuconv.backends.cupy.compiler import compiled
from gpuconv.backends.cupy.kernels import binary_of
from gpuconv.backends.emulator.compiler import CompileError
from gpuconv.plan.table import VARIANTS
from gpuconv.toolchain.sass import disassemble, resources


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_compiles(name):
    """To PTX: NVRTC's front end is what differs from nvcc's, and the rest would take as long as the whole build."""
    assert f".entry {name}(" in compiled(VARIANTS[name].source, "compute_90a").read_text()


@pytest.mark.parametrize("header", sorted({variant.header for variant in VARIANTS.values()}))
def test_each_header_gives_a_whole_cubin_without_spills(header):
    variant = next(variant for variant in VARIANTS.values() if variant.header == header)
    cubin = binary_of(variant, 90 if variant.hopper else 80)
    assert [(name, use.stack_bytes) for name, use in resources(cubin)] == [(variant.name, 0)]
    program_table, section_table, program_size, programs, section_size, sections = struct.unpack_from(
        "<32xQQ6xHHHH", cubin.read_bytes()
    )
    assert cubin.stat().st_size >= max(program_table + program_size * programs, section_table + section_size * sections)


def test_denormals_are_not_flushed():
    source = 'extern "C" __global__ void scale(float* x) { x[0] *= x[1]; }'
    opcodes = [instruction.opcode for instruction in disassemble(compiled(source, "sm_90a"))["scale"].instructions]
    assert "FMUL" in opcodes  # and not FMUL.FTZ


def test_an_edited_header_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCONV_CACHE_DIR", str(tmp_path))
    source = '#include "outer.h"\nextern "C" __global__ void store(int* x) { *x = kValue; }'
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    for value in (12345, 54321):
        (tmp_path / "inner.h").write_text(f"constexpr int kValue = {value};\n")
        ptx = compiled(source, "compute_80", [tmp_path])
        assert str(value) in ptx.read_text()
    written = ptx.stat().st_mtime_ns
    assert compiled(source, "compute_80", [tmp_path]).stat().st_mtime_ns == written


def test_a_header_in_the_current_directory_shadows_none(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "value.h").write_text("constexpr int kValue = 12345;\n")
    (tmp_path / "value.h").write_text("constexpr int kValue = 54321;\n")
    source = '#include "value.h"\nextern "C" __global__ void store(int* x) { *x = kValue; }'
    assert "12345" in compiled(source, "compute_80", [tmp_path / "source"]).read_text()


def test_an_error_carries_the_compilers_message():
    with pytest.raises(CompileError, match=r'kernel.cu\(2\): error: identifier "missing" is undefined'):
        compiled("__global__ void broken() {\n  missing();\n}", "sm_80")
