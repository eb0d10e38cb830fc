"""Single calls of NumPy's functions, on float64 unless a name says otherwise."""

from typing import Any

import numpy as np

from benchmarks.one_device import operands as given
from benchmarks.one_device.operands import Operation, on


def _add_at(xp: Any, x: Any, indices: Any) -> Any:
    totals = xp.zeros(len(x))
    xp.add.at(totals, indices.ravel(), x.ravel())
    return totals


def _middle(xp: Any, x: Any) -> Any:
    """Only this element of a partition is the same for everyone."""
    return xp.partition(x, len(x) // 2)[len(x) // 2]


OPERATIONS: dict[str, Operation] = {
    "add": (on("add"), given.two_matrices),
    "add a row": (lambda xp, x, y: x + y[0], given.two_matrices),
    "where": (lambda xp, x, y: xp.where(x > 0, x, y), given.two_matrices),
    "clip": (on("clip", -1, 1), given.matrix),
    "astype": (lambda xp, x: x.astype(np.float32), given.matrix),
    **{
        name: (on(name), given.fractions)
        for name in ("sqrt", "exp", "log", "log10", "tanh", "sin", "tan", "arcsin", "arctan")
    },
    "power": (lambda xp, x: x**1.7, given.fractions),
    "arctan2": (on("arctan2"), given.two_matrices),
    "hypot": (on("hypot"), given.two_matrices),
    "remainder": (lambda xp, x: x % 0.3, given.matrix),
    "integer division": (lambda xp, x: x // 7, given.integers),
    "complex abs": (on("abs"), given.complex_matrix),
    "complex exp": (on("exp"), given.complex_matrix),
    "sum": (on("sum"), given.fractions),
    "sum of rows": (on("sum", 1), given.matrix),
    "sum of columns": (on("sum", 0), given.matrix),
    "max": (on("max"), given.matrix),
    "std": (on("std"), given.matrix),
    "argmax": (on("argmax"), given.matrix),
    "norm": (on("linalg.norm"), given.matrix),
    "cumsum": (on("cumsum"), given.fractions),
    "diff": (on("diff"), given.vector),
    "gradient": (on("gradient"), given.matrix),
    "transpose": (lambda xp, x: xp.ascontiguousarray(x.T), given.matrix),
    "concatenate": (lambda xp, x, y: xp.concatenate([x, y]), given.two_matrices),
    "roll": (on("roll", 3, 1), given.matrix),
    "pad": (on("pad", 2), given.matrix),
    "tile": (on("tile", (2, 2)), lambda d, n: (d.normal(n // 2, n // 2),)),
    "repeat": (on("repeat", 4), lambda d, n: (d.normal(n * n // 4),)),
    "outer": (lambda xp, x: xp.outer(x[0], x[1]), given.matrix),
    "integer indexing": (lambda xp, x, i: x[i], given.vector_and_indices),
    "indexing rows": (lambda xp, x, i: x[i[0]], given.matrix_and_indices),
    "take_along_axis": (on("take_along_axis", 1), given.matrix_and_indices),
    "boolean indexing": (lambda xp, x: x[x > 0], given.vector),
    "nonzero": (on("nonzero"), lambda d, n: (d.normal(n * n) > 1,)),
    "add.at": (_add_at, given.matrix_and_indices),
    "bincount": (on("bincount"), given.integers),
    "histogram": (on("histogram", 100), given.vector),
    "searchsorted": (on("searchsorted"), given.table_and_queries),
    "interp": (lambda xp, table, x: xp.interp(x, table, table), given.table_and_queries),
    "sort": (on("sort"), given.vector),
    "sort of rows": (on("sort"), given.matrix),
    "argsort": (on("argsort"), lambda d, n: (d.normal(n * n // 4),)),
    "argsort, nearly sorted": (
        on("argsort", kind="stable"),
        lambda d, n: (np.arange(n * n) + d.integers(3, n * n),),
    ),
    "partition": (_middle, given.vector),
    "median": (on("median"), given.vector),
    "median of rows": (on("median", 1), given.matrix),
    "percentiles": (on("percentile", (5, 50, 95)), given.vector),
    "unique": (on("unique"), given.integers),
    "matmul": (on("matmul"), lambda d, n: tuple(d.normal(2, n // 2, n // 2))),
    "matmul of 4 rows": (lambda xp, x, y: x[:4] @ y, given.two_matrices),
    "matrix times vector": (lambda xp, x, y: x @ y[0], given.two_matrices),
    "gram matrix": (lambda xp, x: x.T @ x, lambda d, n: (d.normal(n * n // 256, 256),)),
    "stacked matmul of 3": (on("matmul"), given.two_tiny_stacks),
    "stacked solve of 3": (on("linalg.solve"), given.two_tiny_stacks),
    "stacked inv of 4": (on("linalg.inv"), given.tiny_stack),
    "stacked det of 4": (on("linalg.det"), given.tiny_stack),
    "stacked cholesky of 4": (on("linalg.cholesky"), given.tiny_stack),
    "solve": (lambda xp, a: xp.linalg.solve(a, a[0]), given.definite),
    "convolve": (on("convolve"), lambda d, n: (d.normal(n * n // 4), d.normal(63))),
    "fft": (on("fft.fft"), lambda d, n: (d.complex(n * n // 4),)),
    "rfft of rows": (on("fft.rfft"), given.matrix),
    "fft2": (on("fft.fft2"), lambda d, n: (d.complex(n // 2, n // 2),)),
}
