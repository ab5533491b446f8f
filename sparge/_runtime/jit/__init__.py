"""Compiling kernels at first use, through a cache on disk."""
