"""Kernels for CPUs: numba code, run by a team of threads outside the GIL."""
