"""Gathers, scatters, windows and convolutions of random geometry, against XLA."""

import jax
import numpy as np
import pytest
from jax import lax

from minirt.compile.ir.interpreter import interpret
from minirt.compile.stablehlo import read_module


def ints(rng, low, high, count):
    return tuple(rng.integers(low, high + 1, count).tolist())


def whole_numbers(rng, shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def indexing(rng):
    """A gather, and its transpose, which is a scatter."""
    shape = ints(rng, 1, 10, rng.integers(1, 5))
    roles = rng.choice(["window", "whole", "collapsed", "batch"], len(shape))
    collapsed, batching = (
        tuple(np.flatnonzero(roles == r).tolist()) for r in ("collapsed", "batch")
    )
    sizes = [
        {"window": int(rng.integers(1, n + 1)), "whole": n}.get(role, 1)
        for n, role in zip(shape, roles, strict=True)
    ]
    indexed = tuple(
        int(a) for a in rng.permutation(len(shape)) if a not in batching and rng.random() < 0.8
    )
    lengths = [*(shape[axis] for axis in batching), *ints(rng, 0, 4, rng.integers(3))]
    order = rng.permutation(len(lengths)).tolist()
    indices = rng.integers(-1, 6, (*(lengths[i] for i in order), len(indexed)))
    kept = len(shape) - len(collapsed) - len(batching)
    offsets = tuple(sorted(rng.permutation(kept + len(lengths))[:kept].tolist()))
    paired = tuple(map(order.index, range(len(batching))))
    numbers = offsets, collapsed, indexed, batching, paired

    def function(x, indices):
        taken = lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), sizes, mode="clip")
        return taken, lax.scatter_add(x, indices, taken, lax.ScatterDimensionNumbers(*numbers))

    return function, (whole_numbers(rng, shape), indices)


def window(rng):
    rank = rng.integers(1, 4)
    sizes, strides, holes, spread = (ints(rng, 1, high, rank) for high in (3, 2, 2, 2))
    padding = [ints(rng, 0, size - 1, 2) for size in sizes]

    def function(x):
        def pool(x):
            return lax.reduce_window(x, -np.inf, lax.max, sizes, strides, padding)

        pooled, transpose = jax.vjp(pool, x)
        summed = lax.reduce_window(x, 0.0, lax.add, sizes, strides, padding, holes, spread)
        return summed, pooled, transpose(pooled)

    return function, (whole_numbers(rng, ints(rng, 3, 12, rank)),)


def convolution(rng):
    rank, (count, inputs, outputs, groups) = rng.integers(3), ints(rng, 1, 3, 4)
    features, batches = (groups, 1) if rng.random() < 0.6 else (1, groups)
    x = whole_numbers(rng, (count * batches, inputs * features, *ints(rng, 2, 11, rank)))
    kernel = whole_numbers(rng, (outputs * groups, inputs, *ints(rng, 1, 3, rank)))
    strides, holes, spread = (ints(rng, 1, 2, rank) for _ in range(3))
    geometry = strides, [ints(rng, -1, 2, 2) for _ in range(rank)], holes, spread

    def function(x, kernel):
        return lax.conv_general_dilated(x, kernel, *geometry, None, features, batches)

    return function, (x, kernel)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("draw", [indexing, window, convolution])
def test_random_geometry(client, draw, seed):
    rng = np.random.default_rng(seed)
    functions, arguments = zip(*(draw(rng) for _ in range(5)), strict=True)

    def program(arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    lowered, flat = jax.jit(program, keep_unused=True).lower(arguments), jax.tree.leaves(arguments)
    expected = jax.tree.leaves(lowered.compile()(arguments))
    buffers = [client.buffer_from_host(x, client.devices()[0]) for x in flat]
    compiled = client.compile_stablehlo(lowered.as_text()).execute([buffers]).outputs[0]
    interpreted = [interpret(read_module(lowered.as_text()), flat)] if draw is indexing else []
    for found in (compiled, *interpreted):
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(x), y, strict=True)
