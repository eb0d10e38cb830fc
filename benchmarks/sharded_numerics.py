"""Sparse products and solvers, factorisations and stores, each with its target ratio."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Case, Trial
from benchmarks.one_device.trials import repeated

_ORDER = 4000
_ZARR = "sum of 1 GB in Zarr"


def _poisson(side: int) -> Any:
    from scipy import sparse

    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_array(sparse.kronsum(line, line))


def _scattered(rows: int, in_a_row: int) -> Any:
    from scipy import sparse

    return sparse.random_array((rows, rows), density=in_a_row / rows, format="csr", rng=0)


_MATRICES: dict[str, Callable[[], Any]] = {
    "product, Poisson on 500²": functools.partial(_poisson, 500),
    "product, Poisson on 1500²": functools.partial(_poisson, 1500),
    "product, 100,000 random rows of 10": functools.partial(_scattered, 100_000, 10),
    "product, 50,000 random rows of 100": functools.partial(_scattered, 50_000, 100),
    "cg, Poisson on 400²": functools.partial(_poisson, 400),
}
_ROUTINES: dict[str, Callable[[Any, Any, Any], Any]] = {
    f"cholesky of order {_ORDER}": lambda xp, a, b: xp.linalg.cholesky(a),
    f"solve of order {_ORDER}": lambda xp, a, b: xp.linalg.solve(a, b),
    f"product of order {_ORDER}": lambda xp, a, b: a @ a,
}

SPARSE = {Case(w, n): 2.5 if w.startswith("cg") else 1.7 for w in _MATRICES for n in (1, 2)}
DENSE = {Case(work, 2): 0.8 for work in _ROUTINES}
STORES = {Case(_ZARR, 2): 1.2}
CASES = SPARSE | DENSE | STORES


def _zarr_array() -> tuple[Any, object]:
    """Measurements of three digits, with Zarr's default compressor, and the folder that has it."""
    import zarr

    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    array = zarr.create_array(folder.name, shape=(16_000, 8_000), dtype=float, chunks=(1000, 1000))
    for start in range(0, 16_000, 1000):
        array[start : start + 1000] = rng.integers(1000, size=(1000, 8000)) / 10
    return array, folder


def _trial(case: Case, xp: Any, solvers: Any, put: Callable[[Any], Any], wait: Any) -> Trial:
    """`put` turns a sparse matrix, an array or a store into the contestant's own."""
    rng = np.random.default_rng(0)
    if case in STORES:
        held = _zarr_array()
        return repeated(lambda: float(put(held[0]).sum()), lambda x: [x])
    if case in DENSE:
        a = rng.normal(size=(_ORDER, _ORDER))
        a = a + a.T + _ORDER * np.eye(_ORDER) if case.work.startswith("cholesky") else a
        call = functools.partial(_ROUTINES[case.work], xp, put(a), put(rng.normal(size=_ORDER)))
        return repeated(lambda: wait(call()), lambda x: [x])
    m = _MATRICES[case.work]()
    a, b = put(m), put(rng.normal(size=m.shape[1]))
    if case.work.startswith("cg"):
        return repeated(lambda: solvers.cg(a, b, rtol=1e-8), list)
    return repeated(lambda: wait(a @ b), lambda x: [x])


def peer_trial(case: Case) -> Trial:
    from scipy.sparse import linalg

    if case in STORES:
        import dask.array

        return _trial(case, np, linalg, dask.array.from_zarr, lambda x: x)
    return _trial(case, np, linalg, lambda x: x, lambda x: x)


def minirt_trial(case: Case, mesh: Any) -> Trial:
    import minirt as mrt
    import minirt.numpy as mnp

    rows = mrt.NamedSharding(mesh, mrt.P("x"))

    def put(x: Any) -> Any:
        return (mrt.sparse.csr_array if hasattr(x, "tocsr") else mnp.asarray)(x, device=rows)

    return _trial(case, mnp, mrt.sparse, put, mrt.Array.block_until_ready)
