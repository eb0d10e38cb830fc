"""Drawing an array of random numbers from a key, and the right answer in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Case, Trial

DRAWS = {
    f"{name}_{dtype}": (name, dtype)
    for name, kind in (("bits", "uint"), ("uniform", "float"), ("normal", "float"))
    for dtype in (f"{kind}32", f"{kind}64")
}
SEED = 7


def trial(case: Case, random: Any, jit: Callable[..., Any], **options: Any) -> Trial:
    """`random` is a module such as `jax.random`, and `options` go to its function."""
    name, dtype = DRAWS[case.work]
    shape = (case.size // np.dtype(dtype).itemsize,)
    draw = jit(lambda key: getattr(random, name)(key, shape, dtype, **options))
    key, latest = random.key(SEED), {}

    def advance(start: int, stop: int) -> None:
        for _ in range(start, stop):
            latest.clear()
            latest[0] = draw(key).block_until_ready()

    return Trial(advance, lambda: {0: np.asarray(latest[0])})


def _threefry(count: int) -> tuple[np.ndarray, np.ndarray]:
    keys = np.array([0, SEED, SEED ^ 0x1BD11BDA], np.uint32)
    x, y = np.zeros(count, np.uint32), np.arange(count, dtype=np.uint32) + keys[1]
    for step in range(1, 6):
        for distance in (13, 15, 26, 6) if step % 2 else (17, 29, 16, 24):
            x += y
            y = (y << distance | y >> 32 - distance) ^ x
        x += keys[step % 3]
        y += keys[(step + 1) % 3] + step
    return x, y


def count_wrong(case: Case, found: np.ndarray) -> int:
    name, dtype = DRAWS[case.work]
    width = np.dtype(dtype).itemsize
    x, y = _threefry(case.size // width)
    right = x ^ y if width == 4 else x.astype(np.uint64) << 32 | y
    if name != "bits":
        limits = np.finfo(dtype)
        right = ((right >> 8 * width - limits.nmant) * float(limits.eps)).astype(dtype)
    if (found.shape, found.dtype) != (right.shape, right.dtype):
        return right.size
    if name != "normal":
        return int(np.count_nonzero(found != right))
    from scipy.special import ndtr  # slow to import

    return int(np.count_nonzero(~np.isclose(ndtr(found), right, 0, 64 * limits.eps)))
