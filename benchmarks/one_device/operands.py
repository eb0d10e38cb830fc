"""The arguments that several single operations take, for a side `n`."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from benchmarks.one_device.workload import Inputs

Arrays: TypeAlias = tuple[np.ndarray, ...]
Operands: TypeAlias = Callable[[Inputs, int], Arrays]
Operation: TypeAlias = tuple[Callable[..., Any], Operands]
"""The function's first argument is a module, such as `jax` or `numpy`."""

SIDES = {"small": 64, "large": 2048}


def on(path: str, *arguments: object, **options: object) -> Callable[..., Any]:
    """A call of the module's function at this dotted path, with more arguments after the arrays."""
    return lambda module, *arrays: operator.attrgetter(path)(module)(*arrays, *arguments, **options)


def vector(draw: Inputs, n: int) -> Arrays:
    return (draw.normal(n * n),)


def matrix(draw: Inputs, n: int) -> Arrays:
    return (draw.normal(n, n),)


def two_matrices(draw: Inputs, n: int) -> Arrays:
    return draw.normal(n, n), draw.normal(n, n)


def fractions(draw: Inputs, n: int) -> Arrays:
    return (0.01 + 0.98 * draw.uniform(n, n),)


def integers(draw: Inputs, n: int) -> Arrays:
    return (draw.integers(n, n * n),)


def complex_matrix(draw: Inputs, n: int) -> Arrays:
    return (draw.complex(n, n),)


def matrix_and_indices(draw: Inputs, n: int) -> Arrays:
    return draw.normal(n, n), draw.integers(n, n, n)


def vector_and_indices(draw: Inputs, n: int) -> Arrays:
    return draw.normal(n * n), draw.integers(n * n, n * n)


def table_and_queries(draw: Inputs, n: int) -> Arrays:
    return np.sort(draw.normal(n)), draw.normal(n * n // 4)


def definite(draw: Inputs, n: int) -> Arrays:
    return (draw.definite(n // 2),)


def tiny_stack(draw: Inputs, n: int) -> Arrays:
    return (draw.definite(n * n // 64, 4),)


def two_tiny_stacks(draw: Inputs, n: int) -> Arrays:
    return draw.definite(n * n // 32, 3), draw.normal(n * n // 32, 3, 3)
