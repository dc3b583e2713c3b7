"""`python -m gpuconv prototype`, on the GPU if there is one, and else on the emulator."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gpuconv.__main__ import main
from gpuconv.bench.measure import copies
from gpuconv.check import calls, cudnn
from gpuconv.layers.case import Case
from gpuconv.layers.reader import parse_shape
from gpuconv.prototype import cli
from gpuconv.prototype.kernel import Prototype
from gpuconv.prototype.source import Parameter, find_kernel
from tests.clocks import ScriptedClock

EXAMPLE = Path(__file__).parents[1] / "examples" / "tiled_conv.cu"
# The command in the example's header, from its first option on.
EXAMPLE_OPTIONS = shlex.split(
    re.search(r"--shape.*?\n//\n", EXAMPLE.read_text(), re.S)[0].replace("\\\n", "").replace("//", "")
)
GLOBAL_MAX = """\
// __global__ void in_a_comment(int n)
extern "C" __global__ void __launch_bounds__(THREADS) plane_max(long long h, const float* __restrict__ input,
                                                                unsigned w, float *output) {
  __shared__ float partial[THREADS];
  float best = -1e30f;
  for (int i = threadIdx.x; i < h * w; i += THREADS) best = fmaxf(best, input[blockIdx.x * h * w + i]);
  partial[threadIdx.x] = best;
  __syncthreads();
  for (int i = 0; i < THREADS; ++i) best = fmaxf(best, partial[i]);
  if (threadIdx.x == 0) output[blockIdx.x] = best;
}
"""
GLOBAL_MAX_OPTIONS = shlex.split(
    "--shape 'adaptive_max_pool2d n=2 c=3 h=9 kh=1' --grid n*c --block THREADS -D THREADS=64"
)
on_the_emulator = pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulator sees this")


@pytest.fixture
def run(tmp_path, capsys):
    """Runs the command on a source text, and returns its status and all that it printed."""

    def run(source, *options):
        path = tmp_path / "mine.cu"
        path.write_text(source)
        status = main(["prototype", str(path), *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--shape", "conv2d c=3 h=37 w=21 k=5 kh=3 kw=2 sh=2 sw=1 ph=2 dh=2", "conv2d c=1 h=5 kh=5"],
        ["--shape", "conv2d c=2 h=18 k=4 kh=3 bias=1", "--dtype", "float16"],
    ],
)
def test_the_example_passes_with_the_command_in_its_header(run, options):
    status, output = run(EXAMPLE.read_text(), *EXAMPLE_OPTIONS, *options)
    assert status == 0, output
    assert "matches float64" in output
    assert ("µs" in output) == torch.cuda.is_available()
    assert ("cuDNN is not compared" in output) != torch.cuda.is_available()


def test_parameters_bind_by_name_in_any_order_and_width(run):
    status, output = run(GLOBAL_MAX, *GLOBAL_MAX_OPTIONS)
    assert status == 0, output


def test_a_gradient_kernel_gets_the_output_gradient(run):
    source = """extern "C" __global__ void spread(const float* grad_output, float* grad_input, int h, int w) {
      grad_input[blockIdx.x * h * w + threadIdx.x] = grad_output[blockIdx.x] / (h * w);
    }"""
    options = "--shape 'adaptive_avg_pool2d c=3 h=4 kh=1' --pass dgrad --grid c --block h*w"
    status, output = run(source, *shlex.split(options))
    assert status == 0, output


def test_a_wrong_value_is_shown_with_its_index(run):
    status, output = run(GLOBAL_MAX.replace("] = best;\n}", "] = best + (blockIdx.x == 4);\n}"), *GLOBAL_MAX_OPTIONS)
    assert status == 1
    assert "the output at (1, 1, 0, 0) is 4, but float64 gives 3" in output
    assert "µs" not in output


def test_an_output_that_is_never_written_fails(run):
    status, output = run(GLOBAL_MAX, *GLOBAL_MAX_OPTIONS, "--grid", "n * c - 1")
    assert status == 1
    assert re.search("unwritten output|is nan", output)


def test_a_stray_store_fails_the_kernel_and_not_the_command(any_device, tmp_path):
    """In a process of its own, since a fault ends the CUDA context."""
    path = tmp_path / "mine.cu"
    path.write_text(GLOBAL_MAX.replace("output[blockIdx.x]", "output[blockIdx.x + (1LL << 40)]"))
    command = [sys.executable, "-m", "gpuconv", "prototype", str(path), *GLOBAL_MAX_OPTIONS]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "FAILED" in result.stdout) == (1, True), result.stderr


def test_the_check_leaves_cudnn_free_to_tune_the_timed_call(tmp_path):
    """PyTorch's cache of cuDNN plans tells `deterministic` apart, but not `benchmark`."""
    flags = []

    class Watched(Prototype):
        def bind(self, case, operands):
            flags.append(torch.backends.cudnn.deterministic)
            return super().bind(case, operands)

    path = tmp_path / "mine.cu"
    path.write_text(GLOBAL_MAX)
    case = Case(parse_shape("adaptive_max_pool2d c=3 h=9 kh=1"), precision="float32")
    assert cli.check(Watched(path, "n * c", "THREADS", defines={"THREADS": "64"}), case, torch.device("cpu"))
    assert (set(flags), torch.backends.cudnn.deterministic) == ({True}, False)


