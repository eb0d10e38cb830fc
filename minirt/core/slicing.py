"""JAX's slice at a computed start, written once for NumPy, kernels and traces."""

import numpy as np


def dynamic_slice_in_dim(
    operand: np.ndarray, start_index: int, slice_size: int, axis: int = 0
) -> np.ndarray:
    """`slice_size` elements along `axis`. A window that would stick out is moved into the array."""
    length = operand.shape[axis]
    if not 0 <= slice_size <= length:
        raise ValueError("slice_size must be between 0 and the length of the axis")
    # Adding to a uint64 gives a float in NumPy, and may wrap in numba. So a start past the end
    # becomes `length` first, and the indices are converted last. The shift refuses a float start.
    is_past = start_index > length
    start = (start_index >> 0) * (start_index <= length) + length * (is_past | (start_index < 0))
    start = np.minimum(np.maximum(start, 0), length - slice_size)
    return np.take(operand, (start + np.arange(slice_size)).astype(np.int64), axis)
