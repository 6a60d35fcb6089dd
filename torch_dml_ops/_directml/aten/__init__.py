"""The kernels that serve patch()."""
