"""Each case's input, and its right answer by NumPy or SciPy."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from benchmarks import array_trials, random_trials
from benchmarks.array_programs import is_array_work
from benchmarks.cases import CG_STEPS, IN_PIECES, PI_INTERVALS, RESCALE_PERIOD, Case

# A piece repeats a short pattern, so that the answer to a 64 MiB case is cheap to work out.
_PATTERN = 13


def _all_gather(x: np.ndarray) -> np.ndarray:
    ranks = np.arange(len(x))
    return np.broadcast_to(x[ranks, (ranks + 1) % len(x)], x.shape)


# One step, on an array of shape (devices, pieces, pattern). The second argument is the input.
_STEPS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "all_reduce": lambda x, _: np.broadcast_to(x.sum(0), x.shape),
    "all_gather": lambda x, _: _all_gather(x),
    "psum_scatter": lambda x, _: np.broadcast_to(x.sum(0)[:, None], x.shape),
    "all_to_all": lambda x, _: x.swapaxes(0, 1),
    "ragged_all_to_all": lambda x, _: x.swapaxes(0, 1),
    "ppermute": lambda x, _: np.roll(x, 1, 0),
    "pbroadcast": lambda x, _: np.broadcast_to(x[0], x.shape),
    "exclusive_scan": lambda x, first: x.cumsum(0) - x + first,
    "halo_exchange": lambda x, _: np.maximum(np.roll(x, 1, 0), np.roll(x, -1, 0)),
    "copy": lambda x, _: x,
}


@functools.lru_cache(maxsize=1)
def _patterns(case: Case) -> np.ndarray:
    pieces = case.devices if case.work in IN_PIECES else 1
    shape = case.devices, pieces, _PATTERN
    return np.random.default_rng(0).integers(1, 2**20, shape).astype(np.float64)


def _spread(case: Case, pieces: np.ndarray) -> np.ndarray:
    length = case.size // 8 // len(pieces)
    return np.tile(pieces, -(-length // _PATTERN))[:, :length].ravel()


def block(case: Case, rank: int) -> np.ndarray:
    """The input of one device: whole numbers, so that sums are exact in any order."""
    return _spread(case, _patterns(case)[rank])


def _after(case: Case, steps: int) -> np.ndarray:
    x = first = _patterns(case)
    # After the first period, every collective's state repeats with that period.
    for step in range(1, min(steps, RESCALE_PERIOD + steps % RESCALE_PERIOD) + 1):
        x = _STEPS[case.work](x, first)
        if case.work in ("all_reduce", "psum_scatter") and step % RESCALE_PERIOD == 0:
            x = x * case.shrink
    return x


def _poisson_solution(side: int) -> np.ndarray:
    from scipy.sparse import linalg

    laplacian = linalg.LaplacianNd((side, side), boundary_conditions="dirichlet", dtype=np.float64)
    x, _ = linalg.cg(-laplacian, np.ones(side * side), rtol=0, maxiter=CG_STEPS)
    return x.reshape(side, side)


def _expected(case: Case, steps: int) -> Callable[[int], np.ndarray]:
    if case.work in _STEPS:
        state = _after(case, steps)
        return lambda rank: _spread(case, state[rank])
    if case.work in ("launch_and_wait", "chained_launch"):
        return lambda rank: block(case, rank) + steps
    if case.work == "cg_step":
        return np.array_split(_poisson_solution(case.size), case.devices).__getitem__
    midpoints = (np.arange(PI_INTERVALS) + 0.5) / PI_INTERVALS
    value = {
        "barrier": steps,
        "ping_pong": steps,
        "pi": np.mean(4 / (1 + midpoints**2)),
        "cold_start": sum(range(case.devices)),
        "warm_start": sum(range(case.devices)),
        "compile": np.linalg.norm(np.arange(8.0)),
    }[case.work]
    return lambda _: np.array([value])


def count_wrong(case: Case, steps: int, blocks: Mapping[int, np.ndarray]) -> int:
    """How many elements of the devices' `blocks` differ from the answer after `steps` steps."""
    if is_array_work(case.work):
        return array_trials.count_wrong(case, steps, blocks[0])
    if case.work in random_trials.DRAWS:
        return random_trials.count_wrong(case, blocks[0])
    expected, wrong = _expected(case, steps), 0 if blocks else 1
    tolerance = {"cg_step": 1e-8, "pi": 1e-12, "compile": 1e-12}.get(case.work)
    for rank, found in blocks.items():
        right = expected(rank)
        if found.size != right.size:
            wrong += right.size
            continue
        found = found.reshape(right.shape)
        agree = found == right if tolerance is None else np.isclose(found, right, tolerance, 0)
        wrong += right.size - int(np.count_nonzero(agree))
    return wrong
