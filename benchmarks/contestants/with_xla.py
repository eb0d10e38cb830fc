"""JAX as it comes: one CPU device, which XLA may spread over all cores."""

import jax

from benchmarks.cases import Case, Trial
from benchmarks.one_device import trials


def prepare(case: Case) -> Trial:
    jax.config.update("jax_platforms", "cpu")
    return trials.jax_trial(case)
