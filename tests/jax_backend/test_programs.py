"""JAX programs give XLA's answers, on one device and cut over a mesh."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import P, lax
from jax._src.lax import parallel
from jax_worker import on_minirt

import minirt.jax


def _mlp_gradient(x):
    def loss(w):
        return jax.nn.log_softmax(jax.nn.gelu(x @ w) @ w.T)[:, 0].mean()

    return jax.value_and_grad(loss)(x.T / 4)


def _base_two(x):
    z = x + 1j * x[::-1]
    return jnp.exp2(x), jnp.log2(abs(x)), jnp.exp2(z), jnp.log2(z)


def _attention(x):
    q = x.reshape(2, 4, 2, 6)
    return jax.nn.dot_product_attention(q, q * 0.5, q + 1, is_causal=True)


def _convolution(x):
    def loss(image):
        y = lax.conv(image, x[:6, :6].reshape(2, 2, 3, 3), (1, 2), "SAME")
        pooled = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 1), "VALID")
        return (pooled**2).sum()

    return jax.value_and_grad(loss)(x.reshape(2, 2, 4, 6))


def _control_flow(x):
    def step(carry, row):
        return lax.cond(row[0] > 0, jnp.add, jnp.subtract, carry, row), carry.max()

    shrunk = lax.while_loop(lambda v: jnp.abs(v).sum() > 1, lambda v: v / 2, x)
    return lax.scan(step, x[0], x), shrunk, lax.switch(jnp.argmax(x) % 2, [jnp.sin, jnp.cos], x)


def _indexing(x):
    rows = jnp.array([7, 0, 0, 3, 11])
    moved = lax.dynamic_update_slice(x, x[:2, :3], (jnp.argmin(x[0]), 10))
    return x.at[rows].get(mode="fill", fill_value=-1), x.at[rows].add(1.0, mode="drop"), moved


def _random(x):
    first, second = jax.random.split(jax.random.key(7))
    noise = jax.random.normal(first, x.shape, x.dtype)
    return x + noise, jax.random.randint(second, (5,), 0, 100), jax.random.permutation(first, 9)


def _factorisations(x):
    square = x @ x.T + jnp.eye(8, dtype=x.dtype)
    return (
        jnp.linalg.cholesky(square),
        jnp.linalg.solve(square, x),
        jnp.linalg.eigvalsh(square),
        jnp.linalg.svd(x, compute_uv=False),
        jnp.abs(jnp.linalg.qr(x.T)[1]),
    )


def _other_types(x):
    whole = (x * 100).astype(jnp.int64)
    z = lax.complex(x, -x / 2)
    halves = (x.astype(jnp.bfloat16) * 2).astype(x.dtype), x.astype(jnp.float16).max(0)
    return whole // 7, whole % 5 << 40, whole.astype(jnp.int32) ^ 3, jnp.exp(z) / z.conj(), halves


PROGRAMS = {
    "standardise": lambda x: (x - x.mean(0)) / x.std(0),
    "special": lambda x: (jax.scipy.special.erf(x), jnp.arctan2(x, 2.0), lax.lgamma(x * x + 1)),
    "stencil": lambda x: jnp.roll(x, 1, 0) + jnp.pad(x, ((0, 0), (2, 0)))[:, :-2] - x[::-1],
    "sort": lambda x: (jnp.sort(x, 0), jnp.argsort(x), lax.top_k(x, 3), jnp.cumsum(x, 0)),
    "fft": lambda x: (jnp.fft.fft(x, axis=0), jnp.fft.irfft(jnp.fft.rfft(x))),
    "einsum": lambda x: jax.vmap(jnp.outer)(x, x).sum(1) + jnp.einsum("ij,ik->jk", x, x)[0],
    "empty": lambda x: (x[:0].sum(0), x[:, :0], jnp.isnan(x).any()),
    "mlp": _mlp_gradient,
    "attention": _attention,
    "base two": _base_two,
    "convolution": _convolution,
    "control flow": _control_flow,
    "indexing": _indexing,
    "random": _random,
    "factorisations": _factorisations,
    "other types": _other_types,
}

COLLECTIVES = {
    "reductions": lambda x: lax.psum(x, "x") + lax.pmax(x, ("x", "y")) * lax.pmin(x, "y"),
    "groups": lambda x: lax.psum(x, ("x", "y"), axis_index_groups=[[0, 3], [1, 2]]),
    "permute": lambda x: lax.ppermute(x, "y", [(0, 1)]) + lax.axis_index("x"),
    "gather": lambda x: lax.all_gather(x, ("y", "x"), axis=1, tiled=True),
    "scatter": lambda x: lax.psum_scatter(x, "x", scatter_dimension=1, tiled=True),
    "all to all": lambda x: lax.all_to_all(x, "y", 0, 1, tiled=True),
    "loop": lambda x: lax.fori_loop(0, 20, lambda _, v: v / 2 + lax.pmean(v, "y") / 2, x),
    "asynchronous": lambda x: parallel.all_gather_start(x, "x", tiled=True).done(),
    "float8": lambda x: lax.pmax(lax.all_gather(x.astype(jnp.float8_e5m2), "x"), "y").astype(
        x.dtype
    )[1],
    "gradient": jax.grad(lambda x: lax.psum(jnp.sin(lax.all_gather(x, "x")).sum(), "y")),
}


def _mesh(devices):
    return jax.sharding.Mesh(np.reshape(devices, (2, 2)), ("x", "y"))


def _compare(run):
    """`run(devices, x)` on minirt's devices and on XLA's."""
    x = np.random.default_rng(0).standard_normal((8, 12), np.float32)
    ours, theirs = (jax.tree.leaves(run(each, x)) for each in (jax.devices(), _xla_devices()))
    for found, expected in zip(ours, theirs, strict=True):
        assert "minirt" in found.addressable_shards[0].device.client.platform_version
        assert "minirt" not in expected.addressable_shards[0].device.client.platform_version
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.sharding.shard_shape(found.shape) == expected.sharding.shard_shape(found.shape)
        tolerance = 1e-4 if jnp.issubdtype(found.dtype, jnp.inexact) else 0
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def _xla_devices():
    return minirt.jax.xla_devices(4)


@pytest.mark.parametrize("name", PROGRAMS)
@on_minirt
def test_a_whole_program(name):
    _compare(lambda devices, x: jax.jit(PROGRAMS[name])(jax.device_put(x, devices[1])))


@pytest.mark.parametrize("name", PROGRAMS)
@on_minirt
def test_an_automatically_sharded_program(name):
    def run(devices, x):
        sharded = jax.device_put(x, jax.NamedSharding(_mesh(devices), P("x", "y")))
        return jax.jit(PROGRAMS[name])(sharded)

    _compare(run)


@pytest.mark.parametrize("name", COLLECTIVES)
@on_minirt
def test_collectives_in_shard_map(name):
    def run(devices, x):
        specs = {"in_specs": P("x", "y"), "out_specs": P("x", "y"), "check_vma": False}
        return jax.jit(jax.shard_map(COLLECTIVES[name], mesh=_mesh(devices[::-1]), **specs))(x)

    _compare(run)


@on_minirt
def test_pmap_and_shard_map_on_one_device():
    def run(devices, x):
        one = jax.sharding.Mesh(devices[2:3], "i")
        alone = jax.shard_map(lambda v: lax.psum(v, "i"), mesh=one, in_specs=P("i"), out_specs=P())
        mapped = jax.pmap(lambda v: v / lax.psum(v, "i"), "i", devices=devices)
        return jax.jit(alone)(x), mapped(np.abs(x[:4]))

    _compare(run)


@on_minirt
def test_ragged_all_to_all():
    """XLA has none on a CPU. In each group, a member sends two runs of rows to each member."""
    rng, groups = np.random.default_rng(0), [[3, 0], [1, 2]]
    x, expected = rng.standard_normal((4, 5, 3)), np.full((4, 9, 3), -1.0)
    starts, counts = rng.integers(0, 4, (4, 4)), rng.integers(0, 3, (4, 4))
    places, arriving = np.zeros_like(starts), np.zeros_like(counts)
    for group in groups:
        for i, j, run in np.ndindex(2, 2, 2):
            sent, received = (group[i], 2 * j + run), (group[j], 2 * i + run)
            places[sent], arriving[received] = 1 + 2 * received[1], counts[sent]
            rows = x[group[i], starts[sent] :][: counts[sent]]
            expected[group[j], places[sent] :][: len(rows)] = rows

    def exchange(*operands):
        return lax.ragged_all_to_all(*operands, axis_name="i", axis_index_groups=groups)

    mesh = jax.sharding.Mesh(jax.devices(), "i")
    operands = x, np.full_like(expected, -1), starts, counts, places, arriving
    mapped = jax.shard_map(exchange, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    found = jax.jit(mapped)(*map(np.concatenate, operands))
    np.testing.assert_array_equal(found, np.concatenate(expected))


@on_minirt
def test_bodies_with_conditions_and_loops():
    """XLA aborts on these."""

    def larger(a, b):
        return lax.switch(jnp.int32(a < b) * 7, [lambda: a, lambda: -a, lambda: b])

    def doubled(a):  # The loop would not end for the elements that skip it.
        return lax.cond(
            a > 0, lambda: lax.while_loop(lambda v: v < 8, lambda v: 2 * v, a), lambda: a
        )

    def program(x, whole, z):
        return (
            *(lax.reduce(x, -np.inf, larger, [axis]) for axis in (0, 1)),
            lax.reduce(whole, 0, jnp.gcd, [1]),
            x.at[rows].apply(doubled)[rows],
            z.at[rows].apply(lambda z: jnp.log1p(jnp.exp(z)))[rows],
        )

    x, rows = np.random.default_rng(0).standard_normal((8, 13)), np.array([5, 0])
    whole, z = (x * 9).astype(np.int64) * np.arange(8)[:, None], x + 1j * x[::-1]
    expected = (
        x.max(0),
        x.max(1),
        np.gcd.reduce(whole, 1),
        np.where(x > 0, 16 * np.frexp(x)[0], x)[rows],
        np.log1p(np.exp(z))[rows],
    )
    for found, wanted in zip(jax.jit(program)(x, whole, z), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-12)
