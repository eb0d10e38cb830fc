"""minirt, with every check on. Its loops are in `minirt_kernels.py`."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

import minirt as mrt
import minirt.numpy as mnp
from benchmarks import (
    answers,
    array_trials,
    first_result,
    launches,
    random_trials,
    sharded_numerics,
)
from benchmarks.array_programs import is_array_work
from benchmarks.cases import Case, Trial
from benchmarks.contestants import minirt_kernels, state
from benchmarks.one_device import catalogue, trials
from minirt import P

_FIRST_PSUM = """
import sys
import numpy as np
import minirt as mrt
n = int(sys.argv[1])
mrt.set_default_client(mrt.Client(num_devices=n))
mesh = mrt.make_mesh((n,), ("x",))
f = mrt.shard_map(lambda x: mrt.psum(x, "x"), mesh=mesh, in_specs=mrt.P("x"), out_specs=mrt.P())
result = np.asarray(f(np.arange(n, dtype=float)))[0]
"""


@functools.cache
def _mesh(devices: int) -> mrt.Mesh:
    return mrt.make_mesh((devices,), ("x",), devices=mrt.Client(num_devices=devices).devices())


def _sharded(mesh: mrt.Mesh, blocks: list[np.ndarray]) -> mrt.Array:
    shape = len(blocks) * len(blocks[0]), *blocks[0].shape[1:]
    return mrt.make_array_from_callback(
        shape,
        mrt.NamedSharding(mesh, P("x")),
        lambda index: blocks[(index[0].start or 0) // len(blocks[0])],
    )


def _blocks(array: mrt.Array) -> dict[int, np.ndarray]:
    return {shard.device.id: np.asarray(shard.data) for shard in array.addressable_shards}


@functools.cache
def _loop(mesh: mrt.Mesh, name: str) -> Callable[..., Any]:
    return mrt.shard_map(
        getattr(minirt_kernels, name),
        mesh=mesh,
        in_specs=(P("x"), P("x"), P(), P(), P()),
        out_specs=P("x"),
        donate_argnums=(0, 1),
    )


def loop_trial(case: Case, mesh: mrt.Mesh) -> Trial:
    """A case whose steps are a loop in one launch on `mesh`, whose axis is "x"."""
    is_scalar = (case.work, case.size) == ("all_reduce", 8)
    loop = _loop(mesh, "scalar_all_reduce" if is_scalar else case.work)
    pairs = [state.initial(case, rank) for rank in range(case.devices)]
    a, b = (_sharded(mesh, list(blocks)) for blocks in zip(*pairs, strict=True))

    def advance(start: int, stop: int) -> None:
        nonlocal a, b
        a, b = loop(a, b, start, stop, case.shrink)
        a.block_until_ready()

    return Trial(advance, lambda: {r: state.answer(case, x) for r, x in _blocks(a).items()})


def _launch_trial(case: Case, mesh: mrt.Mesh) -> Trial:
    add_one = mrt.shard_map(lambda x: x + 1, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    x = _sharded(mesh, [answers.block(case, rank) for rank in range(case.devices)])
    return launches.trial(case, add_one, x, _blocks)


def _new_kernel() -> Callable[[np.ndarray], float]:
    floor = random.random()  # a new constant, so that no cache has this kernel

    def norm(x: np.ndarray) -> float:
        largest = max(mrt.pmax(np.abs(x).max(), "x"), floor)
        scaled = x / largest
        mrt.barrier("x")
        return largest * np.sqrt(mrt.psum(scaled * scaled, "x").sum())

    return norm


def _compile_trial(mesh: mrt.Mesh) -> Trial:
    norms = []

    def advance(start: int, stop: int) -> None:
        for _ in range(start, stop):
            kernel = mrt.shard_map(_new_kernel(), mesh=mesh, in_specs=P("x"), out_specs=P())
            norms.append(float(kernel(np.arange(8.0))))

    return Trial(advance, lambda: {0: np.unique(norms)})


def array_backend(devices: int) -> array_trials.Backend:
    mrt.set_mesh(_mesh(devices))

    def put(x: np.ndarray, is_cut: bool) -> mrt.Array:
        return mnp.asarray(x, device=P("x") if is_cut else P())

    return array_trials.Backend(mnp, mrt.fori_loop, mrt.jit, put)


def prepare(case: Case) -> Trial:
    if case in sharded_numerics.CASES:
        return sharded_numerics.minirt_trial(case, _mesh(case.devices))
    if catalogue.is_listed(case):
        return trials.numpy_trial(case, mnp, mrt.block_until_ready)
    if is_array_work(case.work):
        return array_trials.trial(case, __name__)
    if case.work in ("cold_start", "warm_start"):
        return first_result.trial(case, _FIRST_PSUM, "MINIRT_CACHE_DIR")
    mesh = _mesh(case.devices)
    if case.work in random_trials.DRAWS:
        mrt.set_mesh(mesh)
        return random_trials.trial(case, mrt.random, mrt.jit, device=P("x"))
    if case.work in ("launch_and_wait", "chained_launch"):
        return _launch_trial(case, mesh)
    return _compile_trial(mesh) if case.work == "compile" else loop_trial(case, mesh)
