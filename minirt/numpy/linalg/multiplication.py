"""The products and diagonals that `linalg` defines otherwise than the main namespace."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minirt.arrays.array import Array
from minirt.errors import InvalidArgumentError
from minirt.numpy import products, selection
from minirt.numpy.arguments import DType, Operand
from minirt.numpy.dispatch import public


@public()
def diagonal(x: Operand, /, *, offset: int = 0) -> Array:
    """The diagonal `offset` of each matrix in the last two axes."""
    return selection.diagonal(x, offset, -2, -1)


@public()
def trace(x: Operand, /, *, offset: int = 0, dtype: DType = None) -> Array:
    """The sum of the diagonal `offset` of each matrix in the last two axes."""
    return selection.trace(x, offset, -2, -1, dtype)


@public()
def outer(x1: Operand, x2: Operand, /) -> Array:
    """The matrix of products of each element of one vector with each of another."""
    if (np.ndim(x1), np.ndim(x2)) != (1, 1):
        raise InvalidArgumentError("linalg.outer takes two vectors. minirt.numpy.outer flattens.")
    return products.outer(x1, x2)


@public()
def multi_dot(arrays: Sequence[Operand]) -> Array:
    """The product of a chain of matrices, in the cheapest order that `einsum` finds."""
    labels = [[index, index + 1] for index in range(len(arrays))]
    labels[0], labels[-1] = labels[0][2 - np.ndim(arrays[0]) :], labels[-1][: np.ndim(arrays[-1])]
    return products.einsum(*(part for pair in zip(arrays, labels, strict=True) for part in pair))


@public()
def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of three along `axis`, which is gathered."""
    return products.cross(x1, x2, axis=axis)
