"""How fast minirt is meant to be, and whether a run shows it."""

import dataclasses
import statistics
from collections.abc import Iterator

from benchmarks import sharded_numerics
from benchmarks.array_programs import FIRST_CALL, FIRST_CALL_IN_TURN, PROGRAMS, TINY_OPERATION
from benchmarks.cases import KIB, MIB, Case
from benchmarks.one_device import catalogue, small_calls
from benchmarks.results import Results
from benchmarks.sections import ALTERNATING, ARRAY_PEERS, GRID_SIDES, LAUNCHES, collective_cases

_JAX, _MPI = ("jax",), ("numba-mpi",)
_TIME_SLICE_SECONDS = 1e-3

# A case, its peers, and how many times as fast as the fastest of them: a floor, then the goal.
_AGAINST_PEERS: list[tuple[Case, tuple[str, ...], tuple[float, ...]]] = [
    (Case("all_reduce", 2, 8), _MPI, (3, 5)),
    (Case("all_reduce", 2, 4 * KIB), _MPI, (5,)),
    (Case("ping_pong", 2, 8), _MPI, (5,)),
    (Case("all_reduce", 2, 8), _JAX, (30, 50)),
    (Case("all_reduce", 4, 8), _JAX, (60,)),
    (Case("all_reduce", 8, 8), _JAX, (100,)),
    (Case("all_reduce", 64, 8), _JAX, (500,)),
    (Case("cg_step", 8, 64), _JAX, (50,)),
    (Case("launch_and_wait", 64, 8), _JAX, (30,)),
    (Case("all_reduce", 2, 4 * MIB), _JAX + _MPI, (2,)),
    (Case("launch_and_wait", 2, 8), _JAX, (1.5, 3)),
    (Case("launch_and_wait", 8, 8), _JAX, (3,)),
    *((Case(LAUNCHES[1], devices, 8), _JAX, (3,)) for devices in (2, 8)),
    *(
        (Case("cg_step", 2, side), (*_MPI, "prange"), (ratio,))
        for side, ratio in zip(GRID_SIDES, (1.5, 1.1, 0.95), strict=True)
    ),
    *(
        (Case(name, 2), ARRAY_PEERS, (1.5 if name in ("stencil", "conjugate_gradient") else 0.8,))
        for name in PROGRAMS
    ),
    (Case(TINY_OPERATION, 2), _JAX, (3,)),
    *((case, ("scipy",), (ratio,)) for case, ratio in sharded_numerics.SPARSE.items()),
    *((case, ("numpy",), (ratio,)) for case, ratio in sharded_numerics.DENSE.items()),
    *((case, ("dask",), (ratio,)) for case, ratio in sharded_numerics.STORES.items()),
    (Case("warm_start", 8), _JAX, (1,)),
    (Case("cold_start", 8), _JAX, (0.25,)),
]

