"""Trials on one device. The peer's answer is the right one."""

import functools
import importlib
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

from benchmarks.cases import Case, Trial
from benchmarks.one_device import catalogue, small_calls
from benchmarks.one_device.workload import Inputs, Workload

_LEAST_SCALE = 1e-3
"""An answer that is all smaller than this is taken for the rounding noise of a zero."""


def repeated(call: Callable[[], Any], leaves: Callable[[Any], list[Any]]) -> Trial:
    latest = {}

    def advance(start: int, stop: int) -> None:
        for _ in range(start, stop):
            latest.clear()
            latest[0] = call()

    return Trial(advance, lambda: dict(enumerate(map(np.asarray, leaves(latest[0])))))


def numpy_trial(case: Case, xp: Any, wait: Callable[[Any], Any]) -> Trial:
    if case.work in small_calls.STATEMENTS:
        return small_calls.trial(case.work, xp)
    (function, operands), side = catalogue.NUMPY_OPERATIONS[case.work]
    arrays = [wait(xp.array(x)) for x in operands(Inputs("float64"), side)]
    return repeated(
        lambda: wait(function(xp, *arrays)), lambda x: [*x] if isinstance(x, tuple) else [x]
    )


def jax_trial(case: Case) -> Trial:
    """On JAX's default device, with its default of 32 bits."""
    import jax

    if case.work in catalogue.LONG_PROGRAMS:
        return _first_call_trial(catalogue.LONG_PROGRAMS[case.work])
    if case.work in catalogue.JAX_OPERATIONS:
        (function, operands), side = catalogue.JAX_OPERATIONS[case.work]
        workload = Workload(functools.partial(function, jax), operands(Inputs(), side))
    else:
        name = case.work.removeprefix(catalogue.CORES)
        module = importlib.import_module(f"{__package__}.{catalogue.PROGRAMS[name]}")
        workload = getattr(module, name)()
    compiled, arguments = jax.jit(workload.function), jax.device_put(workload.arguments)
    return repeated(lambda: jax.block_until_ready(compiled(*arguments)), jax.tree.leaves)


def _first_call_trial(count: int) -> Trial:
    """Each sample traces, compiles and runs a new chain, which no cache has seen."""
    import jax

    draw, latest = Inputs(), {}
    x = jax.device_put(draw.normal(1000))

    def measure() -> float:
        factors, rest = 0.5 + 0.4 * draw.uniform(count // 4), np.float32(0.6)

        def chain(y: jax.Array) -> jax.Array:
            for factor in factors:
                y = jax.lax.add(jax.lax.mul(jax.lax.sin(y), factor), jax.lax.mul(y, rest))
            return y

        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, MINIRT_CACHE_DIR=folder),
        ):
            start = time.perf_counter()
            latest[0] = np.asarray(jax.jit(chain)(x))
            return time.perf_counter() - start

    return Trial(lambda start, stop: None, lambda: latest, measure=measure)


def count_wrong(
    case: Case, found: Mapping[int, np.ndarray], right: Mapping[int, np.ndarray]
) -> int:
    """Integers must be equal. Floats may differ by the root of their precision, as a share of the
    array's largest: sums are taken in other orders, and errors pass through many steps."""
    if found.keys() != right.keys():
        return sum(x.size for x in right.values()) or 1
    wrong = 0
    for x, y in ((found[key], right[key]) for key in right):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            wrong += y.size
        elif y.dtype.kind in "biu":
            wrong += np.count_nonzero(x != y)
        else:
            share = catalogue.tolerance(case) or 4 * float(ml_dtypes.finfo(y.dtype).eps) ** 0.5
            x, y = (z.astype(np.float32) if z.itemsize < 4 else z for z in (x, y))
            limit = min(share, 0.02) * abs(y).max(initial=_LEAST_SCALE)
            wrong += np.count_nonzero(~(abs(x - y) <= limit))
    return int(wrong)