@on_the_emulator
def test_a_missing_barrier_is_found_at_the_authors_line(run):
    source = EXAMPLE.read_text().replace("__syncthreads();  // Everyone", "// Everyone")
    line = source[: source.index("patch[y * patch_w + x] =")].count("\n") + 1
    status, output = run(source, *EXAMPLE_OPTIONS)
    assert status == 1
    assert re.search(rf"missing barrier.*mine.cu:{line}$", output, re.M)


def test_a_compiler_error_has_the_authors_file_and_line(run):
    status, output = run(GLOBAL_MAX.replace("= -1e30f", "= lowest"), *GLOBAL_MAX_OPTIONS)
    assert status == 2
    assert 'mine.cu(5): error: identifier "lowest" is undefined' in output


def test_an_edit_to_the_authors_header_takes_effect(run, tmp_path):
    source = '#include "bias.h"\n' + GLOBAL_MAX.replace("] = best;\n}", "] = best + kError;\n}")
    for error in (0, 1):
        (tmp_path / "bias.h").write_text(f"constexpr int kError = {error};\n")
        assert run(source, *GLOBAL_MAX_OPTIONS)[0] == error


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ('extern "C" ', "", [], 'declare it `extern "C"`'),
        ("unsigned w", "unsigned width", [], "nothing is passed as `unsigned width`; a number is one of n, c"),
        ("float *output", "float* y", [], "nothing is passed as `float* y`; this case has the pointers input, output"),
        (", float *output", "", [], "add a pointer called output"),
        ("unsigned w", "Sizes& sizes", [], "cannot read the parameter 'Sizes& sizes'"),
        ("__global__", "__device__", [], "declares no kernel"),
        ("// __global__", "__global__", [], "declares in_a_comment, plane_max; choose one with --kernel"),
        ("", "", ["--dtype", "float16"], "`float* input` would get float16"),
        ("", "", ["--pass", "wgrad"], "adaptive_max_pool2d has no wgrad"),
        ("", "", ["--grid", "planes"], "--grid is 'planes': name 'planes' is not defined; it may use ceil_div"),
        ("", "", ["--grid", "n / 2"], "divide with //"),
        ("", "", ["--grid", "n.x"], "--grid is 'n.x': 'int' object has no attribute"),
        ("", "", ["--grid", "1, 65536"], "--grid gives (1, 65536, 1)"),
        ("", "", ["--block", "64, 32"], "a block has from 1 to 1024 threads"),
        ("", "", ["--shared", "2**20"], "--shared gives 1048576 bytes"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(run, old, new, options, message):
    status, output = run(GLOBAL_MAX.replace(old, new), *GLOBAL_MAX_OPTIONS, *options)
    assert status == 2
    assert message in output


def test_a_signature_is_read_through_qualifiers_and_namespaces(tmp_path):
    path = tmp_path / "two.cu"
    path.write_text(
        "__global__ void first() {}\n"
        "void __global__ second(const gpuconv::Half * const input /* NCHW, dense */, const unsigned  int n) {}"
    )
    assert find_kernel(path, "second").parameters == (
        Parameter("input", "Half", True),
        Parameter("n", "unsigned int", False),
    )


def test_the_prototype_is_timed_beside_the_peer_and_our_kernel(device, tmp_path, monkeypatch):
    monkeypatch.setattr(cudnn, "peer", lambda case, operands: cudnn.Peer("peer", calls.pytorch(case, operands)))
    path = tmp_path / "mine.cu"
    path.write_text(GLOBAL_MAX)
    prototype = Prototype(path, "n * c", "THREADS", defines={"THREADS": "64"})
    case = Case(parse_shape("adaptive_max_pool2d c=3 h=9 kh=1"), precision="float32")
    seconds, calls_per_replay = {"yours": 4e-6, "peer": 2e-6, "gpuconv": 1e-6}, copies(case, ScriptedClock.cache_bytes)
    lines = cli.timings(prototype, case, ScriptedClock(lambda name, _: calls_per_replay * seconds[name], device=device))
    rows = [(words[0], words[1], words[-3]) for words in map(str.split, lines)]
    assert rows == [("yours", "4.0", "0.50x"), ("peer", "2.0", "1.00x"), ("gpuconv", "1.0", "2.00x")]
