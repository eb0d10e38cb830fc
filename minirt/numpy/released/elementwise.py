"""Ufuncs and `astype`. NumPy chooses the loop's dtypes, and the array compiler makes the loop."""

import warnings
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.core.dtypes import KERNEL_DTYPES, storage_dtype
from minirt.numpy.released.alignment import align
from minirt.numpy.released.launching import launch
from minirt.numpy.released.matching import matched
from minirt.tracing.rules.elementwise import convert_block
from minirt.tracing.rules.ufuncs import emit_ufunc

# The others give NumPy arrays, and programs rely on that.
_NAMES = """absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or
bitwise_xor cbrt ceil conjugate copysign cos cosh deg2rad degrees divide equal exp exp2 expm1 fabs
floor floor_divide fmax fmin fmod greater greater_equal hypot invert isfinite isinf
isnan left_shift less less_equal log log10 log1p log2 logaddexp logaddexp2 logical_and
logical_not logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive
power rad2deg radians reciprocal remainder right_shift rint sign signbit sin sinh sqrt
square subtract tan tanh trunc"""
UFUNCS = frozenset(getattr(np, name) for name in _NAMES.split())


def apply(ufunc: np.ufunc, inputs: list[Any]) -> Array | None:
    """None if the host is to do it. `inputs` are arrays, and Python numbers, which are weak."""
    given: Any = [type(x) if type(x) in (int, float, complex) else x.dtype for x in inputs]
    *loop, dtype = ufunc.resolve_dtypes((*given, None))
    used = [*loop, dtype, *(x.dtype for x in inputs if isinstance(x, Array))]
    if len(set(loop)) > 1 or not set(used).issubset(KERNEL_DTYPES):
        return None
    try:
        inputs = [x if isinstance(x, Array) else np.asarray(x, loop[0])[()] for x in inputs]
    except OverflowError:  # an error, except in a comparison
        return None
    settings = ufunc, loop[0], dtype
    if (model := _model_if_aligned(inputs)) is not None:
        return _launch_like(model, ufunc.__name__, _ufunc_program, (*settings, ()), inputs)
    dims = range(max(x.ndim for x in inputs))
    aligned = align(inputs, [dims[len(dims) - x.ndim :] for x in inputs], dims)
    return launch(
        ufunc.__name__,
        aligned.mesh,
        _ufunc_program,
        (*settings, aligned.shared),
        aligned.operands,
        aligned.axes_of(dims),
        aligned.lengths_of(dims),
    )


def _ufunc_program(b: ir.Builder, *arguments: Any) -> ir.Value:
    *blocks, ufunc, loop, dtype, shared = arguments

    def compute(*blocks: ir.Value) -> ir.Value:
        shape = max((x.shape for x in blocks), key=len)
        spread = []
        for x in blocks:
            own = b.slice(x, [0] * x.ndim, shape[len(shape) - x.ndim :])
            own = b.broadcast_in_dim(own, shape, range(len(shape) - x.ndim, len(shape)))
            spread.append(convert_block(b, own, loop))
        return emit_ufunc(b, ufunc, spread, [dtype])[0]

    return matched(b, blocks, shared, compute)


def _launch_like(
    model: Array, name: str, build: Any, settings: tuple[Any, ...], operands: list[Any]
) -> Array:
    tiling = model.array_type.tiling
    return launch(name, tiling.mesh, build, settings, operands, tiling.axes, model.known_lengths)


def _model_if_aligned(inputs: list[Any]) -> Array | None:
    """The operand that the result is like, in the commonest cases, which need no alignment."""
    first, *others = (x for x in inputs if isinstance(x, Array) or x.ndim)
    for other in others:
        is_alike = isinstance(first, Array) and isinstance(other, Array)
        is_alike = is_alike and first.array_type.tiling is other.array_type.tiling
        if not (
            is_alike and (first is other or first.known_lengths == other.known_lengths is not None)
        ):
            return None
    return first


def astype(x: Array, dtype: Any) -> Array:
    dtype = storage_dtype(dtype, "astype's result")
    if dtype == x.dtype:
        return x.__copy__()
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        warnings.warn("The imaginary part is discarded", np.exceptions.ComplexWarning, stacklevel=3)
    return _launch_like(x, "astype", convert_block, (dtype,), [x])


def part(x: Array, name: str) -> Array:
    """`name` is "real" or "imag"."""
    if x.dtype.kind != "c" and name == "real":
        return x.__copy__()
    return _launch_like(x, name, _part_program, (name,), [x])


def _part_program(b: ir.Builder, x: ir.Value, name: str) -> ir.Value:
    return b.elementwise(name, x) if x.dtype.kind == "c" else b.full(x.shape, 0, x.dtype)
