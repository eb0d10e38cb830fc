"""The process of one contestant. It prints a line of JSON for each case that it has measured."""

import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

from benchmarks import answers, timing
from benchmarks.cases import CG_STEPS, Case
from benchmarks.contestants import CONTESTANTS

MARK = "measured: "


def _gatherer(under_mpiexec: bool) -> tuple[int, Callable[[Any], list[Any]]]:
    """This process's rank, and a function that gives every process's value."""
    if not under_mpiexec:
        return 0, lambda value: [value]
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allgather


def main(job: dict[str, Any]) -> None:
    contestant = CONTESTANTS[job["contestant"]]
    module = importlib.import_module(f"benchmarks.contestants.{contestant.module}")
    rank, gather = _gatherer(contestant.under_mpiexec)
    for case in (Case(**fields) for fields in job["cases"]):
        trial = module.prepare(case)
        samples, steps = timing.sample(
            trial, job["seconds"], job["repeats"], lambda seconds: max(gather(seconds))
        )
        if case.work == "cg_step":
            samples = [solve / CG_STEPS for solve in samples]
        wrong = sum(gather(answers.count_wrong(case, steps, trial.blocks())))
        del trial
        if rank == 0:
            print(MARK + json.dumps({"samples": samples, "wrong": wrong}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
