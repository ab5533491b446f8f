"""Compiling, caching and launching kernels. Knows nothing of attention."""
