"""`jax.jit` on one device, which XLA may spread over all cores."""

import jax

from benchmarks import array_trials, random_trials
from benchmarks.cases import Case, Trial
from benchmarks.contestants import with_jax


def array_backend(devices: int) -> array_trials.Backend:
    return with_jax.array_backend(1)


def prepare(case: Case) -> Trial:
    if case.work in random_trials.DRAWS:
        jax.config.update("jax_enable_x64", True)
        return random_trials.trial(case, jax.random, jax.jit)
    return array_trials.trial(case, __name__)
