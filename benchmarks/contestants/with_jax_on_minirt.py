"""The very programs of `with_jax`, with minirt as JAX's backend."""

import minirt.jax
from benchmarks import array_trials
from benchmarks.array_programs import is_array_work
from benchmarks.cases import Case, Trial
from benchmarks.contestants import with_jax
from benchmarks.one_device import catalogue, trials


def array_backend(devices: int) -> array_trials.Backend:
    minirt.jax.install(devices)
    return with_jax.array_backend(devices)


def prepare(case: Case) -> Trial:
    if catalogue.is_listed(case):
        minirt.jax.install()
        return trials.jax_trial(case)
    if is_array_work(case.work):
        return array_trials.trial(case, __name__)
    minirt.jax.install(case.devices)
    return with_jax.prepare(case)
