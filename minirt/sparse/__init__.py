"""Sparse matrices that are sharded by rows, and iterative solvers, after `scipy.sparse`."""

from minirt.sparse.csr import csr_array
from minirt.sparse.solvers import cg, gmres

__all__ = ["cg", "csr_array", "gmres"]
