"""Comparing the kernels with float64 and with cuDNN, on a GPU or on the emulator."""
