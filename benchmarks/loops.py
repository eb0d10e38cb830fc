"""The local loops that all numba contestants share, so that only their communication differs.

CG's arrays are rows of the grid inside a border of one cell. `lo` and `hi` bound the rows to do.
"""

import numpy as np
from numba import njit

from benchmarks.cases import PI_INTERVALS

_loop = njit(fastmath=True, error_model="numpy")


def cg_arrays(rows: int, side: int) -> np.ndarray:
    """Room for x, r, p and q."""
    return np.zeros((4, rows + 2, side + 2))


@_loop
def cg_start(x: np.ndarray, r: np.ndarray, p: np.ndarray, lo: int, hi: int) -> float:
    """Start from x = 0, with ones on the right-hand side. Returns r . r."""
    side = x.shape[1] - 2
    for i in range(lo, hi):
        for j in range(side):
            x[i, j + 1] = 0.0
            r[i, j + 1] = p[i, j + 1] = 1.0
    return float((hi - lo) * side)


@_loop
def cg_apply(p: np.ndarray, q: np.ndarray, lo: int, hi: int) -> float:
    """q = A p. Returns p . q."""
    total = 0.0
    for i in range(lo, hi):
        for j in range(p.shape[1] - 2):
            centre = p[i, j + 1]
            value = 4 * centre - p[i, j] - p[i, j + 2] - p[i - 1, j + 1] - p[i + 1, j + 1]
            q[i, j + 1] = value
            total += centre * value
    return total


@_loop
def cg_update(
    x: np.ndarray, r: np.ndarray, p: np.ndarray, q: np.ndarray, alpha: float, lo: int, hi: int
) -> float:
    """Step along p. Returns r . r."""
    total = 0.0
    for i in range(lo, hi):
        for j in range(x.shape[1] - 2):
            x[i, j + 1] += alpha * p[i, j + 1]
            value = r[i, j + 1] - alpha * q[i, j + 1]
            r[i, j + 1] = value
            total += value * value
    return total


@_loop
def cg_turn(r: np.ndarray, p: np.ndarray, beta: float, lo: int, hi: int) -> None:
    for i in range(lo, hi):
        for j in range(p.shape[1] - 2):
            p[i, j + 1] = r[i, j + 1] + beta * p[i, j + 1]


@_loop
def pi_part(rank: int, size: int) -> float:
    """This rank's share of the midpoint rule for the integral of 4 / (1 + x²) from 0 to 1."""
    total = 0.0
    for i in range(rank, PI_INTERVALS, size):
        x = (i + 0.5) / PI_INTERVALS
        total += 4 / (1 + x * x)
    return total / PI_INTERVALS


@_loop
def scale(x: np.ndarray, factor: float) -> None:
    for i in range(len(x)):
        x[i] *= factor


@_loop
def refill(whole: np.ndarray, piece: np.ndarray) -> None:
    """Make every piece of `whole` a copy of `piece`."""
    for start in range(0, len(whole), len(piece)):
        target = whole[start:]
        for i in range(len(piece)):
            target[i] = piece[i]


@_loop
def add(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = a[i] + b[i]


@_loop
def take_larger_halo(rows: np.ndarray) -> None:
    for i in range(rows.shape[1]):
        rows[1, i] = max(rows[0, i], rows[2, i])
