"""The emulator never runs the inline PTX, and could share a misreading with the kernels. CuTe is the second opinion."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from gpuconv.backends.emulator.compiler import EMULATOR
from gpuconv.plan.structs import KERNELS
from gpuconv.toolchain.nvcc import FLAGS, find_tool
from gpuconv.toolchain.sass import disassemble

SOURCES = Path(__file__).parent / "cute"


@pytest.fixture(scope="module")
def cute():
    specification = importlib.util.find_spec("cutlass_library")
    if specification is None:
        pytest.skip("needs the headers of nvidia-cutlass; run `make setup`")
    return Path(specification.origin).parent / "source" / "include"


def test_fragment_layouts_and_descriptors_agree_with_cute(cute, tmp_path):
    program = tmp_path / "layouts"
    # Through nvcc, which knows where CUDA's headers are; a .cpp file goes straight to the host compiler.
    includes = [f"-I{folder}" for folder in (cute, EMULATOR, KERNELS)]
    command = [find_tool("nvcc"), "-std=c++17", "-w", *includes, "-c", SOURCES / "layouts.cpp", "-o", f"{program}.o"]
    subprocess.run(command, check=True)
    subprocess.run(["g++", f"{program}.o", "-o", program], check=True)
    *differences, summary = subprocess.run([program], capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line for line in differences if ", CuTe " in line][:5] == []
    assert int(summary.removeprefix("compared ")) > 40_000


def test_our_wrappers_compile_to_the_instructions_of_cute(cute, tmp_path):
    cubin = tmp_path / "instructions.cubin"
    options = ["-w", f"-I{cute}", "--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a", "-cubin"]
    subprocess.run([find_tool("nvcc"), *FLAGS, *options, SOURCES / "instructions.cu", "-o", cubin], check=True)
    kernels = disassemble(cubin)
    names = [name.removeprefix("ours_") for name in kernels if name.startswith("ours_")]
    assert len(names) == 12
    for name in names:
        ours, theirs = kernels[f"ours_{name}"].instructions, kernels[f"theirs_{name}"].instructions
        if name in ("tma", "barrier"):  # CUTLASS adds assertions, a cache hint and a sleep, so only these can match.
            kinds = "UTMA", "SYNCS", "FENCE", "ARRIVES"
            assert set() < {i.opcode for i in ours if i.opcode.startswith(kinds)} <= {i.opcode for i in theirs}, name
        else:
            # CuTe's cp.async also asks L2 to prefetch.
            assert ours == [i._replace(opcode=i.opcode.replace(".LTC128B", "")) for i in theirs], name
