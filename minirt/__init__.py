"""A JAX-style array runtime for CPUs whose kernels are numba functions."""
