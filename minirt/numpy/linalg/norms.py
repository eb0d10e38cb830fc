"""Norms of vectors and matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.errors import InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import Axes, inexact, real_dtype, some_axes, widened
from minirt.numpy.dispatch import public
from minirt.numpy.linalg.factorizations import svdvals
from minirt.numpy.linalg.lapack import call, doubled, matrices, narrowed
from minirt.numpy.shapes import expand_dims, moveaxis
from minirt.tracing import Tracer

Order = float | str | None


@public("x")
def vector_norm(x: Tracer, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tracer:
    """The `ord`-norm of the elements along `axis`, or of all. Devices exchange partial results."""
    if isinstance(ord, str):
        raise InvalidArgumentError(f"ord={ord!r} is no norm of vectors. Give a number.")
    dtype, x, along = real_dtype(inexact(x).dtype), widened(x), {"axis": axis, "keepdims": keepdims}
    if ord in (None, 2):
        result = tr.elementwise(np.sqrt, reductions.sum(reductions.squared_magnitude(x), **along))
    elif ord == np.inf:
        result = reductions.max(abs(x), initial=0, **along)
    elif ord == -np.inf:
        result = reductions.min(abs(x), **along)
    elif ord in (0, 1):
        result = reductions.sum(abs(x) if ord else x != 0, **along)
    else:
        result = reductions.sum(abs(x) ** float(ord), **along) ** (1 / float(ord))
    return tr.convert(result, dtype)


@public("x")
def matrix_norm(x: Tracer, /, *, keepdims: bool = False, ord: Order = "fro") -> Tracer:
    """A norm of each matrix in the last two axes. Those of `ord` 2, -2 and "nuc" take `svdvals`."""
    some_axes((-2, -1), x.ndim)
    if ord in (None, "fro", "f"):
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = reductions.sum(svdvals(x), -1)
    elif isinstance(ord, str) or ord is None or abs(ord) not in (1, 2, np.inf):
        raise InvalidArgumentError(f"ord is {ord!r}. Use 'fro', 'nuc', or ±1, ±2 or ±inf.")
    else:
        summed = -2 if abs(ord) == 1 else -1
        values = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=summed, ord=1)
        result = reductions.max(values, -1, initial=0) if ord > 0 else reductions.min(values, -1)
    return result[..., None, None] if keepdims else result


@public("x")
def norm(x: Tracer, ord: Order = None, axis: Axes = None, keepdims: bool = False) -> Tracer:
    """`vector_norm` over one axis, or `matrix_norm` over two."""
    axes = some_axes(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise InvalidArgumentError(f"A norm is over one or two axes, not over {axes}.")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result


@public("x")
def cond(x: Tracer, p: Order = None) -> Tracer:
    """The condition number in the norm `p`, from `svdvals` or `inv`. A singular matrix has
    `inf`."""
    x = matrices(x, square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("An empty matrix has no condition number.")
    if p in (None, 2, -2):
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:  # The inverse of a singular matrix is NaNs, of which LAPACK can take no norm.
        (inverse,) = call("inv", [x], (doubled(x).dtype, x.shape[-2:]))
        is_known = inverse == inverse
        ratio = matrix_norm(x, ord=p) * matrix_norm(tr.where(is_known, inverse, 0), ord=p)
        ratio = narrowed(tr.where(reductions.all(is_known, (-2, -1)), ratio, np.nan), x)
    return tr.where((ratio != ratio) & reductions.all(x == x, (-2, -1)), np.inf, ratio)
