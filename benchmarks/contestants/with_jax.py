"""JAX's `shard_map` on CPU devices, with the loop inside `jit` and its state donated."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import answers, array_trials, first_result, launches, random_trials
from benchmarks.array_programs import is_array_work
from benchmarks.cases import CG_STEPS, RESCALE_PERIOD, Case, Trial

_FIRST_PSUM = """
import sys
import jax
import numpy as np
n = int(sys.argv[1])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", n)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
mesh = jax.sharding.Mesh(jax.devices(), ("x",))
f = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
result = np.asarray(jax.jit(f)(np.arange(n, dtype=float)))[0]
"""


@functools.cache
def _mesh(devices: int) -> Mesh:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)
    return Mesh(jax.devices(), ("x",))


def _step(work: str, first: jax.Array, step: jax.Array, x: jax.Array) -> jax.Array:
    rank, size = lax.axis_index("x"), lax.axis_size("x")

    def shifted(by: int) -> jax.Array:
        # On two devices both shifts are one permutation. Listed alike, XLA would make only one.
        sources = range(size)[::by]
        return lax.ppermute(x, "x", [(source, (source + by) % size) for source in sources])

    match work:
        case "all_reduce":
            return lax.psum(x, "x")
        case "all_gather":
            return lax.all_gather(x.reshape(size, -1)[(rank + 1) % size], "x", tiled=True)
        case "psum_scatter":
            return jnp.tile(lax.psum_scatter(x, "x", tiled=True), size)
        case "all_to_all":
            return lax.all_to_all(x, "x", 0, 0, tiled=True)
        case "ppermute":
            return shifted(1)
        case "halo_exchange":
            return jnp.maximum(shifted(1), shifted(-1))
        # JAX has neither of the next two on CPUs, so its users build them.
        case "pbroadcast":
            return lax.psum(jnp.where(rank == step % size, x, 0), "x")
        case "exclusive_scan":
            total, distance = x, 1
            while distance < size:
                pairs = [(source, source + distance) for source in range(size - distance)]
                total, distance = total + lax.ppermute(total, "x", pairs), 2 * distance
            return total - x + first
    raise ValueError(f"JAX has no {work}")


def _loop(case: Case, x: jax.Array, first: jax.Array, start: Any, stop: Any) -> jax.Array:
    step = functools.partial(_step, case.work, first)
    if case.work not in ("all_reduce", "psum_scatter"):
        return lax.fori_loop(start, stop, step, x)

    # The rescaling stays out of the inner loop, where a conditional would slow every step.
    def period(index: jax.Array, x: jax.Array) -> jax.Array:
        begin, end = index * RESCALE_PERIOD, (index + 1) * RESCALE_PERIOD
        x = lax.fori_loop(jnp.maximum(start, begin), jnp.minimum(stop, end), step, x)
        return lax.cond(end <= stop, lambda x: x * case.shrink, lambda x: x, x)

    return lax.fori_loop(start // RESCALE_PERIOD, (stop - 1) // RESCALE_PERIOD + 1, period, x)


def _solve(_: jax.Array, x: jax.Array) -> jax.Array:
    """CG from x = 0, with ones on the right-hand side. `x` has this device's rows."""
    size = lax.axis_size("x")
    down = [(source, source + 1) for source in range(size - 1)]
    up = [pair[::-1] for pair in down]

    def step(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x, r, p, rr = state
        rows = jnp.concatenate([lax.ppermute(p[-1:], "x", down), p, lax.ppermute(p[:1], "x", up)])
        columns = jnp.pad(p, ((0, 0), (1, 1)))
        q = 4 * p - columns[:, :-2] - columns[:, 2:] - rows[:-2] - rows[2:]
        alpha = rr / lax.psum(jnp.vdot(p, q), "x")
        r = r - alpha * q
        new_rr = lax.psum(jnp.vdot(r, r), "x")
        return x + alpha * p, r, r + new_rr / rr * p, new_rr

    r = 1 + 0 * x  # it depends on the last solve, or XLA would lift this one out of the loop
    return lax.fori_loop(0, CG_STEPS, step, (0 * x, r, r, lax.psum(jnp.vdot(r, r), "x")))[0]


def _cg_trial(case: Case, mesh: Mesh) -> Trial:
    x = jax.device_put(np.zeros((case.size, case.size)), NamedSharding(mesh, P("x")))
    solves = _compiled(lambda x, count: lax.fori_loop(0, count, _solve, x), mesh, (P("x"), P()))

    def advance(start: int, stop: int) -> None:
        nonlocal x
        x = solves(x, stop - start).block_until_ready()

    return Trial(advance, lambda: _blocks(x))


def _compiled(f: Callable[..., Any], mesh: Mesh, in_specs: Any, **options: Any) -> Any:
    mapped = jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=P("x"), check_vma=False)
    return jax.jit(mapped, **options)


def _blocks(x: jax.Array) -> dict[int, np.ndarray]:
    return {shard.device.id: np.asarray(shard.data) for shard in x.addressable_shards}


def array_backend(devices: int) -> array_trials.Backend:
    mesh = _mesh(devices)

    def put(x: np.ndarray, is_cut: bool) -> jax.Array:
        return jax.device_put(x, NamedSharding(mesh, P("x") if is_cut else P()))

    return array_trials.Backend(jnp, lax.fori_loop, jax.jit, put)


def prepare(case: Case) -> Trial:
    if is_array_work(case.work):
        return array_trials.trial(case, __name__)
    if case.work in ("cold_start", "warm_start"):
        return first_result.trial(case, _FIRST_PSUM, "JAX_COMPILATION_CACHE_DIR")
    mesh, length = _mesh(case.devices), case.size // 8
    if case.work in random_trials.DRAWS:
        jit = functools.partial(jax.jit, out_shardings=NamedSharding(mesh, P("x")))
        return random_trials.trial(case, jax.random, jit)
    if case.work == "cg_step":
        return _cg_trial(case, mesh)

    def sharded_input() -> jax.Array:
        return jax.make_array_from_callback(
            (case.devices * length,),
            NamedSharding(mesh, P("x")),
            lambda index: answers.block(case, (index[0].start or 0) // length),  # type: ignore[index]
        )

    x, first = sharded_input(), sharded_input() if case.work == "exclusive_scan" else None
    if case.work in ("launch_and_wait", "chained_launch"):
        return launches.trial(case, _compiled(lambda x: x + 1, mesh, P("x")), x, _blocks)
    specs = P("x"), P("x"), P(), P()
    loop = _compiled(functools.partial(_loop, case), mesh, specs, donate_argnums=0)

    def run_loop(start: int, stop: int) -> None:
        nonlocal x
        x = loop(x, first, start, stop).block_until_ready()

    return Trial(run_loop, lambda: _blocks(x))
