"""`np.fft`, through NumPy's own compiled loops, which need no GIL."""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import cgutils
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.library.arrays import around, checked_axis
from minirt.compile.kernels.library.emitted import (
    CallSite,
    Emitted,
    Rule,
    Typing,
    constant,
    forward,
    packed,
    rule_for,
)
from minirt.compile.kernels.library.loops import BYTES, INDEX, Strided
from minirt.compile.kernels.runtime_calls.arguments import Argument, CallTypeError
from minirt.core.numpy_internals import FFT_LOOPS

_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of the length that a forward transform is divided by."""


def _run_loop(name: str, rows: np.ndarray, factor: float, out: np.ndarray) -> None:
    raise TypeError("_run_loop exists in compiled code only")


@rule_for(_run_loop)
def _loop(
    typing: Typing, name: Argument, rows: Argument, factor: Argument, out: Argument
) -> Emitted:
    from minirt.compile.llvm.ufunc_loops import call_info_symbol, run_loop

    dtypes = [as_dtype(each.kind.dtype) for each in (rows, out)]
    real = np.finfo(dtypes[0]).dtype
    symbol = call_info_symbol(f"{FFT_LOOPS}.{name.constant()}", dtypes[0], real, dtypes[1])

    def emit(code: CallSite) -> ir.Value:
        builder = code.builder

        def table(values: list[ir.Value]) -> ir.Value:
            array = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values))
            return builder.bitcast(array, BYTES)

        source, target = (Strided.of(code, each.kind, code.value(each)) for each in (rows, out))
        scale = table([code.value(factor, from_dtype(real))])
        steps = [
            source.strides[0],
            INDEX(0),
            target.strides[0],
            source.strides[1],
            target.strides[1],
        ]
        arrays = [source.data, scale, target.data], [*source.shape, target.shape[1]], steps
        loop = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INDEX, []), symbol)
        kind = ir.FunctionType(INDEX, [BYTES] * 4)
        run = cgutils.get_or_insert_function(builder.module, kind, run_loop.symbol)
        ok = builder.call(run, [builder.bitcast(loop, BYTES), *map(table, arrays)])
        code.raise_if(cgutils.is_null(builder, ok), MemoryError, "np.fft has no workspace")
        return code.context.get_dummy_value()

    return Emitted(typing.type_of(None), emit)


def _along(
    loop: str, a: np.ndarray, length: int, axis: int, factor: float, given: type, dtype: type
) -> np.ndarray:
    out: np.ndarray = np.zeros(tuple_setitem(a.shape, axis, length), dtype)
    if a.size:
        source, target = around(np.asarray(a, given), axis), around(out, axis)
        if source.shape[2] == 1:
            _run_loop(loop, source[:, :, 0], factor, target[:, :, 0])
        else:
            for i in range(len(source)):
                _run_loop(loop, source[i].T, factor, target[i].T)
    return out


def _length(n: int | None, default: int) -> int:
    length = default if n is None else n
    if length < 1:
        raise ValueError("Invalid number of FFT data points specified.")
    return length


def _fft(a: np.ndarray, n: int, axis: int, power: float, real: type, whole: type) -> np.ndarray:
    axis = checked_axis(axis, a.ndim)
    length = _length(n, a.shape[axis])
    return _along("fft", a, length, axis, length**-power, whole, whole)


def _ifft(a: np.ndarray, n: int, axis: int, power: float, real: type, whole: type) -> np.ndarray:
    axis = checked_axis(axis, a.ndim)
    length = _length(n, a.shape[axis])
    return _along("ifft", a, length, axis, length ** (power - 1), whole, whole)


def _rfft(a: np.ndarray, n: int, axis: int, power: float, real: type, whole: type) -> np.ndarray:
    axis = checked_axis(axis, a.ndim)
    length = _length(n, a.shape[axis])
    if length % 2:
        return _along("rfft_n_odd", a, length // 2 + 1, axis, length**-power, real, whole)
    return _along("rfft_n_even", a, length // 2 + 1, axis, length**-power, real, whole)


def _irfft(a: np.ndarray, n: int, axis: int, power: float, real: type, whole: type) -> np.ndarray:
    axis = checked_axis(axis, a.ndim)
    length = _length(n, 2 * (a.shape[axis] - 1))
    return _along("irfft", a, length, axis, length ** (power - 1), whole, real)


def _transform(
    function: Callable[..., np.ndarray],
    typing: Typing,
    a: Argument | Emitted,
    n: Argument | None = None,
    axis: Argument | Emitted | None = None,
    norm: Argument | None = None,
) -> Emitted | None:
    if not getattr(a.kind, "ndim", 0):
        return None
    dtype, name = as_dtype(a.kind.dtype), norm.constant() if norm else None
    if name not in _NORMS:
        raise CallTypeError(f"norm is {name!r}. Use 'backward', 'ortho' or 'forward'")
    if function is _rfft and dtype.kind == "c":
        raise CallTypeError("its input must be real. Use np.fft.fft")
    whole = np.result_type(dtype, 1j)
    constants = (
        constant(typing, each) for each in (_NORMS[name], np.finfo(whole).dtype.type, whole.type)
    )
    return forward(
        typing, function, a, n or constant(typing, None), axis or constant(typing, -1), *constants
    )


def _transform_several(
    last: Callable[..., np.ndarray],
    others: Callable[..., np.ndarray],
    count: int | None,
    typing: Typing,
    a: Argument,
    s: Argument | None = None,
    axes: Argument | None = None,
    norm: Argument | None = None,
) -> Emitted | None:
    """One axis at a time. The last has a function of its own, which may be a real transform."""
    if not a.is_array or any(not (each.is_none or each.is_tuple) for each in (s, axes) if each):
        return None
    lengths = s.items() if s and s.is_tuple else []
    which: list[Argument | Emitted] = [*axes.items()] if axes and axes.is_tuple else []
    which = which or [
        constant(typing, dim) for dim in range(-(count or len(lengths) or a.kind.ndim), 0)
    ]
    if lengths and len(lengths) != len(which):
        raise CallTypeError("s and axes differ in length")
    steps = [(others, lengths[i] if lengths else None, axis) for i, axis in enumerate(which)]
    steps[-1] = (last, *steps[-1][1:])
    result: Argument | Emitted | None = a
    for function, n, axis in steps if last is _irfft else reversed(steps):
        result = result and _transform(function, typing, result, n, axis, norm)
    assert not isinstance(result, Argument)
    return result


def _frequencies(n: int, d: float) -> np.ndarray:
    out = np.empty(n)
    for i in range(n):
        out[i] = (i if i < (n + 1) // 2 else i - n) * (1.0 / (n * d))
    return out


def _real_frequencies(n: int, d: float) -> np.ndarray:
    return np.arange(n // 2 + 1) * (1.0 / (n * d))


def _frequency(
    function: Callable[..., np.ndarray], typing: Typing, n: Argument, d: Argument | None = None
) -> Emitted:
    return forward(typing, function, n, d or constant(typing, 1.0))


def _shifted(x: np.ndarray, axes: tuple[int, ...], sign: int) -> np.ndarray:
    out = x.copy()
    for given in axes:
        axis = checked_axis(given, x.ndim)
        source, target, length = around(out.copy(), axis), around(out, axis), x.shape[axis]
        for i in range(source.shape[0]):
            for j in range(length):
                for k in range(source.shape[2]):
                    target[i, (j + sign * (length // 2)) % length, k] = source[i, j, k]
    return out


def _shift(sign: int, typing: Typing, x: Argument, axes: Argument | None = None) -> Emitted | None:
    if not x.is_array:
        return None
    which: Argument | Emitted = constant(typing, tuple(range(x.kind.ndim)))
    if axes and not axes.is_none:
        which = axes if axes.is_tuple else packed(typing, tuple, [axes])
    return forward(typing, _shifted, x, which, constant(typing, sign))


_RULES: dict[str, Rule] = {
    "fftfreq": functools.partial(_frequency, _frequencies),
    "rfftfreq": functools.partial(_frequency, _real_frequencies),
    "fftshift": functools.partial(_shift, 1),
    "ifftshift": functools.partial(_shift, -1),
}
for _name, _last, _others in (
    ("fft", _fft, _fft),
    ("ifft", _ifft, _ifft),
    ("rfft", _rfft, _fft),
    ("irfft", _irfft, _ifft),
):
    _RULES[_name] = functools.partial(_transform, _last)
    _RULES[f"{_name}2"] = functools.partial(_transform_several, _last, _others, 2)
    _RULES[f"{_name}n"] = functools.partial(_transform_several, _last, _others, None)
for _name, _rule in _RULES.items():
    rule_for(getattr(np.fft, _name))(_rule)
