"""The C library's copy on one core, back and forth between two arrays, as a yardstick."""

import numpy as np
from numba import njit, types

from benchmarks import answers
from benchmarks.cases import Case, Trial

_memcpy = types.ExternalFunction("memcpy", types.uintp(types.uintp, types.uintp, types.intp))


@njit
def _copy(arrays: tuple[np.ndarray, np.ndarray], start: int, stop: int) -> None:
    addresses, size = (arrays[0].ctypes.data, arrays[1].ctypes.data), arrays[0].nbytes
    for step in range(start, stop):
        _memcpy(addresses[(step + 1) % 2], addresses[step % 2], size)


def prepare(case: Case) -> Trial:
    arrays = answers.block(case, 0), np.full(case.size // 8, 0.0)
    return Trial(lambda start, stop: _copy(arrays, start, stop), lambda: {0: arrays[1]})
