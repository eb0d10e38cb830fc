"""Arrays and functions that pass between JAX and minirt."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_worker import on_minirt

import minirt as mrt
from minirt import P, ShapeSpec
from minirt.jax import from_jax, kernel, kernels, native, to_jax


def _addresses(x):
    return {shard.device.id: np.asarray(shard.data).ctypes.data for shard in x.addressable_shards}


@on_minirt
def test_arrays_keep_their_memory_and_sharding():
    mesh = mrt.Mesh(np.reshape(mrt.devices()[::-1], (2, 2)), ("x", "y"))
    host = np.arange(32.0).reshape(4, 8)
    ours = mrt.device_put(host, mrt.NamedSharding(mesh, P(None, ("y", "x"))))
    theirs = to_jax(ours)
    assert theirs.sharding.spec == jax.P(None, ("y", "x"))
    assert _addresses(theirs) == _addresses(ours) and np.array_equal(theirs, host)
    doubled = theirs * 2
    back = from_jax(doubled)
    assert back.sharding == ours.sharding and _addresses(back) == _addresses(doubled)
    doubled.delete()
    assert np.array_equal(back, 2 * host)
    scalar = from_jax(jax.device_put(jnp.bfloat16(3), jax.devices()[2]))
    assert to_jax(scalar).device.id == 2 and to_jax(scalar) == 3


@on_minirt
def test_donating_a_shared_array_leaves_the_other_alone():
    ours = mrt.device_put(np.ones(100))
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(to_jax(ours)).sum() == 200
    assert np.asarray(ours).sum() == 100


@on_minirt
def test_what_jax_cannot_hold():
    rows = mrt.NamedSharding(mrt.make_mesh((4,), ("x",)), P("x"))
    with pytest.raises(ValueError, match="JAX needs equal ones"):
        to_jax(mrt.device_put(np.ones(6), rows))
    with jax.enable_x64(False):
        narrow = to_jax(mrt.device_put(np.arange(8.0), rows))
        assert narrow.dtype == np.float32 and narrow.sum() == 28


def _running_max(x, floor):
    out = np.empty_like(x)
    for i in range(len(x)):
        floor = max(floor, x[i])
        out[i] = floor
    if floor > 100:
        raise ValueError("too large")
    return out, floor


@on_minirt
def test_a_kernel_under_jit_scan_and_vmap():
    f = kernel(_running_max, lambda x, floor: (x, floor))
    x = np.random.default_rng(0).normal(size=(3, 5))
    last, rows = jax.jit(lambda v: jax.lax.scan(lambda c, row: f(row, c)[::-1], -9.0, v))(x)
    assert last == x.max() and np.array_equal(rows.ravel(), np.maximum.accumulate(x.ravel()))
    assert np.array_equal(jax.vmap(f, (0, None))(x, -9.0)[0], np.maximum.accumulate(x, 1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: too large"):
        f(x[0], 101.0)[0].block_until_ready()
    with pytest.raises(ValueError, match="out_shapes says"):
        kernel(_running_max, ShapeSpec((5,), np.float32))(x[0], 0.0)


@on_minirt
def test_a_kernels_collectives_use_the_axes_of_shard_map():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[::-1], (2, 2)), ("x", "y"))
    total = kernel(lambda x: mrt.psum(x, "y"), lambda x: x)
    swap = kernel(lambda x: mrt.ppermute(x, "x", ((0, 1), (1, 0))), lambda x: x)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x", "y"), out_specs=jax.P("x"))
    def run(block):
        return total(jax.lax.fori_loop(0, 3, lambda _, v: swap(v), block))

    x = np.arange(4.0).reshape(2, 2)
    assert np.array_equal(run(x), x[::-1].sum(1, keepdims=True))


@pytest.mark.parametrize("interpret", [False, True])
@on_minirt
def test_a_jax_gradient_in_a_kernels_loop(interpret):
    def loss(parameters, x):
        w, b = parameters
        return jnp.mean((jnp.tanh(x @ w) + b - 1) ** 2)

    parameter_specs = ShapeSpec((3,), np.float32), ShapeSpec((), np.float32)
    gradient = native(jax.value_and_grad(loss), parameter_specs, ShapeSpec((5, 3), np.float32))

    def train(x):
        w, b = np.zeros(3), 0.0
        for _ in range(10):
            _, (dw, db) = gradient((w, b), x[::-1])
            w, b = w - 0.1 * mrt.pmean(dw, "x"), b - 0.1 * mrt.pmean(db, "x")
        return w, b

    mesh, x = mrt.make_mesh((4,), ("x",)), np.random.default_rng(0).random((20, 3), np.float32)
    run = mrt.shard_map(train, mesh=mesh, in_specs=P("x"), out_specs=P(), interpret=interpret)
    w, b = np.zeros(3), 0.0
    for _ in range(10):
        y = np.tanh(x @ w)
        error = 2 * (y + b - 1) / len(x)
        w, b = w - 0.1 * x.T @ (error * (1 - y * y)), b - 0.1 * error.sum()
    for found, expected in zip(run(x), (w, b), strict=True):
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"Argument 2 of loss must have the shape \(5, 3\)"):
        np.asarray(run(x[:16])[0])


@on_minirt
def test_a_kernel_gets_dicts_lists_and_python_numbers_as_python_would():
    def step(p, rate):
        return {"w": p["w"] * rate, "b": [p["b"][0] * 0.5]}

    p = {"b": [jnp.ones(1, "f4")], "w": jnp.arange(3, dtype="f4")}
    found = jax.jit(kernel(step, lambda p, rate: p))(p, 2)
    assert jax.tree.map(lambda x: (x.dtype, x.tolist()), found) == {
        "w": (np.float32, [0, 2, 4]),
        "b": [(np.float32, [0.5])],
    }


@on_minirt
def test_a_kernel_that_jax_has_dropped_is_freed():
    table = np.ones(300_000, np.float32)  # too large to be a constant of the code
    before = set(kernels._calls)
    f = jax.jit(kernel(lambda x: x + table[-1], lambda x: x))
    assert f(jnp.zeros(1)).tolist() == [1]
    [digest] = set(kernels._calls) - before
    del f
    jax.clear_caches()
    gc.collect()
    assert digest not in kernels._calls
