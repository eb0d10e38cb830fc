"""Matrix and tensor products. Where a summed dimension is sharded, devices add their parts."""

from __future__ import annotations

import collections
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy.arguments import DType, Operand, Out, one_axis, some_axes, store
from minirt.numpy.dispatch import public
from minirt.numpy.elementwise import conjugate
from minirt.numpy.selection import diagonal
from minirt.numpy.shapes import moveaxis, ravel, squeeze, with_rank
from minirt.tracing import Tracer

__all__ = [
    "cross", "dot", "einsum", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot",
    "vecdot", "vecmat",
]  # fmt: skip

Term = tuple[Tracer, str]
"""An operand of `einsum`, and a letter for each of its dimensions."""


def _misfit(a: Tracer, b: Tracer) -> InvalidArgumentError:
    return InvalidArgumentError(f"Operands of shapes {a.shape} and {b.shape} cannot be multiplied.")


def _scaled(a: Tracer, b: Tracer) -> Tracer:
    """`a * b`, except that a Python number is not weak, as it is not in NumPy's products."""
    return tr.convert(a, a.dtype) * tr.convert(b, b.dtype)


@public("x1", "x2")
def matmul(x1: Tracer, x2: Tracer, /, out: Out = None, *, dtype: DType = None) -> Tracer:
    """The product of matrices, vectors or stacks of matrices: `x1 @ x2`. Where the summed axis is
    sharded, devices add partial products. Two large sharded matrices give a sharded one."""
    if not (x1.ndim and x2.ndim):
        raise InvalidArgumentError("@ needs operands with dimensions. Use * for a scalar.")
    if dtype is not None:
        x1, x2 = tr.convert(x1, dtype), tr.convert(x2, dtype)
    if x2.ndim <= 2 or x1.ndim == 1:
        return tr.dot_general(x1, x2, ([x1.ndim - 1], [max(x2.ndim - 2, 0)]))
    if x1.shape[-1] != x2.shape[-2]:
        raise _misfit(x1, x2)
    return _einsum("...ij,...jk->...ik", [x1, x2], None, None)


@public("a", "b")
def dot(a: Tracer, b: Tracer, out: Out = None) -> Tracer:
    """The sum of products over the last axis of `a` and the last but one of `b`, as by
    `tensordot`."""
    if not (a.ndim and b.ndim):
        return _scaled(a, b)
    return tr.dot_general(a, b, ([a.ndim - 1], [max(b.ndim - 2, 0)]))


@public("a", "b")
def inner(a: Tracer, b: Tracer, /) -> Tracer:
    """The sum of products over the last axes, as by `tensordot`."""
    if not (a.ndim and b.ndim):
        return _scaled(a, b)
    return tr.dot_general(a, b, ([a.ndim - 1], [b.ndim - 1]))


@public("a", "b")
def vdot(a: Tracer, b: Tracer, /) -> Tracer:
    """The sum of `conj(a) * b` over all elements. Devices add partial sums."""
    if a.shape != b.shape:
        a, b = ravel(a), ravel(b)
    return tr.dot_general(conjugate(a), b, (range(a.ndim), range(b.ndim)))


@public("a", "b")
def outer(a: Tracer, b: Tracer, out: Out = None) -> Tracer:
    """The matrix of products of each element of `a` with each of `b`."""
    return ravel(a)[:, None] * ravel(b)


@public("x1", "x2")
def tensordot(x1: Tracer, x2: Tracer, /, axes: Any = 2) -> Tracer:
    """The sum of products over pairs of axes. Where those are sharded, devices add partial
    products."""
    first, second = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    return tr.dot_general(x1, x2, (some_axes(first, x1.ndim), some_axes(second, x2.ndim)))


@public("x1", "x2")
def vecdot(x1: Tracer, x2: Tracer, /, out: Out = None, *, axis: int = -1) -> Tracer:
    """The sum of `conj(x1) * x2` along `axis`. If that is sharded, devices add partial sums."""
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise _misfit(x1, x2)
    terms = conjugate(a) * b
    return tr.reduce(terms, "sum", [terms.ndim - 1])


@public("x1", "x2")
def matvec(x1: Tracer, x2: Tracer, /) -> Tracer:
    """`matmul` of a stack of matrices with a stack of vectors."""
    return matmul(x1, x2[..., None])[..., 0]


@public("x1", "x2")
def vecmat(x1: Tracer, x2: Tracer, /) -> Tracer:
    """`matmul` of a stack of vectors, conjugated, with a stack of matrices."""
    return matmul(conjugate(x1)[..., None, :], x2)[..., 0, :]


@public("a", "b")
def kron(a: Tracer, b: Tracer) -> Tracer:
    """The Kronecker product: a copy of `b` for each element of `a`, scaled by it."""
    a, b = with_rank(a, b.ndim), with_rank(b, a.ndim)
    pairs = a[(slice(None), None) * a.ndim] * b[(None, slice(None)) * b.ndim]
    return tr.reshape(pairs, tuple(map(math.prod, zip(a.shape, b.shape, strict=True))))


