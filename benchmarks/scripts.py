"""Time whole NumPy scripts under `python` and under `python -m minirt`, in turn."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from statistics import geometric_mean, median
from typing import NamedTuple

from benchmarks import numpy_programs


class Run(NamedTuple):
    answer: float
    step_seconds: float
    seconds: float


def run(name: str, *runner: str, **settings: str) -> Run:
    command = [sys.executable, *runner, numpy_programs.__file__, name]
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | settings)
    return Run(*json.loads(printed), time.perf_counter() - start)


def gains(name: str, rounds: int) -> list[float]:
    """Medians of NumPy's seconds, and of the gains of a step and of the script, warm and cold."""
    ratios = []
    for _ in range(rounds):
        peer = run(name)
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (run(name, "-m", "minirt", MINIRT_CACHE_DIR=cache) for _ in range(2))
        if not all(math.isclose(ours.answer, peer.answer, rel_tol=1e-5) for ours in (cold, warm)):
            raise SystemExit(f"{name}: {cold.answer} and {warm.answer}, for NumPy's {peer.answer}")
        step = peer.step_seconds / warm.step_seconds
        ratios.append(
            (peer.seconds, step, peer.seconds / warm.seconds, peer.seconds / cold.seconds)
        )
    return [median(column) for column in zip(*ratios, strict=True)]


def show(name: str, figures: list[float]) -> None:
    print(f"{name:<20}" + "".join(f"{figure:>13.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    names = [program.__name__ for program in numpy_programs.STEPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(" " * 20 + "".join(f"{h:>13}" for h in ("NumPy, s", "a step", "script", "empty cache")))
    rows = []
    for name in options.only:
        rows.append(gains(name, options.rounds))
        show(name, rows[-1])
    show("geometric mean", [geometric_mean(column) for column in zip(*rows, strict=True)])
