"""Results whose length depends on the data. They are ragged, and exist only outside a trace."""

from typing import Any

from minirt.arrays.array import Array
from minirt.tracing.diagnostics import data_dependent_shape_error
from minirt.tracing.eager import operation
from minirt.tracing.rules.elementwise import iota
from minirt.tracing.rules.gather_scatter import compact
from minirt.tracing.rules.shapes import reshape
from minirt.tracing.trace import Tracer, is_tracing


@operation("x", "mask")
def _compress(x: Tracer, mask: Tracer, axis: int) -> Tracer:
    return compact(x, mask, axis)


@operation("mask")
def _flatnonzero(mask: Tracer) -> Tracer:
    mask = reshape(mask, (mask.size,))
    return compact(iota(mask.partition, 0), mask, 0)


def compress(x: Any, mask: Any, axis: int = 0) -> Array:
    """The slices along `axis` where the vector `mask` holds."""
    if is_tracing():
        raise data_dependent_shape_error("what a mask selects")
    return _compress(x, mask, axis)


def flatnonzero(mask: Any) -> Array:
    if is_tracing():
        raise data_dependent_shape_error("what a mask selects")
    return _flatnonzero(mask)
