"""NumPy itself, with as many BLAS threads as it likes."""

import numpy as np

from benchmarks import array_trials, sharded_numerics
from benchmarks.array_programs import python_loop
from benchmarks.cases import Case, Trial
from benchmarks.one_device import catalogue, trials


def array_backend(devices: int) -> array_trials.Backend:
    return array_trials.Backend(np, python_loop, lambda f: f, lambda x, _: x, lambda x: x)


def prepare(case: Case) -> Trial:
    if case in sharded_numerics.DENSE:
        return sharded_numerics.peer_trial(case)
    if catalogue.is_listed(case):
        return trials.numpy_trial(case, np, lambda x: x)
    return array_trials.trial(case, __name__)
