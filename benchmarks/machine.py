"""What a reader must know of the machine to make sense of the figures."""

import os
import platform
from importlib import metadata

_PACKAGES = (
    "minirt",
    "numba",
    "numpy",
    "jax",
    "flax",
    "diffrax",
    "numpyro",
    "numba-mpi",
    "mpi4py",
    "mpich",
)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> str:
    from llvmlite.binding import get_host_cpu_name

    installed = {found.name.replace("_", "-"): found.version for found in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        f"{usable_cores()} cores ({get_host_cpu_name()}), {platform.system()} "
        f"{platform.machine()}, Python {platform.python_version()}, {versions}"
    )
