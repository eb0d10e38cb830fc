"""Trials that launch `x + 1` from Python. minirt and JAX are driven by the same loops."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.cases import Case, Trial


def trial(
    case: Case,
    add_one: Callable[[Any], Any],
    x: Any,
    blocks_of: Callable[[Any], Mapping[int, np.ndarray]],
) -> Trial:
    def wait_for_each(start: int, stop: int) -> None:
        nonlocal x
        for _ in range(start, stop):
            x = add_one(x).block_until_ready()

    def wait_for_last(start: int, stop: int) -> None:
        nonlocal x
        for _ in range(start, stop):
            x = add_one(x)
        x.block_until_ready()

    advance = wait_for_each if case.work == "launch_and_wait" else wait_for_last
    return Trial(advance, lambda: blocks_of(x))
