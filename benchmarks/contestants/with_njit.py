"""Plain numba, compiling minirt's kernel without its collectives."""

import random
from collections.abc import Callable

import numpy as np
from numba import njit

from benchmarks.cases import Case, Trial


def _new_function() -> Callable[[np.ndarray], float]:
    floor = random.random()

    def norm(x: np.ndarray) -> float:
        largest = max(np.abs(x).max(), floor)
        scaled = x / largest
        return largest * np.sqrt((scaled * scaled).sum())

    return norm


def prepare(case: Case) -> Trial:
    norms: list[float] = []

    def advance(start: int, stop: int) -> None:
        norms.extend(njit(_new_function())(np.arange(8.0)) for _ in range(start, stop))

    return Trial(advance, lambda: {0: np.unique(norms)})
