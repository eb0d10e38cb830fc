"""Single operations of JAX, each under `jit`, on float32 unless a name says otherwise."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.one_device import operands as given
from benchmarks.one_device.operands import Operands, Operation, on


def _convolution(stride: int = 1, **options: Any) -> Callable[..., Any]:
    layouts = "NHWC", "HWIO", "NHWC"
    return on("lax.conv_general_dilated", (stride,) * 2, "SAME", None, None, layouts, **options)


def _images(taken: int, made: int, window: int = 3, groups: int = 1) -> Operands:
    return lambda d, n: (
        d.normal(4, n // 32 + 6, n // 32 + 6, taken),
        d.normal(window, window, taken // groups, made),
    )


def _factors(dtype: str) -> Operands:
    return lambda d, n: tuple((d.normal(n // 2, n // 2) * 8).astype(dtype) for _ in "ab")


def _pool(jax: Any, x: Any) -> Any:
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def _draw(name: str) -> Callable[..., Any]:
    return lambda jax, x: getattr(jax.random, name)(jax.random.key(x[0, 0].astype(int)), x.shape)


OPERATIONS: dict[str, Operation] = {
    "add": (on("numpy.add"), given.two_matrices),
    "where": (lambda jax, x, y: jax.numpy.where(x > 0, x, y), given.two_matrices),
    **{
        name: (on(f"numpy.{name}"), given.fractions)
        for name in ("exp", "log", "tanh", "sin", "tan", "arcsin", "arctan", "sinh", "cbrt")
    },
    "power": (on("numpy.power"), lambda d, n: (d.uniform(n, n), d.uniform(n, n))),
    "arctan2": (on("numpy.arctan2"), given.two_matrices),
    "remainder": (lambda jax, x: x % 0.3, given.matrix),
    "integer division": (lambda jax, x: x // 7, given.integers),
    "gammaln": (on("scipy.special.gammaln"), given.fractions),
    "erfinv": (on("scipy.special.erfinv"), given.fractions),
    "gelu": (on("nn.gelu"), given.matrix),
    "complex abs": (on("numpy.abs"), given.complex_matrix),
    "complex exp": (on("numpy.exp"), given.complex_matrix),
    "to bfloat16": (lambda jax, x: x.astype("bfloat16"), given.matrix),
    "sum": (on("numpy.sum"), given.fractions),
    "sum of rows": (on("numpy.sum", 1), given.matrix),
    "sum of columns": (on("numpy.sum", 0), given.matrix),
    "variance": (on("numpy.var", 1), given.matrix),
    "argmax": (on("numpy.argmax", 1), given.matrix),
    "softmax": (on("nn.softmax"), given.matrix),
    "cumsum": (on("numpy.cumsum"), given.fractions),
    "cumsum of columns": (on("numpy.cumsum", 0), given.matrix),
    "cumlogsumexp": (on("lax.cumlogsumexp", 1), given.matrix),
    "transpose": (on("numpy.transpose"), given.matrix),
    "concatenate": (lambda jax, x, y: jax.numpy.concatenate([x, y], 1), given.two_matrices),
    "pad": (on("numpy.pad", 2, "reflect"), given.matrix),
    "gather of scalars": (lambda jax, x, i: x[i], given.vector_and_indices),
    "gather of rows": (lambda jax, x, i: x[i[:, 0]], given.matrix_and_indices),
    "take_along_axis": (on("numpy.take_along_axis", 1), given.matrix_and_indices),
    "scatter add": (lambda jax, x, i: x[0].at[i].add(x), given.matrix_and_indices),
    "searchsorted": (on("numpy.searchsorted"), given.table_and_queries),
    "sort": (on("numpy.sort"), lambda d, n: (d.normal(n * n // 16),)),
    "sort of rows": (on("numpy.sort"), lambda d, n: (d.normal(n // 4, n // 4),)),
    "argsort": (on("numpy.argsort"), lambda d, n: (d.normal(n * n // 16),)),
    "top_k": (on("lax.top_k", 10), given.matrix),
    "matmul": (on("numpy.matmul"), _factors("float32")),
    "matmul of bfloat16": (on("numpy.matmul"), _factors("bfloat16")),
    "matmul of int8": (on("numpy.matmul", preferred_element_type="int32"), _factors("int8")),
    "matmul of complex": (on("numpy.matmul"), lambda d, n: tuple(d.complex(2, n // 4, n // 4))),
    "matmul of 4 rows": (lambda jax, x, y: x[:4] @ y, given.two_matrices),
    "matmul of 4 rows, transposed": (lambda jax, x, y: x[:4] @ y.T, given.two_matrices),
    "matrix times vector": (lambda jax, x, y: x @ y[0], given.two_matrices),
    "gram matrix": (lambda jax, x: x.T @ x, lambda d, n: (d.normal(n * n // 32, 32),)),
    "stacked matmul of 64": (on("numpy.matmul"), lambda d, n: tuple(d.normal(2, n // 8, 64, 64))),
    "stacked matmul of 3": (on("numpy.matmul"), given.two_tiny_stacks),
    "stacked solve of 3": (on("numpy.linalg.solve"), given.two_tiny_stacks),
    "stacked inv of 4": (on("numpy.linalg.inv"), given.tiny_stack),
    "stacked cholesky of 4": (on("numpy.linalg.cholesky"), given.tiny_stack),
    "stacked eigvalsh of 16": (on("numpy.linalg.eigvalsh"), lambda d, n: (d.definite(n // 4, 16),)),
    "solve": (lambda jax, a: jax.numpy.linalg.solve(a, a[0]), given.definite),
    "cholesky": (on("numpy.linalg.cholesky"), given.definite),
    "qr": (lambda jax, a: abs(jax.numpy.linalg.qr(a)[0]), given.definite),
    "singular values": (on("numpy.linalg.svdvals"), lambda d, n: (d.definite(n // 8),)),
    "expm": (on("scipy.linalg.expm"), lambda d, n: (d.definite(n // 8),)),
    "convolution": (_convolution(), _images(64, 64)),
    "convolution, strided": (_convolution(2), _images(64, 128)),
    "convolution of 3 channels": (_convolution(), _images(3, 32, 7)),
    "convolution to 2 channels": (_convolution(), _images(64, 2)),
    "convolution, depthwise": (_convolution(feature_group_count=128), _images(128, 128, 3, 128)),
    "convolution, transposed": (on("lax.conv_transpose", (2, 2), "SAME"), _images(64, 32, 4)),
    "convolve": (on("numpy.convolve"), lambda d, n: (d.normal(n * n // 4), d.normal(63))),
    "max pooling": (_pool, lambda d, n: (d.normal(n // 32, 32, 32, 64),)),
    "gradient of max pooling": (
        lambda jax, x: jax.grad(lambda y: _pool(jax, y).sum())(x),
        lambda d, n: (d.normal(n // 32, 32, 32, 64),),
    ),
    "fft": (on("numpy.fft.fft"), lambda d, n: (d.complex(n * n // 4),)),
    "fft of rows": (on("numpy.fft.fft"), given.complex_matrix),
    "rfft of rows of 400": (on("numpy.fft.rfft"), lambda d, n: (d.normal(n, 400),)),
    "rfft2": (on("numpy.fft.rfft2"), given.matrix),
    "random uniform": (_draw("uniform"), given.matrix),
    "random normal": (_draw("normal"), given.matrix),
}
