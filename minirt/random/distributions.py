"""The functions of `minirt.random`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import minirt.numpy as mnp
from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.compile.random import generators
from minirt.errors import ArgumentTypeError, UnimplementedError
from minirt.numpy.arguments import DType, Operand, Place, ShapeLike
from minirt.numpy.dispatch import query
from minirt.random.drawing import default_place, draw, is_in_kernel
from minirt.sharding.named_sharding import NamedSharding
from minirt.tracing import Tracer
from minirt.tracing.trace import current_trace

_UINT32 = np.dtype(np.uint32)
_KINDS = {"u": "an unsigned integer", "iu": "an integer", "f": "a real floating-point"}


def _public(function: Callable[..., Any]) -> Any:
    return query(function, "minirt.random")


def _dtype(given: DType, default: type, kinds: str) -> ir.DType:
    dtype = np.dtype(default if given is None else given)
    if ir.kind(dtype) not in kinds:
        raise ArgumentTypeError(f"This draws {_KINDS[kinds]} dtype, but got {dtype}.")
    return dtype


@_public
def key(seed: Operand, *, device: Place = None) -> Array:
    """The key for an integer of up to 64 bits."""
    if is_in_kernel():
        return np.array(divmod(int(seed) % 2**64, 2**32), _UINT32)  # type: ignore[return-value]
    return _key(seed, default_place(device))


@tr.operation("seed")
def _key(seed: Tracer, device: Place) -> Tracer:
    if seed.ndim or seed.dtype.kind not in "iu":
        raise ArgumentTypeError(f"A seed is one integer, but got {seed.dtype}{list(seed.shape)}.")
    partition, b = tr.partition_for((2,), device), current_trace().builder
    words = generators.stack_words(b, generators.seed_words(b, seed.value))
    return tr.reshard(Tracer(words, partition.whole(0)), partition)


@_public
def split(key: ArrayLike, num: ShapeLike = 2, *, device: Place = None) -> Array:
    """`num` new keys, one in each row."""
    return draw(generators.keys, key, num, _UINT32, (), 0, device)


@_public
def fold_in(key: ArrayLike, data: ArrayLike, *, device: Place = None) -> Array:
    """A new key for each integer `data`, such as a step or `axis_index()`."""
    return draw(generators.keys, key, (), _UINT32, (), data, device)


@_public
def bits(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DType = None,
    *,
    offset: ArrayLike = 0,
    device: Place = None,
) -> Array:
    """Random bits, as uint64s by default. Each device draws its own block."""
    return draw(generators.bits, key, shape, _dtype(dtype, np.uint64, "u"), (), offset, device)


@_public
def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DType = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
    *,
    offset: ArrayLike = 0,
    device: Place = None,
) -> Array:
    """Floats in `[minval, maxval)`, float64s by default. Each device draws its own block."""
    dtype = _dtype(dtype, float, "f")
    return draw(generators.uniform, key, shape, dtype, (minval, maxval), offset, device)


@_public
def normal(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: DType = None,
    *,
    offset: ArrayLike = 0,
    device: Place = None,
) -> Array:
    """Floats from the standard normal distribution. Each device draws its own block."""
    return draw(generators.normal, key, shape, _dtype(dtype, float, "f"), (), offset, device)


@_public
def randint(
    key: ArrayLike,
    shape: ShapeLike,
    minval: ArrayLike,
    maxval: ArrayLike,
    dtype: DType = None,
    *,
    offset: ArrayLike = 0,
    device: Place = None,
) -> Array:
    """Integers in `[minval, maxval)` that `dtype` can hold, or `minval` if there are none."""
    dtype = _dtype(dtype, int, "iu")
    low = _clipped(minval, dtype, 0)
    bounds = low, _namespace(low, maxval).maximum(low, _clipped(maxval, dtype, 1))
    return draw(generators.randint, key, shape, dtype, bounds, offset, device)


def _namespace(*values: Any) -> Any:
    return mnp if any(isinstance(x, mnp.ndarray) for x in values) else np


def _clipped(bound: Any, dtype: ir.DType, less: int) -> Any:
    """The value of `dtype` that is nearest to `bound - less`."""
    limits, xp = np.iinfo(dtype), _namespace(bound)
    if isinstance(bound, int):
        return dtype.type(min(max(bound - less, limits.min), limits.max))
    bound = xp.asarray(bound)
    own = np.iinfo(_dtype(bound.dtype, int, "iu"))
    lowest, highest = max(limits.min, own.min) + less, min(limits.max + less, own.max)
    return (xp.clip(bound, lowest, highest) - less).astype(dtype)


@_public
def bernoulli(
    key: ArrayLike,
    p: ArrayLike = 0.5,
    shape: ShapeLike | None = None,
    *,
    offset: ArrayLike = 0,
    device: Place = None,
) -> Array:
    """True with probability `p`. Each device draws its own block."""
    dtype = np.dtype(np.float32 if getattr(p, "dtype", None) == np.float32 else float)
    shape = np.shape(p) if shape is None else shape
    return draw(generators.bernoulli, key, shape, dtype, (p,), offset, device)


@_public
def permutation(
    key: ArrayLike, x: Operand, axis: int = 0, independent: bool = False, *, device: Place = None
) -> Array:
    """`x` shuffled along `axis`, or `arange(x)` for an integer. `independent` shuffles each line
    along that axis by itself. It sorts random bits, so its order is not JAX's."""
    if is_in_kernel():
        raise UnimplementedError("permutation does not work in a kernel. Sort by bits there.")
    x = mnp.asarray(x, device=device) if np.ndim(x) else mnp.arange(x.__index__(), device=device)
    return _permutation(key, x, np.lib.array_utils.normalize_axis_index(axis, x.ndim), independent)


@tr.operation("key", "x")
def _permutation(key: Tracer, x: Tracer, axis: int, independent: bool) -> Tracer:
    # With 64 bits to sort by, a billion elements have one tie in about 40 draws.
    partition = x.partition if independent else x.partition.select([axis])
    ranks = bits(key, partition.shape, device=NamedSharding.of(partition))
    if independent:
        return tr.take_along_axis(x, mnp.argsort(ranks, axis=axis, stable=True), axis)
    return tr.take(x, mnp.argsort(ranks, stable=True), axis)
