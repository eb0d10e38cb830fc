"""Who takes part. Each module here has `prepare(case) -> Trial`, and is imported only by a worker.

To add a contestant, write its module, list it here, and enter it for some cases in `sections.py`.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Contestant:
    module: str
    under_mpiexec: bool = False
    """Whether each device is a process. The slowest one's time counts, and all are checked."""
    lacks: tuple[str, ...] = ()
    """The collectives that it does not offer."""
    environment: tuple[tuple[str, str], ...] = ()


CONTESTANTS = {
    "minirt": Contestant("with_minirt"),
    "minirt-mpi": Contestant("with_minirt_mpi", under_mpiexec=True),
    "jax": Contestant("with_jax", lacks=("ragged_all_to_all", "barrier")),
    "numba-mpi": Contestant(
        "with_numba_mpi",
        under_mpiexec=True,
        lacks=("psum_scatter", "all_to_all", "ragged_all_to_all", "exclusive_scan"),
    ),
    "mpi4py": Contestant("with_mpi4py", under_mpiexec=True),
    "numpy": Contestant("with_numpy"),
    "jax-whole": Contestant("with_jax_whole"),
    "jax-on-minirt": Contestant("with_jax_on_minirt"),
    "xla": Contestant("with_xla"),
    "one-core": Contestant(
        "with_jax_on_minirt",
        environment=(("MINIRT_NUM_THREADS", "1"), ("OPENBLAS_NUM_THREADS", "1")),
    ),
    "scipy": Contestant("with_scipy"),
    "dask": Contestant("with_scipy"),
    "prange": Contestant("with_prange"),
    "njit": Contestant("with_njit"),
    "memcpy": Contestant("with_memcpy"),
}
