"""The contents of constant arrays, which may be as large as any other."""

import numpy as np

_LARGEST_IN_CODE = 16 * 1024


def is_large(array: np.ndarray) -> bool:
    """Whether code refers to it where it lies, instead of holding a copy."""
    return array.nbytes > _LARGEST_IN_CODE


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def is_uniform(array: np.ndarray) -> bool:
    """Whether it has elements, and all have the same bits."""
    content, step = raw_bytes(array), array.itemsize
    for start in range(0, len(content), _LARGEST_IN_CODE):
        part = content[start : start + _LARGEST_IN_CODE + step]
        if not np.array_equal(part[step:], part[:-step]):
            return False
    return array.size > 0
