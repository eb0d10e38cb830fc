"""Each process of an MPI job runs this, with a shared folder: sparse and dense solvers."""

import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse import linalg

import minirt as mrt
import minirt.numpy as mnp
from minirt import P, sparse

mrt.distributed.initialize(2)
mrt.set_mesh(mrt.make_mesh((4,), ("x",)))
m = sp.random_array((41, 41), density=0.1, rng=0)
m, b = (m + m.T + 5 * sp.eye_array(41)).tocsr(), np.arange(41.0)
own = m[:30] if mrt.process_index() == 0 else m[30:]
a = sparse.csr_array.from_local_rows(own, m.shape, device=P("x"))
assert (a.nnz, (a @ b).block_sizes(0)) == (m.nnz, (15, 15, 6, 5))
assert (a.to_scipy() != m).nnz == 0
assert_allclose(mrt.process_allgather(sparse.csr_array(m, device=P("x")).T @ b), m.T @ b)

mrt.save_checkpoint(sys.argv[1], {"a": a})
loaded = mrt.load_checkpoint(sys.argv[1], mesh=mrt.make_mesh((2, 2), ("x", "y")))["a"]
for matrix, solve in (a, sparse.cg), (loaded, sparse.gmres):
    x, info = solve(matrix, b, rtol=1e-12)
    assert info == 0
    assert_allclose(mrt.process_allgather(x), linalg.spsolve(m, b))

dense = np.random.default_rng(0).normal(size=(520, 520))
x = mnp.asarray(dense, device=P("x"))
factor = mnp.linalg.cholesky(x @ x.T)
assert_allclose(mrt.process_allgather(factor), np.linalg.cholesky(dense @ dense.T), atol=1e-7)
assert_allclose(mrt.process_allgather(mnp.linalg.inv(x)), np.linalg.inv(dense), atol=1e-9)
assert_allclose(mnp.linalg.solve(x, dense[0]), np.linalg.solve(dense, dense[0]), atol=1e-9)

with pytest.raises(ValueError, match="with all columns"):
    sparse.csr_array.from_local_rows(own[:, mrt.process_index() :], m.shape, device=P("x"))
sys.stdout.write("passed\n")
