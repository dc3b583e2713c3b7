"""Dense convolution as an implicit GEMM on tensor cores; see csrc/kernels/igemm."""

from gpuconv.plan.families.igemm import conv, wgrad

FAMILIES = (conv.FAMILY, wgrad.FAMILY)