@public("x1", "x2")
def cross(x1: Tracer, x2: Tracer, /, *, axis: int = -1) -> Tracer:
    """The cross product of vectors of three along `axis`, which is gathered."""
    a, b = (tr.replicate(moveaxis(x, axis, -1), [x.ndim - 1]) for x in (x1, x2))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise InvalidArgumentError(f"cross needs vectors of 3, not {x1.shape} and {x2.shape}.")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    stacked = tr.concatenate([part[..., None] for part in parts], parts[0].ndim)
    return moveaxis(stacked, -1, one_axis(axis, stacked.ndim))


@public()
def einsum(*operands: Operand, out: Out = None, dtype: DType = None, optimize: Any = True) -> Array:
    """Sums of products in Einstein's notation, each as by `tensordot`. Unlike in NumPy, their order
    is always optimised, unless `optimize` is an explicit path."""
    if isinstance(operands[0], str):
        subscripts, arrays = operands[0], operands[1:]
    else:
        pairs = len(operands) // 2
        subscripts = ",".join(map(_spelled, operands[1::2]))
        subscripts += "".join("->" + _spelled(result) for result in operands[2 * pairs :])
        arrays = operands[: 2 * pairs : 2]
    path = optimize if isinstance(optimize, list) else None
    return store(out, _einsum(subscripts, arrays, dtype, path))


def _spelled(labels: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    if not all(label is ... or 0 <= label < len(letters) for label in labels):
        raise InvalidArgumentError(f"The labels {labels} must be from 0 to {len(letters) - 1}.")
    return "".join("..." if label is ... else letters[label] for label in labels)


def _parsed(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with no ellipsis or implicit result left."""
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms, spare = given.split(","), [c for c in string.ascii_letters if c not in subscripts]
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    dots = "".join(spare[: max(hidden)])
    if not arrow:
        counts = collections.Counter(filter(str.isalpha, given))
        result = "..." + "".join(sorted(c for c in counts if counts[c] == 1))
    terms = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", dots)


@tr.operation("*arrays")
def _einsum(subscripts: str, arrays: list[Tracer], dtype: DType, path: list[Any] | None) -> Tracer:
    # NumPy checks the subscripts against the ranks, and plans from the shapes.
    np.einsum(subscripts, *(np.empty((1,) * x.ndim) for x in arrays))
    letters, result = _parsed(subscripts, [x.ndim for x in arrays])
    lengths: dict[str, int] = {}
    for x, own in zip(arrays, letters, strict=True):
        for letter, n in zip(own, x.shape, strict=True):
            (lengths[letter],) = np.broadcast_shapes(lengths.get(letter, 1), n)
    if path is None and len(arrays) > 2:
        models = (np.broadcast_to(0.0, x.shape) for x in arrays)
        path = np.einsum_path(subscripts, *models, optimize="greedy")[0]
    if dtype is None:
        dtype = tr.result_type(*(x.dtype for x in arrays))
    elif unsafe := [x.dtype for x in arrays if not np.can_cast(x.dtype, dtype)]:
        raise ArgumentTypeError(
            f"einsum cannot safely convert {unsafe[0]} to {np.dtype(dtype)}. Use astype first."
        )
    terms = [
        _simplified(tr.convert(x, dtype), own, lengths)
        for x, own in zip(arrays, letters, strict=True)
    ]
    for step in path[1:] if path else [range(len(terms))]:
        group = [terms[index] for index in sorted(step)]
        terms = [term for index, term in enumerate(terms) if index not in step]
        product = group.pop(0)
        while group:
            other = group.pop(0)
            product = _product(product, other, result + "".join(t for _, t in terms + group))
        terms.append(product)
    x, own = _summed(terms[0], result)
    return tr.transpose(x, tuple(map(own.index, result)))


def _simplified(x: Tracer, letters: str, lengths: dict[str, int]) -> Term:
    """Without repeated letters, and without dimensions that are only broadcast."""
    while repeated := [c for c in letters if letters.count(c) > 1]:
        first, last = letters.index(repeated[0]), letters.rindex(repeated[0])
        if x.shape[first] != x.shape[last]:
            raise InvalidArgumentError(f"{letters!r} needs a square diagonal, not {x.shape}.")
        x = diagonal(x, 0, first, last)
        letters = letters[:first] + letters[first + 1 : last] + letters[last + 1 :] + repeated[0]
    stretched = [dim for dim, c in enumerate(letters) if x.shape[dim] != lengths[c]]
    return squeeze(x, stretched), "".join(c for d, c in enumerate(letters) if d not in stretched)


def _summed(term: Term, needed: str) -> Term:
    x, letters = term
    unneeded = [dim for dim, c in enumerate(letters) if c not in needed]
    return tr.reduce(x, "sum", unneeded), "".join(c for c in letters if c in needed)


def _product(left: Term, right: Term, needed: str) -> Term:
    (a, of_a), (b, of_b) = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    batch = [c for c in of_a if c in of_b and c in needed]
    summed = [c for c in of_a if c in of_b and c not in needed]
    free = [c for c in of_a + of_b if c not in batch + summed]

    def dims(letters: list[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(map(of_a.index, letters)), tuple(map(of_b.index, letters))

    return tr.dot_general(a, b, dims(summed), dims(batch)), "".join(batch + free)
