"""No running total stalls: every kind of accumulation, at lengths that stall narrow floats."""

import ml_dtypes
import numpy as np
import pytest
from ir_running import assert_matches_interpreter, build, geometry, run, window_sums
from jax_worker import DEVICES, on_minirt

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

N = 6000
HALVES = ["float16", "bfloat16"]
NARROW = [*HALVES, "float8_e4m3fn", "float8_e5m2"]
TERM = 2.0**-6


def assert_rounded_once(found, exact, dtype):
    """Each answer is within a unit in the last place of the exact one."""
    tolerance = float(ml_dtypes.finfo(dtype).eps)
    for name, wanted in exact.items():
        assert found[name].dtype == dtype, name
        np.testing.assert_allclose(np.asarray(found[name], float), wanted, tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", NARROW)
@on_minirt
def test_accumulations_of_jax(dtype):
    import jax
    import jax.numpy as jnp
    from jax import lax

    def add_pairs(a, b):
        return a[0] + b[0], a[1] + b[1]

    def accumulate(x, factors):
        zero, one, matrix = np.zeros((), dtype), np.ones((), dtype), jnp.stack([x] * 3, 1)
        ones, bins = jnp.ones_like(matrix), jnp.zeros(N, int)

        return {
            "cumsum": lax.cumsum(x),
            "reversed": lax.cumsum(x, reverse=True),
            "columns": lax.cumsum(matrix, 0)[:, 1],
            "cumprod": lax.cumprod(factors)[-1],
            "cumlogsumexp": lax.cumlogsumexp(x)[-1],
            "reduce": lax.reduce(matrix, zero, lax.add, (0,)),
            "pair": lax.reduce((x, x), (zero, zero), add_pairs, (0,))[0],
            "prod": lax.reduce(factors, one, lax.mul, (0,)),
            "long window": lax.reduce_window(x, zero, lax.add, (N // 2,), (1,), "VALID"),
            "strided window": lax.reduce_window(x, zero, lax.add, (N // 2,), (1000,), "VALID"),
            "dot": x @ ones[:, 0],
            "matmul": matrix.T @ ones,
            "convolution": lax.conv(x[None, None], ones.T[:, None], (1,), "VALID"),
            "segment_sum": jax.ops.segment_sum(x, bins, 2)[0],
            "rows": jnp.zeros((50_000, 3), dtype).at[bins].add(matrix)[0],
            "multiply_at": jnp.ones(1, dtype).at[bins[: len(factors)]].multiply(factors),
        }

    x, factors = np.full(N, TERM, dtype), near_one(dtype)
    found, running = jax.jit(accumulate)(x, factors), TERM * np.arange(1, N + 1)
    exact = dict.fromkeys(found, N * TERM)
    exact |= {"cumsum": running, "reversed": running[::-1], "columns": running}
    exact |= dict.fromkeys(["cumprod", "prod", "multiply_at"], factors.astype(float).prod())
    exact |= dict.fromkeys(["long window", "strided window"], N * TERM / 2)
    assert_rounded_once(found, exact | {"cumlogsumexp": np.log(N) + TERM}, dtype)


def near_one(dtype):
    """Factors whose product is near 1, but drifts away if each step rounds."""
    eps = float(ml_dtypes.finfo(dtype).eps)
    return np.tile([1 + eps, 1 - eps], int(0.5 / eps**2) if eps > 0.01 else 3000).astype(dtype)


@pytest.mark.parametrize("dtype", NARROW)
@on_minirt
def test_collectives_of_jax_round_once(dtype):
    import jax
    from jax import lax

    # Each of the small terms is too small to change the large one.
    eps = float(ml_dtypes.finfo(dtype).eps)
    x = np.repeat([1] + [eps / 2] * (DEVICES - 1), DEVICES).reshape(DEVICES, -1).astype(dtype)
    found = jax.pmap(lambda x: (lax.psum(x, "i"), lax.psum_scatter(x, "i")), "i")(x)
    for total in found:
        assert (np.asarray(total) == x.astype(float).sum(0)[0].astype(dtype)).all()


@on_minirt
def test_a_float32_scan_counts_past_its_24_bits():
    import jax.numpy as jnp

    x = jnp.ones(N, jnp.float32).at[0].set(2**24)
    assert jnp.cumsum(x)[-2] == 2**24 + N - 2
    assert jnp.cumsum(x * (1 + 1j))[-2] == (2**24 + N - 2) * (1 + 1j)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("devices", [1, 3])
def test_accumulations_of_minirt_numpy(dtype, devices):
    @mrt.jit
    def accumulate(x, matrix, factors, bins):
        binned = mnp.zeros(2, dtype)
        np.add.at(binned, bins, x)
        return {
            "cumsum": mnp.cumsum(x),
            "columns": mnp.cumsum(matrix, 0)[:, 1],
            "cumprod": mnp.cumprod(factors)[-1],
            "prod": mnp.prod(factors),
            "sum": mnp.sum(matrix, 0),
            "mean": mnp.mean(matrix, 0) * N,
            "dot": x @ mnp.ones_like(x),
            "matmul": matrix.T @ mnp.ones_like(matrix),
            "add.at": binned[0],
        }

    x, factors = np.full(N, TERM, dtype), near_one(dtype)
    with mrt.make_mesh((devices,), ("x",)):
        arguments = x, np.stack([x] * 3, 1), factors, np.zeros(N, int)
        found = accumulate(*(mnp.asarray(each, device=P("x")) for each in arguments))
    exact = dict.fromkeys(found, N * TERM)
    exact |= dict.fromkeys(["cumsum", "columns"], TERM * np.arange(1, N + 1))
    exact |= dict.fromkeys(["cumprod", "prod"], factors.astype(float).prod())
    assert_rounded_once(found, exact, dtype)


def test_the_interpreter_accumulates_alike(client):
    def accumulate(b, x):
        step = b.element(x, 0, 0)
        return [
            *b.cumulative([x], 0, lambda p, q: b.elementwise("add", p, step), reverse=True),
            *b.cumulative([x], 1, "add"),
            window_sums(b, x, (600, 2), (7, 1)),
            *b.all_reduce([x], [range(3)], "add"),
        ]

    x = np.ones((700, 1030), "bfloat16")
    assert_matches_interpreter(client, build(accumulate, x, dynamic=True), [[x]] * 3)


def test_an_element_that_wins_many_windows_gets_all_their_gradients(client):
    def scatter(b, x, gradients):
        zero, padded = b.constant(0, x.dtype), geometry(1, padding=((599, 599),))
        return b.select_and_scatter(
            x, gradients, zero, lambda p, q: b.compare("GE", p, q), "add", [600], padded
        )

    arguments = np.ones(1, ml_dtypes.bfloat16), np.ones(600, ml_dtypes.bfloat16)
    assert run(client, build(scatter, *arguments), *arguments)[0] == 600


@pytest.mark.parametrize(("length", "dynamic"), [(2, False), (5000, False), (5000, True)])
def test_a_histogram_that_a_loop_adds_up_does_not_stall(client, length, dynamic):
    def count(b, total, bins):
        def step(i, total):
            (counts,) = b.scatter(
                [b.full(total.shape, 0, total.dtype)],
                bins,
                [b.full(bins.shape, 1, total.dtype)],
                "add",
                update_window_dims=[],
                inserted_window_dims=[0],
                scatter_dims_to_operand_dims=[0],
                index_vector_dim=1,
            )
            return b.size_add(i, 1), b.elementwise("add", total, counts)

        def goes_on(i, _):
            return b.compare("LT", i, b.constant(9))

        return b.while_loop(goes_on, step, [b.constant(0), total])[1:]

    arguments = np.full(length, 2**24, np.float32), np.append(np.arange(200) % 2, [-1, length])
    (found,) = run(client, build(count, *arguments, dynamic=dynamic), *arguments)
    assert found.tolist() == [2**24 + 900] * 2 + [2**24] * (length - 2)
