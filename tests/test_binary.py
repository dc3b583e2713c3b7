"""The extension as it was built."""

import subprocess
import sys

import pytest
import torch

from gpuconv.backends import extension
from gpuconv.plan.device import RESERVED_SHARED
from gpuconv.plan.table import VARIANTS
from gpuconv.toolchain.sass import resources


def test_the_binary_holds_exactly_the_kernel_table(binary):
    for_hopper = "sm_90a" in extension.module().architectures
    expected = sorted(name for name, variant in VARIANTS.items() if for_hopper or not variant.hopper)
    assert sorted(extension.module().kernels()) == expected
    assert sorted(dict(resources(binary))) == expected


def test_no_kernel_spills_or_has_static_shared_memory(binary):
    usage = resources(binary)
    assert usage
    assert [(name, use) for name, use in usage if use.stack_bytes or use.static_shared_bytes > RESERVED_SHARED] == []


def test_a_kernel_can_be_disassembled_alone(machine_code):
    assert machine_code("general_fprop_float64").count("DFMA") > 0
    assert machine_code("general_fprop_float16").count("FFMA") > 0


def test_the_binary_needs_no_cuda_library_and_only_stable_symbols_of_torch(binary):
    def readelf(option):
        return subprocess.run(["readelf", option, "-W", binary], capture_output=True, text=True, check=True).stdout

    assert [line for line in readelf("--dynamic").splitlines() if "libcu" in line or "libtorch_cuda" in line] == []
    imports = [line.split()[7] for line in readelf("--dyn-syms").splitlines() if " GLOBAL " in line and " UND " in line]
    unversioned = [name for name in imports if "@" not in name and not name.startswith(("Py", "_Py"))]
    assert unversioned
    assert [name for name in unversioned if not name.startswith(("aoti_torch_", "torch_"))] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_extension_imports_and_says_why_it_cannot_run(binary):
    with pytest.raises(RuntimeError, match=r"gpuconv could not query the card: .*(driver|device)"):
        extension.device(0)


def test_a_missing_extension_names_the_command_that_builds_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpuconv._C", None)
    with pytest.raises(RuntimeError, match=r"could not be loaded.*make build"):
        extension.module.__wrapped__()
