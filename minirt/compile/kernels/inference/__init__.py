"""Type inference for kernels: numba's, with minirt's rules consulted first."""