# How many times as fast a JAX program is to be on minirt as on XLA.
_JAX_ON_MINIRT = {
    Case("all_reduce", 2, 8): 50,
    **{Case("launch_and_wait", devices, 8): 2 for devices in (2, 8)},
    Case(TINY_OPERATION, 2): 1.5,
    **{Case(name, 2): 8 if name == "conjugate_gradient" else 0.7 for name in PROGRAMS},
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    case: Case
    seconds: float
    against: str
    reference: float
    at_least: float

    @property
    def ratio(self) -> float:
        return self.reference / self.seconds

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.at_least


def _limits(results: Results) -> Iterator[tuple[Case, str, float]]:
    """The targets that are a time, not a ratio to a peer."""
    compiling = Case("compile", 2)
    if plain := results.seconds("njit", compiling):
        yield compiling, "1.5 x njit + 0.3 s", 1.5 * plain + 0.3
    yield Case("all_reduce", 2, 8, busy=True), "a tenth of a 1 ms slice", _TIME_SLICE_SECONDS / 10
    if few := results.seconds("minirt", Case("all_reduce", 64, 8)):
        yield Case("all_reduce", 1024, 8), "40 x its time on 64", 40 * few
    # The larger array leaves the caches, which slows a plain copy too.
    small = results.seconds("minirt", Case("all_reduce", 2, 4 * MIB))
    copies = [results.seconds("memcpy", Case("copy", 1, size * MIB)) for size in (4, 64)]
    if small and copies[0] and copies[1]:
        growth = max(16, copies[1] / copies[0])
        yield Case("all_reduce", 2, 64 * MIB), "4 MiB, grown as memcpy", small * growth


def mean_of_programs(
    results: Results, contestant: str, prefix: str, peers: tuple[str, ...], at_least: float
) -> Iterator[Verdict]:
    """The geometric mean over the array programs, if all were measured."""
    cases = [Case(prefix + name, 2) for name in PROGRAMS]
    own = [seconds for case in cases if (seconds := results.seconds(contestant, case))]
    best = [found[0] for case in cases if (found := results.fastest(peers, case))]
    if len(own) == len(best) == len(cases):
        mean, reference = statistics.geometric_mean(own), statistics.geometric_mean(best)
        against = peers[0] if len(peers) == 1 else "the best peer of each"
        yield Verdict(
            Case(prefix + "ten_programs_(geometric_mean)", 2), mean, against, reference, at_least
        )


def _of_rows(
    results: Results, section: str, suffix: str, mean_at_least: float, each_at_least: float
) -> Iterator[Verdict]:
    """The geometric mean of the rows whose name ends so, and the worst, if all were measured."""
    rows = [
        against_fastest_peer(results, case, names)
        for case, names in ALTERNATING[section].items()
        if case.work.endswith(suffix)
    ]
    found = [row for row in rows if row]
    if len(found) == len(rows):
        own = statistics.geometric_mean(row.seconds for row in found)
        reference = statistics.geometric_mean(row.reference for row in found)
        mean = Case(f"{section}{suffix} (geometric mean)", 1)
        yield Verdict(mean, own, found[0].against, reference, mean_at_least)
        yield dataclasses.replace(min(found, key=lambda row: row.ratio), at_least=each_at_least)


def _on_one_device(results: Results) -> Iterator[Verdict]:
    yield from _of_rows(results, "jax-programs", "", 2.7, 0.95)
    for size in ("small", "large"):
        yield from _of_rows(results, "jax-operations", f", {size}", 1.5, 0.7)
    yield from _of_rows(results, "numpy-operations", ", large", 2.5, 0.7)
    yield from _of_rows(results, "small-calls", small_calls.READ_BACK, 0.8, 0.3)
    short, long = (Case(work, 1) for work in catalogue.LONG_PROGRAMS)
    for section, case, ratio in (
        *(("cores", case, 1.7) for case in ALTERNATING["cores"]),
        ("long-programs", long, 1),
    ):
        if verdict := against_fastest_peer(results, case, ALTERNATING[section][case]):
            yield dataclasses.replace(verdict, at_least=ratio)
    few, many = (results.seconds("jax-on-minirt", case) for case in (short, long))
    if few and many:
        yield Verdict(long, many, "15 x its time for a tenth", 15 * few, 1)


def verdicts(results: Results) -> Iterator[Verdict]:
    """One for each named target whose times were measured."""
    yield from _on_one_device(results)
    for case, peers, ratios in _AGAINST_PEERS:
        own, best = results.seconds("minirt", case), results.fastest(peers, case)
        if own and best:
            yield from (Verdict(case, own, best[1], best[0], ratio) for ratio in ratios)
    for case, ratio in _JAX_ON_MINIRT.items():
        own, peer = (results.seconds(name, case) for name in ("jax-on-minirt", "jax"))
        if own and peer:
            yield Verdict(case, own, "as JAX's backend: XLA", peer, ratio)
    for prefix, ratio in (("", 1.3), (FIRST_CALL, 0.67), (FIRST_CALL_IN_TURN, 0.67)):
        for mean in mean_of_programs(results, "jax-on-minirt", prefix, _JAX, ratio):
            yield dataclasses.replace(mean, against="as JAX's backend: XLA")
    yield from mean_of_programs(results, "minirt", "", ARRAY_PEERS, 1.3)
    for prefix in (FIRST_CALL, FIRST_CALL_IN_TURN):
        yield from mean_of_programs(results, "minirt", prefix, _JAX, 0.67)
    for case, against, limit in _limits(results):
        if own := results.seconds("minirt", case):
            yield Verdict(case, own, against, limit, 1)


def against_fastest_peer(results: Results, case: Case, names: list[str]) -> Verdict | None:
    """Every collective is to be as fast as every peer or, between processes, to take at most 1.3
    times as long. Other cases are only compared."""
    own, best = results.seconds(names[0], case), results.fastest(tuple(names[1:]), case)
    at_least = (1 / 1.3 if names[0] == "minirt-mpi" else 1) if case in collective_cases() else 0
    return Verdict(case, own, best[1], best[0], at_least) if own and best else None
