"""JAX's slice at a computed start, written once for NumPy, kernels and traces."""

import numpy as np


def dynamic_slice_in_dim(
    operand: np.ndarray, start_index: int, slice_size: int, axis: int = 0
) -> np.ndarray:
    """`slice_size` elements along `axis`. A window that would stick out is moved into the array."""
    length = operand.shape[axis]
    if not 0 <= slice_size <= length:
        raise ValueError("slice_size must be between 0 and the length of the axis")
    start = start_index + length * (start_index < 0)
    start = np.minimum(np.maximum(start, 0), length - slice_size)
    return np.take(operand, start + np.arange(slice_size), axis)
