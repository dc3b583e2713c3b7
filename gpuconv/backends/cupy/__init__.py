"""Plans on CuPy arrays, with kernels that NVRTC compiles on first use. Free of torch."""

try:
    import cupy as cupy
except ImportError as error:
    raise ImportError(
        f"this part of gpuconv needs CuPy 14 or newer, which did not import ({error}); "
        "install it with `pip install cupy-cuda13x`, or cupy-cuda12x for an older driver"
    ) from error
