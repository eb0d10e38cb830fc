"""The benchmark's sections: which cases each has, and who runs them."""

from collections.abc import Iterable

from benchmarks import sharded_numerics
from benchmarks.array_programs import (
    FIRST_CALL,
    FIRST_CALL_IN_TURN,
    JAX_PROGRAMS,
    PROGRAMS,
    TINY_OPERATION,
)
from benchmarks.cases import COLLECTIVES, IN_PIECES, KIB, MIB, Case
from benchmarks.contestants import CONTESTANTS
from benchmarks.one_device import catalogue, small_calls
from benchmarks.random_trials import DRAWS

SIZES = (8, 4 * KIB, 256 * KIB, 4 * MIB, 64 * MIB)
DEVICE_COUNTS = (1, 2, 4, 8, 16, 64, 256, 1024)
GRID_SIDES = (64, 256, 1024)
LAUNCHES = ("launch_and_wait", "chained_launch")
ARRAY_PEERS = ("numpy", "jax-whole", "jax")

Section = dict[Case, list[str]]


def _entered(cases: list[Case], *contestants: str) -> Section:
    return {
        case: [name for name in contestants if case.work not in CONTESTANTS[name].lacks]
        for case in cases
    }


def collective_cases(sizes: tuple[int, ...] = SIZES) -> list[Case]:
    """A piece holds at least one number, so the smallest array in pieces exceeds 8 bytes."""
    return [
        Case(work, devices, max(size, 8 * devices) if work in IN_PIECES else size)
        for work in COLLECTIVES
        for devices in (2, 8)
        for size in sizes
    ] + [Case("barrier", devices) for devices in (2, 8)]


def mpi_cases(sizes: tuple[int, ...] = SIZES) -> list[Case]:
    return [case for case in collective_cases(sizes) if case.devices == 2]


def jax_cases() -> list[Case]:
    works = [*PROGRAMS, *JAX_PROGRAMS, TINY_OPERATION]
    return [
        *(Case(work, devices, 8) for work in ("all_reduce", LAUNCHES[0]) for devices in (2, 8)),
        *(Case(work, 2) for work in works),
    ]


def _on_one_device(works: Iterable[str], *contestants: str) -> Section:
    return _entered([Case(work, 1) for work in works], *contestants)


ALTERNATING = {
    "jax-programs": _on_one_device(catalogue.PROGRAMS, "jax-on-minirt", "xla"),
    "jax-operations": _on_one_device(catalogue.JAX_OPERATIONS, "jax-on-minirt", "xla"),
    "numpy-operations": _on_one_device(catalogue.NUMPY_OPERATIONS, "minirt", "numpy"),
    "small-calls": _on_one_device(small_calls.STATEMENTS, "minirt", "numpy"),
    "cores": _on_one_device(
        [catalogue.CORES + name for name in catalogue.COMPUTE_BOUND], "jax-on-minirt", "one-core"
    ),
    "sparse": _entered([*sharded_numerics.SPARSE], "minirt", "scipy"),
    "factorisations": _entered([*sharded_numerics.DENSE], "minirt", "numpy"),
    "stores": _entered([*sharded_numerics.STORES], "minirt", "dask"),
    "long-programs": _on_one_device(catalogue.LONG_PROGRAMS, "jax-on-minirt", "xla"),
}
"""The sections whose two contestants take their samples in turn."""


def sections(quick: bool = False) -> dict[str, Section]:
    sizes = SIZES[:2] if quick else SIZES
    everyone = "minirt", "jax", "numba-mpi", "mpi4py"
    scaling = [Case("all_reduce", devices, 8) for devices in DEVICE_COUNTS]
    launches = [Case(work, devices, 8) for work in LAUNCHES for devices in (2, 8)]
    return ALTERNATING | {
        "headline": _entered([Case("all_reduce", 2, n) for n in (8, 4 * KIB, 4 * MIB)], *everyone)
        | _entered([Case("all_reduce", n, 8) for n in (8, 64)] + launches, "minirt", "jax"),
        "collectives": _entered(collective_cases(sizes), *everyone)
        | _entered([Case("copy", 1, size) for size in sizes], "memcpy"),
        "scaling": _entered(scaling, "minirt")
        | _entered([case for case in scaling if case.devices <= 64], "minirt", "jax"),
        "fibers": _entered([Case("all_reduce", n, 8) for n in (4, 8, 64)], "minirt", "jax")
        | _entered([Case("cg_step", 8, 64), Case("launch_and_wait", 64, 8)], "minirt", "jax")
        | _entered([Case("all_reduce", n, 8) for n in (1024, 16384)], "minirt"),
        "mpi": _entered(mpi_cases(sizes), "minirt-mpi", "numba-mpi", "mpi4py"),
        "messages": _entered([Case("ping_pong", 2, 8)], "minirt", "numba-mpi", "minirt-mpi"),
        "pi": _entered([Case("pi", 2)], "minirt", "numba-mpi", "mpi4py"),
        "cg": _entered(
            [Case("cg_step", 2, side) for side in GRID_SIDES], "minirt", "numba-mpi", "prange"
        ),
        "arrays": _entered([Case(name, 2) for name in PROGRAMS], "minirt", *ARRAY_PEERS)
        | _entered([Case(TINY_OPERATION, 2)], "minirt", "jax"),
        "random": _entered(
            [Case(name, 2, 8 * MIB) for name in DRAWS], "minirt", "jax", "jax-whole"
        ),
        "first-calls-in-turn": _entered(
            [Case(FIRST_CALL_IN_TURN + name, 2) for name in PROGRAMS],
            "minirt",
            "jax-on-minirt",
            "jax",
        ),
        "first-call": _entered([Case(FIRST_CALL + name, 2) for name in PROGRAMS], "minirt", "jax"),
        "jax": _entered(jax_cases(), "jax-on-minirt", "jax"),
        "jax-first-call": _entered(
            [Case(FIRST_CALL + name, 2) for name in PROGRAMS], "jax-on-minirt", "jax"
        ),
        "start": _entered([Case("cold_start", 8), Case("warm_start", 8)], "minirt", "jax"),
        "compile": _entered([Case("compile", 2)], "minirt", "njit"),
        "busy": _entered(
            [Case("all_reduce", 2, 8, busy) for busy in (False, True)], "minirt", "jax", "numba-mpi"
        ),
    }
