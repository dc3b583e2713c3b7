"""One module, or package, per kind of kernel. Each lists its rows of the kernel table in `FAMILIES`."""
