"""Time a trial, with a step count that is calibrated to a time for each sample."""

import time
from collections.abc import Callable

from benchmarks.cases import Trial

_SLOW_SECONDS = 2.0


def time_steps(trial: Trial, first: int, steps: int) -> float:
    start = time.perf_counter()
    trial.advance(first, first + steps)
    return time.perf_counter() - start


def calibrated(timed: Callable[[int], float], seconds: float) -> tuple[int, float]:
    """A number of steps that takes about `seconds`, or at least one, and the time that it took."""
    steps = 1
    while (elapsed := timed(steps)) < seconds / 2:
        steps = max(steps + 1, int(steps * min(20, seconds / elapsed)))
    return steps, elapsed


def sample(
    trial: Trial, seconds: float, repeats: int, slowest: Callable[[float], float]
) -> tuple[list[float], int]:
    """Seconds for one step, in each sample, and how many steps were run in all.

    `slowest` gives the maximum over the processes, so that all of them decide alike.
    """
    if trial.measure:
        return [trial.measure()], 1
    done = 0

    def timed(steps: int) -> float:
        nonlocal done
        elapsed = time_steps(trial, done, steps)
        done += steps
        return slowest(elapsed)

    if trial.warm_up:
        timed(1)
    steps, elapsed = calibrated(timed, seconds)
    if steps > 1:
        samples = [timed(steps) / steps for _ in range(repeats)]
    else:
        # Long steps vary less, and calibration has timed one already.
        more = min(repeats, 2 if elapsed > _SLOW_SECONDS else 3) - 1
        samples = [elapsed, *(timed(1) for _ in range(more))]
    # An even number of swaps looks like none, so the check needs an odd one.
    if done % 2 == 0 and trial.warm_up:
        timed(1)
    return samples, done
