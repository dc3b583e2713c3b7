"""Compiling and inspecting kernels. Free of torch."""
