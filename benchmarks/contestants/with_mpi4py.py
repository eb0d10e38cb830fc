"""mpi4py: Python loops over its buffer interface, on arrays that are allocated once."""

import numpy as np
from mpi4py.MPI import COMM_WORLD as WORLD
from mpi4py.MPI import IN_PLACE
from numpy import ndarray

from benchmarks import loops
from benchmarks.cases import PI_REDUCTIONS, RESCALE_PERIOD, Case, Trial
from benchmarks.contestants.mpi_rank import NEXT, PREVIOUS, RANK, SIZE, Pair, trial


def all_reduce(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    for step in range(start + 1, stop + 1):
        WORLD.Allreduce(IN_PLACE, a)
        if step % RESCALE_PERIOD == 0:
            a *= shrink
    return a, b


def all_gather(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    a_piece, b_piece = a.reshape(SIZE, -1)[NEXT], b.reshape(SIZE, -1)[NEXT]
    for _ in range(start, stop):
        WORLD.Allgather(a_piece, b)
        a, b, a_piece, b_piece = b, a, b_piece, a_piece
    return a, b


def psum_scatter(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    pieces, piece = a.reshape(SIZE, -1), b[: len(a) // SIZE]
    for step in range(start + 1, stop + 1):
        WORLD.Reduce_scatter_block(a, piece)
        if step % RESCALE_PERIOD == 0:
            piece *= shrink
        pieces[:] = piece
    return a, b


def all_to_all(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    for _ in range(start, stop):
        WORLD.Alltoall(a, b)
        a, b = b, a
    return a, b


def ragged_all_to_all(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    counts, received = np.full(SIZE, len(a) // SIZE), np.empty(SIZE, np.int64)
    for _ in range(start, stop):
        WORLD.Alltoall(counts, received)  # as in minirt, only the sender knows its counts
        WORLD.Alltoallv([a, counts], [b, received])
        a, b = b, a
    return a, b


def ppermute(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    for _ in range(start, stop):
        WORLD.Sendrecv(a, NEXT, 0, b, PREVIOUS)
        a, b = b, a
    return a, b


def pbroadcast(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    for step in range(start, stop):
        WORLD.Bcast(a, step % SIZE)
    return a, b


def exclusive_scan(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    before, first = b[: len(a)], b[len(a) :]
    received = before if RANK else np.empty_like(a)  # rank 0 gets nothing, and keeps its zeros
    for _ in range(start, stop):
        WORLD.Exscan(a, received)
        np.add(before, first, out=a)
    return a, b


def halo_exchange(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    above, inner, below = a
    for _ in range(start, stop):
        WORLD.Sendrecv(inner, NEXT, 0, above, PREVIOUS)
        WORLD.Sendrecv(inner, PREVIOUS, 0, below, NEXT)
        np.maximum(above, below, out=inner)
    return a, b


def barrier(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    passed = 0
    for _ in range(start, stop):
        WORLD.Barrier()
        passed += 1
    return a + passed, b


def pi(a: ndarray, b: ndarray, start: int, stop: int, shrink: float) -> Pair:
    for _ in range((stop - start) * PI_REDUCTIONS):
        b[0] = loops.pi_part(RANK, SIZE)
        WORLD.Allreduce(b, a)
    return a, b


def prepare(case: Case) -> Trial:
    return trial(case, globals()[case.work])
