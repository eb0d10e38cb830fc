"""Trials that start a new process for each step."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.cases import Case, Trial

# The clock stops when the process ends, so it ends as soon as it has its result.
_ENDING = "\nimport os\nprint(result, flush=True)\nos._exit(0)"


def trial(case: Case, script: str, cache_variable: str) -> Trial:
    """`script` gets the device count as its argument, and leaves a float in `result`."""
    root, printed = tempfile.TemporaryDirectory(), []

    def advance(start: int, stop: int) -> None:
        for step in range(start, stop):
            cache = os.path.join(root.name, str(step if case.work == "cold_start" else 0))
            output = subprocess.check_output(
                [sys.executable, "-c", script + _ENDING, str(case.devices)],
                env=os.environ | {cache_variable: cache},
            )
            printed.append(float(output))

    def blocks() -> dict[int, np.ndarray]:
        root.cleanup()
        return {0: np.unique(printed)}

    return Trial(advance, blocks, warm_up=case.work == "warm_start")
