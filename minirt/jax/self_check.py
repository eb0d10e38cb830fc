"""A script that tries each way in which minirt depends on JAX, against NumPy's answers."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from minirt.client import Client
from minirt.jax.installation import install

_HOST = np.arange(1, 17, dtype=np.float32).reshape(4, 4)


def _expect(found: ArrayLike, expected: ArrayLike) -> None:
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)  # type: ignore[arg-type]


def _rows() -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))


def one_device() -> None:
    assert "minirt" in jax.devices("cpu")[0].client.platform_version
    _expect(jax.jit(jax.grad(lambda x: (x * x).sum()))(_HOST), 2 * _HOST)


def sharded_programs() -> None:
    x = jax.device_put(_HOST, _rows())
    _expect(jax.jit(lambda x: jnp.roll(x, 1, 0) @ x)(x), np.roll(_HOST, 1, 0) @ _HOST)
    mapped = jax.shard_map(mesh=_rows().mesh, in_specs=jax.P("x"), out_specs=jax.P())
    _expect(jax.jit(mapped(lambda x: jax.lax.psum(x, "x")))(x), _HOST[:2] + _HOST[2:])


def callbacks() -> None:
    _expect(jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(_HOST), -_HOST)


def custom_calls() -> None:
    square = _HOST @ _HOST.T + 100 * np.eye(4, dtype=np.float32)
    _expect(jnp.linalg.cholesky(square), np.linalg.cholesky(square))
    _expect(jnp.sort(jnp.linalg.eigvals(square).real), np.linalg.eigvalsh(square))
    _expect(jax.lax.lgamma(_HOST[0]), np.log([1, 1, 2, 6]))


def dlpack() -> None:
    _expect(jnp.from_dlpack(_HOST, copy=True), _HOST)


def donation() -> None:
    x = jnp.array(_HOST)
    _expect(jax.jit(jnp.negative, donate_argnums=0)(x), -_HOST)
    np.testing.assert_equal(x.is_deleted(), True)


def costs() -> None:
    lowered = jax.jit(jnp.matmul).lower(_HOST, _HOST)
    for stage in (lowered, lowered.compile()):
        _expect((stage.cost_analysis() or {}).get("flops", 0), 2 * 4**3)


if __name__ == "__main__":
    install(client=Client(2))
    for step in (one_device, sharded_programs, callbacks, custom_calls, dlpack, donation, costs):
        print(f"In its step {step.__name__}:", flush=True)
        step()
