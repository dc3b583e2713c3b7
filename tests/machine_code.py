"""Fixtures for looking inside the built extension, which needs no GPU. `make test` builds it first."""

import importlib.util
from functools import cache
from pathlib import Path

import pytest

from gpuconv.toolchain.sass import disassemble


@pytest.fixture(scope="session")
def binary():
    specification = importlib.util.find_spec("gpuconv._C")
    if specification is None:
        pytest.skip("the extension is not built; run `make build`")
    return Path(specification.origin)


@pytest.fixture(scope="session")
def machine_code(binary):
    """A function from a variant's name to its `MachineCode`, for the newest architecture in the binary."""
    return cache(lambda name: disassemble(binary, name)[name])
