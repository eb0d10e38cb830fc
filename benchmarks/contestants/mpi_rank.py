"""What the two MPI contestants have in common."""

from collections.abc import Callable

import numpy as np
from mpi4py import MPI

from benchmarks.cases import Case, Trial
from benchmarks.contestants import state

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
PREVIOUS, NEXT = (RANK - 1) % SIZE, (RANK + 1) % SIZE

Pair = tuple[np.ndarray, np.ndarray]


def trial(case: Case, loop: Callable[[np.ndarray, np.ndarray, int, int, float], Pair]) -> Trial:
    """`loop` takes the state and spare room, and returns them as they end up."""
    a, b = state.initial(case, RANK)

    def advance(start: int, stop: int) -> None:
        nonlocal a, b
        a, b = loop(a, b, start, stop, case.shrink)

    return Trial(advance, lambda: {RANK: state.answer(case, a)})
