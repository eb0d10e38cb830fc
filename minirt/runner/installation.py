"""What is installed, and whether it works."""

import platform
import time
from importlib import metadata

import numpy as np

import minirt as mrt
from minirt.core import config
from minirt.core.cores import usable_cores
from minirt.distributed.mpi.loading import MissingMpiError, load_mpi

_CALLS = 20_000


def _sum_repeatedly(x: np.ndarray, calls: int) -> float:
    total = 0.0
    for _ in range(calls):
        total = mrt.psum(x[0])
    return total


def _mpi_library() -> str:
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        first_line = load_mpi().Get_library_version().splitlines()[0]
    except (ImportError, MissingMpiError):
        return "not found (in minirt's checkout: pip install '.[mpi]' mpich)"
    return f"mpi4py {mpi4py.__version__}, {' '.join(first_line.split())}"


def check() -> int:
    packages = ("minirt", "numba", "llvmlite", "numpy", "scipy")
    count = mrt.device_count()
    print(", ".join(f"{name} {metadata.version(name)}" for name in packages))
    print(f"Python:  {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"cores:   {usable_cores()}")
    print(f"devices: {count}")
    print(f"cache:   {config.cache_folder()}")
    print(f"MPI:     {_mpi_library()}", flush=True)

    mesh, x = mrt.make_mesh(count, "x"), np.arange(1.0, count + 1)
    run = mrt.shard_map(
        _sum_repeatedly, mesh=mesh, in_specs=(mrt.P("x"), mrt.P()), out_specs=mrt.P()
    )
    total, calls = (
        float(run(x, 1)),
        max(1, 10 if run.is_interpreted else _CALLS // count),
    )
    start = time.perf_counter()
    run(x, calls).block_until_ready()
    each = (time.perf_counter() - start) / calls
    status = "ok" if total == x.sum() else f"WRONG, expected {x.sum():g}"
    print(f"all-reduce of 1..{count}: {total:g} ({status}), {each * 1e6:.2f} microseconds each")
    return int(total != x.sum())
