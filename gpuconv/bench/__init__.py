"""Timing gpuconv beside its peers, on a GPU."""
