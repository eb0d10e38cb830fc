"""numba's `prange`: one block of rows for each thread, in shared arrays."""

import numpy as np
from numba import njit, prange

from benchmarks import loops
from benchmarks.cases import CG_STEPS, Case, Trial


@njit(parallel=True)
def _solve(work: np.ndarray, threads: int, solves: int) -> None:
    x, r, p, q = work[0], work[1], work[2], work[3]
    rows = (len(x) - 2) // threads
    for _ in range(solves):
        started = 0.0
        for t in prange(threads):
            started += loops.cg_start(x, r, p, 1 + t * rows, 1 + (t + 1) * rows)
        last = started
        for _ in range(CG_STEPS):
            pq = 0.0
            for t in prange(threads):
                pq += loops.cg_apply(p, q, 1 + t * rows, 1 + (t + 1) * rows)
            alpha, rr = last / pq, 0.0
            for t in prange(threads):
                rr += loops.cg_update(x, r, p, q, alpha, 1 + t * rows, 1 + (t + 1) * rows)
            beta, last = rr / last, rr
            for t in prange(threads):
                loops.cg_turn(r, p, beta, 1 + t * rows, 1 + (t + 1) * rows)


def prepare(case: Case) -> Trial:
    work = loops.cg_arrays(case.size, case.size)
    return Trial(
        lambda start, stop: _solve(work, case.devices, stop - start),
        lambda: dict(enumerate(np.split(work[0, 1:-1, 1:-1], case.devices))),
    )
