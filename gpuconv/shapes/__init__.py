"""Argument rules and output sizes. Each op has one function here, from views and options to a problem.

Eager calls, fake tensors and CuPy all use that function, so it is free of torch and works on symbolic sizes.
"""
