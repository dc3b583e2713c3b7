"""The pooling kernels; docs/pooling.md says which takes what."""

from gpuconv.plan.families.pool import general, reduce, separable, slide, spread

FAMILIES = (*slide.FAMILIES, *separable.FAMILIES, *reduce.FAMILIES, spread.FAMILY, general.FAMILY)
