"""`minirt.random` inside a compiled kernel. `random/generators.py` has the same steps in the IR."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload, register_jitable
from numba.np.numpy_support import as_dtype

from minirt.core.random_constants import KEY_PARITY, QUANTILES, ROTATIONS

Function = Callable[..., Any]
_inlined = register_jitable(forceinline=True, error_model="numpy")  # so that the loops vectorise
u32, u64 = np.uint32, np.uint64
_EVEN, _ODD = ROTATIONS


@intrinsic
def _fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    return x(x, x, x), lambda context, builder, signature, operands: builder.fma(*operands)


@_inlined
def _round(x: Any, y: Any, distance: int) -> Any:
    x = u32(x + y)
    return x, u32(u32(y << u32(distance) | y >> u32(32 - distance)) ^ x)


@_inlined
def _rounds(x: Any, y: Any, distances: Any, first: Any, second: Any, step: int) -> Any:
    x, y = _round(x, y, distances[0])
    x, y = _round(x, y, distances[1])
    x, y = _round(x, y, distances[2])
    x, y = _round(x, y, distances[3])
    return u32(x + first), u32(y + second + u32(step))


@_inlined
def _threefry(key: Any, index: Any) -> Any:
    a, b = key
    c = u32(a ^ b ^ u32(KEY_PARITY))
    x, y = _rounds(u32((index >> u64(32)) + a), u32(index + b), _EVEN, b, c, 1)
    x, y = _rounds(x, y, _ODD, c, a, 2)
    x, y = _rounds(x, y, _EVEN, a, b, 3)
    x, y = _rounds(x, y, _ODD, b, c, 4)
    return _rounds(x, y, _EVEN, c, a, 5)


@_inlined
def _bits32(key: Any, index: Any) -> Any:
    x, y = _threefry(key, index)
    return u32(x ^ y)


@_inlined
def _bits64(key: Any, index: Any) -> Any:
    x, y = _threefry(key, index)
    return u64(x) << u64(32) | u64(y)


@_inlined
def _unit32(key: Any, index: Any) -> Any:
    return u32(_bits32(key, index) >> u32(9) | u32(0x3F800000)).view(np.float32) - np.float32(1)


@_inlined
def _unit64(key: Any, index: Any) -> Any:
    return u64(_bits64(key, index) >> u64(12) | u64(0x3FF << 52)).view(np.float64) - 1.0


@_inlined
def _high_product(x: Any, y: Any) -> Any:
    half = u64(32)
    x1, x0, y1, y0 = x >> half, u64(u32(x)), y >> half, u64(u32(y))
    middle = x1 * y0 + (x0 * y0 >> half)
    return x1 * y1 + (middle >> half) + (x0 * y1 + u64(u32(middle)) >> half)


@_inlined
def _words(key: Any) -> Any:
    if len(key) != 2:
        raise TypeError("A key is two uint32s. Use minirt.random.key(seed).")
    return key[0], key[1]


def _check_key(key: types.Type) -> None:
    if not isinstance(key, types.Array) or (key.ndim, key.dtype) != (1, types.uint32):
        raise TypingError(f"A key is two uint32s, but this is {key}. Use minirt.random.key(seed).")


def _is_left_out(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def _scalar_type(given: Any, default: type, kinds: str) -> Any:
    dtype = np.dtype(default) if _is_left_out(given) else as_dtype(given.dtype)
    if dtype.kind not in kinds:
        raise TypingError(f"This function of minirt.random cannot draw {dtype}.")
    return dtype.type


def _drawer(key: types.Type, shape: Any, kind: Any, element: Function) -> Function:
    """A scalar or an array of `element(key's words, index, parameters)`."""
    _check_key(key)
    element = _inlined(element)

    def one(key: Any, shape: Any, offset: Any, parameters: Any) -> Any:
        return kind(element(_words(key), u64(offset), parameters))

    def many(key: Any, shape: Any, offset: Any, parameters: Any) -> Any:
        out = np.empty(shape, kind)
        words, flat = _words(key), out.reshape(out.size)
        for index in range(flat.size):
            flat[index] = element(words, u64(offset) + u64(index), parameters)
        return out

    is_scalar = _is_left_out(shape) or (
        isinstance(shape, tuple | types.BaseTuple) and not len(shape)
    )
    return register_jitable(one if is_scalar else many)


# numba wants each of these and the function that it returns to have the same, plain signature.


def _key(seed):  # type: ignore[no-untyped-def]
    if not isinstance(seed, types.Integer):
        raise TypingError(f"A seed is one integer, but got {seed}.")
    unsigned = np.dtype(f"u{seed.bitwidth // 8}").type
    return lambda seed: np.array((u32(u64(unsigned(seed)) >> u64(32)), u32(unsigned(seed))))


def _split(key, num=2):  # type: ignore[no-untyped-def]
    def split(key, num=2):  # type: ignore[no-untyped-def]
        keys = np.empty((num, 2), u32)
        for index in range(num):
            keys[index, 0], keys[index, 1] = _threefry(_words(key), u64(index))
        return keys

    _check_key(key)
    return split


def _fold_in(key, data):  # type: ignore[no-untyped-def]
    _check_key(key)
    return lambda key, data: np.array(_threefry(_words(key), u64(data)))


def _bits(key, shape=(), dtype=None, offset=0):  # type: ignore[no-untyped-def]
    kind = _scalar_type(dtype, u64, "u")
    bits = _bits64 if kind is u64 else _bits32
    draw = _drawer(key, shape, kind, lambda words, index, _: bits(words, index))
    return lambda key, shape=(), dtype=None, offset=0: draw(key, shape, offset, 0)


def _uniform(key, shape=(), dtype=None, minval=0.0, maxval=1.0, offset=0):  # type: ignore[no-untyped-def]
    kind = _scalar_type(dtype, float, "f")
    unit = _unit64 if kind is np.float64 else _unit32

    def element(words: Any, index: Any, bounds: Any) -> Any:
        low, high = bounds
        return max(_fma(unit(words, index), high - low, low), low)

    draw = _drawer(key, shape, kind, element)
    return lambda key, shape=(), dtype=None, minval=0.0, maxval=1.0, offset=0: draw(
        key, shape, offset, (kind(minval), kind(maxval))
    )


def _normal(key, shape=(), dtype=None, offset=0):  # type: ignore[no-untyped-def]
    kind = _scalar_type(dtype, float, "f")
    unit, quantile = _unit64 if kind is np.float64 else _unit32, QUANTILES[kind().itemsize]
    boundary, tail_origin = kind(quantile.boundary), kind(quantile.tail_origin)
    centre, tail = np.array(quantile.centre, kind), np.array(quantile.tail, kind)
    one, two, above_minus_one = kind(1), kind(2), kind(np.finfo(kind).epsneg - 1)

    def element(words: Any, index: Any, _: Any) -> Any:
        u = unit(words, index) * two + above_minus_one
        w = -np.log((u + one) * (one - u))
        t = w - boundary / two if w < boundary else np.sqrt(w) - tail_origin
        total = kind(0)
        for term in range(len(centre)):
            total = _fma(total, t, centre[term] if w < boundary else tail[term])
        return total * u

    draw = _drawer(key, shape, kind, element)
    return lambda key, shape=(), dtype=None, offset=0: draw(key, shape, offset, 0)


def _clipper(bound: types.Type, kind: Any, less: int) -> Function:
    if not isinstance(bound, types.Integer):
        raise TypingError(f"In a kernel, the bounds of randint are integers, but one is {bound}.")
    own = as_dtype(types.unliteral(bound)).type
    lowest = own(max(np.iinfo(kind).min, np.iinfo(own).min) + less)
    highest = own(min(np.iinfo(kind).max + less, np.iinfo(own).max))
    return _inlined(lambda x: kind(min(max(own(x), lowest), highest) - own(less)))


def _randint(key, shape, minval, maxval, dtype=None, offset=0):  # type: ignore[no-untyped-def]
    kind = _scalar_type(dtype, int, "iu")
    first, last = _clipper(minval, kind, 0), _clipper(maxval, kind, 1)

    def element(words: Any, index: Any, bounds: Any) -> Any:
        low = u64(bounds[0])
        span, upper = u64(max(bounds)) - low + u64(1), _bits64(words, index)
        fraction = upper * span
        carry = fraction + _high_product(_bits64(words, ~index), span) < fraction
        return kind(low + (_high_product(upper, span) + u64(carry) if span else upper))

    draw = _drawer(key, shape, kind, element)
    return lambda key, shape, minval, maxval, dtype=None, offset=0: draw(
        key, shape, offset, (first(minval), last(maxval))
    )


def _bernoulli(key, p=0.5, shape=None, offset=0):  # type: ignore[no-untyped-def]
    unit = _unit32 if p == types.float32 else _unit64
    draw = _drawer(key, shape, np.bool_, lambda words, index, p: unit(words, index) < p)
    return lambda key, p=0.5, shape=None, offset=0: draw(key, shape, offset, p)


_OVERLOADS: tuple[Function, ...] = (
    _key,
    _split,
    _fold_in,
    _bits,
    _uniform,
    _normal,
    _randint,
    _bernoulli,
)


def register(*functions: Function) -> None:
    """Let kernels call these functions of `minirt.random`, which lies above the compiler."""
    by_name = {implementation.__name__: implementation for implementation in _OVERLOADS}
    for function in functions:
        overload(function)(by_name[f"_{function.__name__}"])
