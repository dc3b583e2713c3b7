"""Every row of the kernel table is run, and is right. On a GPU, `make gpu` does this with cuDNN as well."""

import json

import pytest

from gpuconv.__main__ import main
from gpuconv.layers.case import PRECISIONS
from gpuconv.plan.table import VARIANTS

# The table is cut up, by the ends of its names, only so that test workers can run the parts side by side.
PARTS = {
    "bfloat16": ["bfloat16"],
    "float16": ["float16"],
    "tf32": ["tf32"],
    "float32": ["tf32", "float32"],
    "": PRECISIONS,
}


@pytest.mark.parametrize("part", PARTS)
def test_every_variant_passes_the_check_on_the_emulator(part, tmp_path):
    names = [name for name in VARIANTS if next(filter(name.endswith, PARTS)) == part]
    options = "--emulate", "--jobs", "0", "--cases", "1", "--json", str(tmp_path / "check.json")
    assert main(["check", *options, "--dtype", *PARTS[part], "--variant", *names]) == 0
    statuses = json.loads((tmp_path / "check.json").read_text())["variants"]
    assert {name: statuses.get(name, "no case") for name in names} == dict.fromkeys(names, "passed")
