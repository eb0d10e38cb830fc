"""`map_overlap`: a Python function on each block, with a border from its neighbours."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.device_put import place
from minirt.arrays.filling import from_blocks, local_blocks, sharding_of_new
from minirt.arrays.host_exchange import together
from minirt.core.dtypes import host_array
from minirt.core.stores import is_store
from minirt.core.validation import as_int64s
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.io import stores
from minirt.numpy.joining import stand_ins
from minirt.sharding.partition import Block
from minirt.tracing import Partition, Tracer
from minirt.tracing.rules.blocks import slice_block
from minirt.tracing.rules.gather_scatter import take_in_bounds
from minirt.tracing.trace import current_trace

_MODES = {
    **dict.fromkeys(("reflect", "grid-mirror"), "symmetric"),
    **dict.fromkeys(("wrap", "grid-wrap"), "wrap"),
    **dict.fromkeys(("constant", "grid-constant"), "constant"),
    "mirror": "reflect",
    "nearest": "edge",
}
"""Those of `scipy.ndimage`, as `pad` names them."""


def map_overlap(
    f: Callable[[np.ndarray], ArrayLike],
    x: ArrayLike,
    depth: int | Sequence[int] | Mapping[int, int],
    *,
    boundary: str | complex = "reflect",
) -> Array:
    """`f(x)`, for a Python function whose result at each place reads only `depth` elements around.

    `f` gets each block as a NumPy array, with a border of `depth`, and returns one of that shape,
    whose border is dropped. Blocks run in threads. `depth` is one number or one for each axis, and
    may exceed a block. Beyond the array's ends, the border follows `boundary`: a mode of
    `scipy.ndimage`, or a number. The result is sharded as `x` is.
    """
    if tr.is_tracing():
        raise ArgumentTypeError("map_overlap calls Python on the data, so call it outside jit.")
    if is_store(x):
        x = stores.read(x, None, None)
    elif not isinstance(x, Array):
        x = place(x, sharding_of_new(np.shape(x), None), "x")
    if not (isinstance(boundary, numbers.Number) or boundary in _MODES):
        raise InvalidArgumentError(
            f"boundary is {boundary!r}. Use a number, or one of {[*_MODES]}."
        )
    mode, number = (_MODES[boundary], 0) if isinstance(boundary, str) else ("constant", boundary)
    with np.errstate(invalid="ignore"):
        value = np.array(number).astype(x.dtype)
    if x.dtype.kind in "biu" and value != number:
        raise InvalidArgumentError(f"{x.dtype} cannot hold the boundary {number}. Use x.astype.")
    depths, lengths = _depths(depth, x.ndim), x.block_lengths()
    bordered = _with_borders(x, value, depths, mode) if x.size else x
    results: dict[Block, np.ndarray] = {}

    def apply(block: Block, values: np.ndarray) -> None:
        result = host_array(f(values.copy()), "The function's result")
        if result.shape != values.shape:
            raise InvalidArgumentError(
                f"The function turned a block of shape {values.shape} into one of {result.shape}. "
                "It must keep the shape, border included."
            )
        results[block] = result[
            *(slice(d, n - d) for d, n in zip(depths, values.shape, strict=True))
        ]

    with together(x.sharding.mesh.client, "map_overlap", x.sharding.mesh) as dtypes:
        blocks = local_blocks(bordered)
        held = [block for block in blocks if all(map(tuple.__getitem__, lengths, block))]
        with ThreadPoolExecutor() as threads:
            list(threads.map(apply, held, map(blocks.__getitem__, held)))
        dtypes += {result.dtype for result in results.values()}
    dtype = np.result_type(*dtypes or [x.dtype])
    return from_blocks(x.sharding, lengths, dtype, lambda at: results.pop(at, 0))


def _depths(depth: int | Sequence[int] | Mapping[int, int], ndim: int) -> tuple[int, ...]:
    if isinstance(depth, Mapping):
        by_axis = {normalize_axis_index(axis, ndim): n for axis, n in depth.items()}
        depth = [by_axis.get(axis, 0) for axis in range(ndim)]
    depths = as_int64s(depth if np.ndim(depth) else [depth] * ndim, "depth", 0)
    if len(depths) != ndim:
        raise InvalidArgumentError(
            f"depth is {depth}. Give one number, or one for each of {ndim} axes."
        )
    return depths


@tr.operation("x", "number")
def _with_borders(x: Tracer, number: Tracer, depths: tuple[int, ...], mode: str) -> Tracer:
    """One axis after the other, so that corners come along. Only the borders travel."""
    trace = current_trace()
    for dim, depth in enumerate(depths):
        if not depth:
            continue
        (axes, lengths), n, ends = x.partition.dims[dim], x.shape[dim], x.partition.edges(dim)
        sides = ends[:-1, None] - depth, ends[1:, None]
        places = np.concatenate([side + np.arange(depth) for side in sides], axis=1).ravel()
        both = x.partition.with_lengths(dim, [2 * depth] * len(lengths))
        indices = tr.reshard(
            stand_ins(places, n, mode), Partition(trace.mesh, (axes,), both.lengths[dim : dim + 1])
        )
        borders = take_in_bounds(x, indices, dim)
        if mode == "constant":
            is_inside = (places >= 0) & (places < n)
            borders = tr.where(is_inside.reshape(-1, *[1] * (x.ndim - dim - 1)), borders, number)
        block, size = tr.reshard(borders, both).value, trace.integer(depth)
        before, after = (slice_block(trace.builder, block, dim, at, size) for at in (0, size))
        partition = x.partition.with_lengths(dim, [length + 2 * depth for length in lengths])
        x = Tracer(trace.builder.concatenate([before, x.value, after], dim), partition)
    return x
