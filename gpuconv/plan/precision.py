"""The four ways in which tensor cores multiply; see kernels/common/tensor_math.cuh."""

from gpuconv.shapes.conv import ConvProblem

# name -> its TensorMath
MATHS = {
    "float16": "TensorMath<Half>",
    "bfloat16": "TensorMath<BFloat16>",
    "tf32": "TensorMath<float>",
    "float32": "TensorMath<float, true>",
}


def precision(problem: ConvProblem) -> str:
    """A key of MATHS, or float64."""
    return "tf32" if problem.tf32 and problem.dtype == "float32" else problem.dtype
