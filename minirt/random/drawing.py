"""Run a generator: on the devices, or in NumPy inside an interpreted kernel."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.compile.random.generators import Generator, key_words
from minirt.core.validation import as_int64s
from minirt.devices.execution import python_context
from minirt.errors import ArgumentTypeError
from minirt.numpy.arguments import Place, ShapeLike
from minirt.sharding.current_mesh import get_mesh
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing import Tracer
from minirt.tracing.rules.alignment import broadcast_blocks, check_broadcasts
from minirt.tracing.trace import current_trace


def is_in_kernel() -> bool:
    return python_context.this_thread.context is not None


def default_place(device: Place) -> Place:
    return PartitionSpec() if device is None and not tr.is_tracing() and get_mesh() else device


def draw(
    generator: Generator,
    key: Any,
    shape: ShapeLike,
    dtype: ir.DType,
    parameters: Sequence[Any],
    offset: Any,
    device: Place,
) -> Any:
    shape = as_int64s(shape if np.iterable(shape) else [shape], "shape", 0)
    key = key if isinstance(key, Array) else np.asarray(key)
    if (key.shape, key.dtype) != ((2,), np.uint32):
        raise ArgumentTypeError(
            f"A key is two uint32s, but this is {key.dtype}{list(key.shape)}. Use "
            "minirt.random.key(seed), or one row of what split returns."
        )
    if is_in_kernel():
        return _in_numpy(generator, key, shape, dtype, parameters, offset)
    return _random(generator, key, shape, dtype, parameters, offset, default_place(device))


@tr.operation("key", "*parameters", "offset")
def _random(
    generator: Generator,
    key: Tracer,
    shape: tuple[int, ...],
    dtype: ir.DType,
    parameters: list[Tracer],
    offset: Tracer,
    device: Place,
) -> Tracer:
    if offset.ndim or offset.dtype.kind not in "iu":
        raise ArgumentTypeError(f"A position in a key's stream is an integer, but got {offset!r}.")
    trace, partition = current_trace(), tr.partition_for(shape, device)
    b = trace.builder
    for x in parameters:
        check_broadcasts(x.shape, shape)
    index, *blocks = broadcast_blocks([offset, *parameters], partition)
    index = b.convert(index, ir.INDEX)
    for dim in range(len(shape)):
        position = b.iota(ir.INDEX, index.shape, dim)
        position = b.elementwise("add", position, trace.scalar(partition.starts(dim)))
        if dim < len(shape) - 1:
            position = b.elementwise(
                "multiply", position, trace.scalar(math.prod(shape[dim + 1 :]))
            )
        index = b.elementwise("add", index, position)
    own = key_words(b, tr.replicate(key).value)
    block = generator(b, own, b.convert(index, np.uint64), dtype, *blocks)
    words = [((), (2,))] * (block.ndim - len(shape))
    return Tracer(block, tr.Partition.of_dims(trace.mesh, [*partition.dims, *words]))


def _in_numpy(
    generator: Generator,
    key: np.ndarray,
    shape: tuple[int, ...],
    dtype: ir.DType,
    parameters: Sequence[Any],
    offset: Any,
) -> Any:
    from minirt.compile.ir.interpreter import interpret  # It is slow to import, and rarely needed.

    index = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(operator.index(offset) % 2**64)
    arguments = [key, index.reshape(shape), *(np.broadcast_to(x, shape) for x in parameters)]
    b = ir.Builder()
    values = [b.parameter(x.dtype, x.shape) for x in arguments]
    drawn = generator(b, key_words(b, values[0]), values[1], dtype, *values[2:])
    [result] = interpret(b.finish([drawn]), arguments)
    return np.array(result)[()]
