"""Every row of the kernel table is run, and is right. On a GPU, `make gpu` does this with cuDNN as well."""

import json

import pytest

from gpuconv.__main__ import main
from gpuconv.plan.table import VARIANTS

PRECISIONS = ("bfloat16", "float16", "tf32", "float32")


def share(name):
    """The table is cut up only so that test workers can run the parts side by side."""
    return next((precision for precision in PRECISIONS if name.endswith(precision)), "other")


@pytest.mark.parametrize("part", sorted(set(map(share, VARIANTS))))
def test_every_variant_passes_the_check_on_the_emulator(part, tmp_path):
    names, results = [name for name in VARIANTS if share(name) == part], tmp_path / "check.json"
    assert main(["check", "--emulate", "--jobs", "0", "--cases", "1", "--json", str(results), "--variant", *names]) == 0
    statuses = json.loads(results.read_text())["variants"]
    assert {name: statuses[name] for name in names} == dict.fromkeys(names, "passed")
