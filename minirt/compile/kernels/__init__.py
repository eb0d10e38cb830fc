"""From a user's Python function to a `Program`, through numba."""

from minirt.compile.kernels import numba_internals  # noqa: F401  (it checks numba's version)
