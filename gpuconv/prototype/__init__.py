"""Trying a kernel of your own, with no rebuild: `python -m gpuconv prototype`."""
