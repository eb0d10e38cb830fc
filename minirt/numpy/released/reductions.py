"""Reductions along axes: each device folds its block, and the devices that share a line combine."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.errors import InvalidArgumentError
from minirt.numpy.released.elementwise import astype
from minirt.numpy.released.launching import launch
from minirt.sharding.partition import device_groups
from minirt.tracing.rules.blocks import combiner, reduce_block
from minirt.tracing.rules.elementwise import convert_block

_FOLDS = {"mean": "sum", "all": "and", "any": "or"}
_WHOLE_MEANS = (("mean", "i"), ("mean", "u"))


def reduce(x: Array, name: str, axis: Any, dtype: Any, keepdims: bool) -> Array | None:
    """`name` is that of NumPy's method. None if the host is to do it."""
    options = {} if dtype is None else {"dtype": dtype}
    result = np.asarray(getattr(np.ones(1, x.dtype), name)(**options)).dtype
    is_unordered = x.dtype.kind == "c" and name in ("min", "max")
    is_odd = dtype is not None and (result.kind == "b" or (name, result.kind) in _WHOLE_MEANS)
    if is_unordered or is_odd or not {x.dtype, result}.issubset(KERNEL_DTYPES):
        return None
    dims = tuple(sorted(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)))
    if not dims:
        return astype(x, result)
    mesh, axes = x.sharding.mesh, x.array_type.tiling.axes
    names = tuple(name for dim in dims for name in axes[dim])
    settings = name, result, dims, bool(keepdims), device_groups(mesh, names) if names else None
    lengths = x.known_lengths and _remaining(x.known_lengths, dims, keepdims, (1,))
    return launch(
        name, mesh, _program, settings, [x], _remaining(axes, dims, keepdims, ()), lengths
    )


def _remaining(items: Any, dims: tuple[int, ...], keepdims: bool, kept: Any) -> tuple[Any, ...]:
    return tuple(
        kept if dim in dims else item
        for dim, item in enumerate(items)
        if keepdims or dim not in dims
    )


def _program(
    b: ir.Builder,
    x: ir.Value,
    name: str,
    dtype: ir.DType,
    dims: tuple[int, ...],
    keepdims: bool,
    groups: ir.Groups | None,
) -> ir.Value:
    op = _FOLDS.get(name, name)
    wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" and op == "sum" else dtype
    total = reduce_block(b, convert_block(b, x, wide), dims, op)
    count = b.size_value(b.size_mul(*(x.shape[dim] for dim in dims)))
    if groups:
        (total,) = b.all_reduce([total], groups, combiner(op, wide))
    if groups and name in ("min", "max", "mean"):
        (count,) = b.all_reduce([count], groups, "add")
    if name in ("min", "max"):
        message = "An axis of length 0 has no minimum or maximum."
        b.check(b.compare("GT", count, b.size_value(0)), InvalidArgumentError, message)
    if name == "mean":
        total = b.elementwise("divide", total, b.convert(count, wide))
    if op == "sum":  # The fold starts from -0.0, and NumPy's from 0.0.
        total = b.elementwise("add", total, b.constant(0, wide))
    return b.reshape(b.convert(total, dtype), _remaining(x.shape, dims, keepdims, 1))
