"""The pooling kernels; docs/pooling.md says which takes what."""

from gpuconv.plan.families.pool import general

FAMILIES = (general.FAMILY,)
