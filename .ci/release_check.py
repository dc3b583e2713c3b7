"""Install every kind of distribution of the last commit outside the checkout, and run `gpuconv check` on each.

It needs the network, about 30 GB of disk, and micromamba for CUDA 12.8.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TORCH, OLDEST_CUDA = "2.11", "12.8"
# Runs in the installed package, with the expected CUDA version as its argument.
INSPECT = """
import sys, torch, gpuconv
from pathlib import Path
from gpuconv.backends import extension
from gpuconv.plan.table import VARIANTS

module = extension.module()
print("torch", torch.__version__, "CUDA", module.cuda_version, module.architectures, len(module.kernels()), "kernels")
assert Path(gpuconv.__file__).is_relative_to(sys.prefix) and Path(gpuconv.__file__).with_name("py.typed").exists()
assert {name for name, variant in VARIANTS.items() if not variant.hopper} <= set(module.kernels())
assert str(module.cuda_version).startswith(sys.argv[1])
"""


class Release:
    """The distributions and environments in one folder, each made when it is first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self, *command: str | Path, **variables: str) -> None:
        print("+", *(str(word).strip().split("\n")[0] for word in command), flush=True)
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CUDA_HOME")}
        subprocess.run(
            command, check=True, cwd=self.folder, env={"TORCH_CUDA_ARCH_LIST": "9.0", **inherited, **variables}
        )

    def install(self, python: Path, *arguments: str | Path, **variables: str) -> None:
        self.run(python, "-m", "pip", "install", "--quiet", *arguments, **variables)

    def environment(self, name: str, *requirements: str) -> Path:
        python = self.folder / name / "bin" / "python"
        self.run(sys.executable, "-m", "venv", self.folder / name)
        if requirements:
            self.install(python, *requirements)
        return python

    @cached_property
    def distributions(self) -> Path:
        """`build` makes the wheel from the sdist, so a file that the sdist lacks shows in both."""
        with tempfile.TemporaryDirectory(dir=self.folder) as clone:
            self.run("git", "clone", "--quiet", ROOT, clone)
            self.run("rm", "-rf", "dist")
            self.run(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", clone)
        return self.folder / "dist"

    def source(self, kind: str) -> str | Path:
        if kind == "git":
            return f"git+{ROOT.as_uri()}"
        return next(self.distributions.glob("*-abi3-*.whl" if kind == "wheel" else "*.tar.gz"))

    @cached_property
    def bare(self) -> Path:
        """Only what the package itself asks for gets here."""
        return self.environment("bare")

    @cached_property
    def with_tools(self) -> Path:
        """The build's requirements, and the oldest supported PyTorch."""
        requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
        return self.environment("tools", f"torch=={OLDEST_TORCH}.*", *requirements)

    def check(self, python: Path, source: str | Path, *options: str, cuda: str = "13", **variables: str) -> None:
        self.run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "gpuconv")
        self.install(python, *options, source, **variables)
        self.run(python, "-c", INSPECT, cuda)
        self.run(python, "-m", "gpuconv", "check")


def isolated(kind: str, release: Release) -> None:
    release.check(release.bare, release.source(kind))


def not_isolated(kind: str, release: Release) -> None:
    release.check(release.with_tools, release.source(kind), "--no-build-isolation")


def oldest_cuda(release: Release) -> None:
    toolkit = release.folder / "cuda"
    release.run(
        "micromamba", "create", "--quiet", "--yes", "--prefix", toolkit, "--override-channels", "--channel",
        "conda-forge", f"cuda-nvcc={OLDEST_CUDA}",
    )  # fmt: skip
    version = OLDEST_CUDA.replace(".", "0")
    release.check(
        release.with_tools, release.source("sdist"), "--no-build-isolation", cuda=version, CUDA_HOME=str(toolkit)
    )


STEPS: dict[str, Callable[[Release], None]] = {
    "wheel": partial(isolated, "wheel"),
    "wheel-oldest-torch": partial(not_isolated, "wheel"),
    "sdist": partial(isolated, "sdist"),
    "sdist-not-isolated": partial(not_isolated, "sdist"),
    "git": partial(isolated, "git"),
    "git-not-isolated": partial(not_isolated, "git"),
    "oldest-cuda": oldest_cuda,
}


def attempt(step: str, release: Release) -> tuple[bool, float]:
    start = time.monotonic()
    try:
        STEPS[step](release)
    except (subprocess.CalledProcessError, OSError) as error:
        print(f"{step}: {error}", flush=True)
        return False, time.monotonic() - start
    return True, time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--folder", type=Path, help="keep the environments here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        release = Release((options.folder or Path(temporary)).resolve())
        release.folder.mkdir(parents=True, exist_ok=True)
        results = {step: attempt(step, release) for step in options.only}
    for step, (passed, seconds) in results.items():
        print(f"{step:20} {'passed' if passed else 'FAILED'} {seconds:6.0f} s")
    return 0 if all(passed for passed, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
