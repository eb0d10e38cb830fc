"""`@` and transposition."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.errors import InvalidArgumentError
from minirt.numpy.released.alignment import CONTRACTED, align
from minirt.numpy.released.launching import launch
from minirt.numpy.released.matching import Shared, matched
from minirt.sharding.partition import device_groups
from minirt.tracing.rules.blocks import combiner


def transpose(x: Array, axes: Any) -> Array | None:
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axis_tuple(axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgumentError(f"axes is {axes}, but the array has {x.ndim} dimension(s).")
    if order == tuple(range(x.ndim)):
        return x.__copy__()
    if x.dtype not in KERNEL_DTYPES:
        return None
    partition = tuple(x.array_type.tiling.axes[dim] for dim in order)
    lengths = x.known_lengths and tuple(x.known_lengths[dim] for dim in order)
    return launch(
        "transpose", x.sharding.mesh, ir.Builder.transpose, (order,), [x], partition, lengths
    )


def matmul(a: Any, b: Any) -> Array | None:
    if not (np.ndim(a) and np.ndim(b)):
        raise InvalidArgumentError("@ needs operands with dimensions. Use * for a scalar.")
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    if not {a.dtype, b.dtype, dtype}.issubset(KERNEL_DTYPES):
        return None
    batch = list(range(max(a.ndim, b.ndim) - 2))
    rows, columns = ["rows"] * (a.ndim > 1), ["columns"] * (b.ndim > 1)
    labels: list[list[Any]] = [
        [*batch, *rows, CONTRACTED][-a.ndim :],
        [*batch, CONTRACTED, *columns][-b.ndim :],
    ]
    result_labels = [*batch, *rows, *columns]
    aligned = align([a, b], labels, [*result_labels, CONTRACTED])
    summed = aligned.axes[CONTRACTED]
    return launch(
        "matmul",
        aligned.mesh,
        _matmul_program,
        (dtype, aligned.shared, device_groups(aligned.mesh, summed) if summed else None),
        aligned.operands,
        aligned.axes_of(result_labels),
        aligned.lengths_of(result_labels),
    )


def _matmul_program(
    b: ir.Builder,
    left: ir.Value,
    right: ir.Value,
    dtype: ir.DType,
    shared: tuple[Shared, ...],
    groups: ir.Groups | None,
) -> ir.Value:
    def multiply(x: ir.Value, y: ir.Value) -> ir.Value:
        if min(x.ndim, y.ndim) == 1 or y.ndim == 2:
            return b.dot_general(x, y, ([x.ndim - 1], [max(y.ndim - 2, 0)]), dtype=dtype)
        stack = max(x.shape, y.shape, key=len)[:-2]
        rank, batch = len(stack) + 2, range(len(stack))
        x, y = (
            b.broadcast_in_dim(
                b.slice(z, [0] * z.ndim, (stack + z.shape[-2:])[-z.ndim :]),
                stack + z.shape[-2:],
                range(rank - z.ndim, rank),
            )
            for z in (x, y)
        )
        return b.dot_general(x, y, ([rank - 1], [rank - 2]), (batch, batch), dtype)

    product = matched(b, [left, right], shared, multiply)
    return b.all_reduce([product], groups, combiner("sum", dtype))[0] if groups else product
