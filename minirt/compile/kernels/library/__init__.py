"""The functions that kernels get from minirt, where numba's are missing or inexact."""
