"""`numpy.linalg` on the devices."""

import numpy

from minirt.numpy import borrowed
from minirt.numpy.linalg.factorizations import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    lstsq,
    matrix_power,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)  # fmt: skip
from minirt.numpy.linalg.multiplication import cross, diagonal, multi_dot, outer, trace
from minirt.numpy.linalg.norms import cond, matrix_norm, norm, vector_norm
from minirt.numpy.products import matmul, tensordot, vecdot
from minirt.numpy.shapes import matrix_transpose

borrowed.lend(globals(), numpy.linalg)
