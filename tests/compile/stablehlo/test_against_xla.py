"""JAX programs, read from their StableHLO and then interpreted or compiled, against XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from jax.experimental import sparse
from jax.scipy import special

from minirt.compile import ir
from minirt.compile.ir.interpreter import interpret
from minirt.compile.library.registry import interpret_custom_call
from minirt.compile.stablehlo import read_module

PROGRAMS = {}
RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float64):
    real, imag = RNG.normal(size=(2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def integers(high, *shape, dtype=np.int32):
    return RNG.integers(-2, high, shape).astype(dtype)


def program(*arguments, name=""):
    def register(function):
        PROGRAMS[function.__name__ + name] = function, arguments
        return function

    return register


EDGES = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 0.5, -1.5, 2.5, 3e9, -1e20, -np.nan, 1])


@program(np.int32([7, -7, 7, -(2**31), 0, 1, -1]), np.int32([2, 2, 0, -1, 33, 32, -3]))
def integer_edges(x, y):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    binary = [f(x, y) for f in (lax.div, lax.rem, *shifts, lax.mulhi)]
    return *binary, lax.clz(x), lax.population_count(x), lax.sign(x), lax.abs(x)


@program(EDGES.astype(np.float32))
def float_edges(x):
    rounded = lax.round(x), jnp.rint(x), lax.reduce_precision(x, 5, 2), lax.sign(x)
    converted = [x.astype(dtype) for dtype in (np.int32, np.uint8, bool, jnp.bfloat16)]
    return *rounded, *converted, jnp.maximum(x, 1), jnp.nextafter(x[5:8], 9), x.view(np.uint8)


@program(np.float32([0.0, -0.0, 0.0, -0.0, 2, -2]), np.float32([0.0, 0.0, -0.0, -0.0, 2, 1]))
def signed_zeros(x, y):
    pairs = [(x.astype(dtype), y.astype(dtype)) for dtype in (np.float32, jnp.bfloat16)]
    results = [f(*pair) for pair in pairs for f in (lax.max, lax.min)] + [lax.clamp(y, x, y + 3)]
    return [(each, jnp.signbit(each)) for each in results]


@program(RNG.uniform(0.1, 0.9, 19), normal(5, dtype=np.complex128))
def special_functions(x, z):
    real = special.erf, special.erfinv, special.gammaln, special.digamma, jnp.arcsin, jnp.cosh
    both = jnp.exp, jnp.log1p, jnp.sqrt, jnp.tanh, jnp.sin, lax.rsqrt, lax.logistic, jnp.sign
    binary = z**z, lax.atan2(z, z[::-1])
    return [f(x) for f in real + both], [f(z) for f in both], binary, special.gammainc(x, x)


@program(np.array([0.0, -0.0, 0.3, -3, 1e200, np.inf, -np.inf, np.nan]), normal(70, 90))
def constant_powers_and_long_stacks(x, y):
    stacks = [jnp.stack([y + i for i in range(count)], -1) for count in (5, 9)]
    return [x**n for n in (1.0, 2.0, 3.0, -1.0, 0.5, 1.5)], abs(x) ** -0.5, stacks


PARTS = np.array([0.0, -0.0, 0.5, -3, 800, -800, np.inf, -np.inf])


@program(np.array([complex(real, imag) for real in PARTS for imag in PARTS]))
def complex_edges(z):
    results = [f(z) for f in (lax.expm1, lax.rsqrt, lax.tan, lax.tanh)]
    results += z[:, None] / z, lax.logistic(z.reshape(8, 8)[:, :6])
    return [(w.real, w.imag) for w in results]


@program(np.array([0, 1, np.inf, -2, 1e-200j, 3 - 1e200j]), normal(6, dtype=np.complex128))
def complex_powers(z, w):
    return z**0.0, z**0.5, z[1:] ** -0.5, z[1] ** (w * np.nan), z[3:5] ** (w[3:5] / 8), 2**w


@program(normal(3, dtype=np.complex64), normal(3, dtype=jnp.bfloat16))
def constants(z, h):
    many = np.arange(120) * (1 + 0.1j)  # printed as bytes, but not yet made an argument
    return (
        z + np.complex64([1e-3 + 2j, np.inf, -1j]),
        h * np.array([1.5, np.nan, -3e30], jnp.bfloat16),
        z[0] * many.astype(np.complex64),
        h[0] + many.real.astype(jnp.bfloat16),
    )


@program(normal(4, 5, 6), np.int32(3))
def movement(x, i):
    return (
        lax.pad(x, 9.0, [(1, -1, 0), (-2, 3, 2), (0, 0, 1)]),
        jnp.concatenate([x[::2, ::-1], x[1:2]]).transpose(2, 0, 1),
        lax.dynamic_slice(x, (i, i, -i), (2, 3, 4)),
        lax.dynamic_update_slice(x, x[:2, :2, :2], (i, i, i)),
    )


@program(normal(6, 20), np.int32(1))
def control_flow(x, i):
    carry, rows = lax.scan(lambda c, row: (c * 0.5 + row, c.sum()), x[0], x)
    doubled = lax.while_loop(lambda y: jnp.abs(y).sum() < 1e3, lambda y: 2 * y, x)
    return carry, rows, doubled, [lax.switch(j, [jnp.sin, jnp.abs], x) for j in (i, i - 1, i + 5)]


@program(normal(7, 19))
def reductions(x):
    scans = lax.cumsum(x, 1), lax.cummax(x, 0, reverse=True), lax.cumlogsumexp(x, 1)
    return x.sum(0), x.max(), x.argmax(1), x.argmin(), (x > 0).all(1), *scans


@program(normal(5, 6, 11), integers(8, 9), integers(8, 5, 3, dtype=np.uint8))
def gathers(x, i, j):
    take = functools.partial(jnp.take, mode="clip")
    windows = jax.vmap(lambda a, b: lax.dynamic_slice(x, (a, b, b), (2, 3, 4)))(i, i[::-1])
    along = jnp.take_along_axis(x[:, 0], j, 1, mode="clip")
    return [take(x, i, axis) for axis in range(3)], x[i, :, i], x[i[0]], windows, along


@program(normal(5, 6, 11), integers(8, 9), normal(9, 6, 11))
def scatters(x, i, y):
    return (
        x.at[i].add(y),
        x.at[:, i, 1].max(y[:, :5, 0].T),
        x.at[i, 1:4, i].multiply(y[:, :3, 0]),
        x.astype(np.int8).at[jnp.array([3, 0, 9])].set(y[:3].astype(np.int8)),
        jax.vmap(lambda row, k: row.at[k].add(1.0))(x, i[:5]),
    )


@program(normal(2, 9, 8, 11))
def windows(x):
    def pool(x, *geometry):
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)

    same = (1, 3, 2, 1), (1, 2, 1, 1), "SAME"
    last = (1, 1, 2, 3), (1, 1, 2, 2), "SAME"
    spread = (
        (1, 2, 2, 3),
        (1, 1, 2, 1),
        [(0, 0), (2, 1), (0, 0), (1, 1)],
        (1, 2, 1, 1),
        (1, 1, 2, 2),
    )
    gradients = [jax.grad(lambda x, g=g: (pool(x, *g) ** 2).sum())(x) for g in (same, last)]
    return pool(x, *same), pool(x, *last), lax.reduce_window(x, 0.0, lax.add, *spread), gradients


@program(normal(2, 300, 3), RNG.integers(-2, 5, (4, 6)) * np.array([1, 1, 1, 1, 1, 99]))
def gradients_of_lookups_in_a_loop(tables, places):
    def total(table):
        def step(state, i):
            windows = jax.vmap(lambda k: lax.dynamic_slice(table, (k, k), (3, 2)))(i)
            return jnp.sin(state + table[i].sum()) + (windows**2).sum(), None

        return lax.scan(step, 0.0, places)[0]

    return jax.grad(total)(tables[0]), jax.vmap(jax.grad(total))(tables)


@program(normal(3, 40, 50))
def ties_in_windows(x):
    def tangent(*window):
        def pool(y):
            return lax.reduce_window(y, -np.inf, lax.max, window, window, "VALID")

        return jax.jvp(pool, [jnp.sign(x).astype("f4")], [x.astype("f4")])[1]

    return [tangent(*window) for window in [(1, 2, 2), (1, 1, 25), (1, 9, 8), x.shape]]


@program(RNG.choice(EDGES, (3, 40)), integers(4, 3, 40), normal(3, 40))
def sorts(x, i, y):
    z = lax.complex(i.astype(float), y)
    plain = jnp.sort(x), jnp.sort(y, 0), jnp.sort(i), jnp.sort(z), jnp.sort(i > 0)
    ordered = jnp.argsort(x), jnp.argsort(i, descending=True), lax.sort((i, x, y), num_keys=2)
    return plain, jnp.signbit(plain[0]), ordered, jnp.sort(y.astype(np.float16))


@program(integers(4, 3, 40), normal(3, 40))
def tops(i, y):
    single = y.astype(np.float32)
    approximate = lax.approx_min_k(single, 2), lax.approx_max_k(single, 3)
    return lax.top_k(y, 3), lax.top_k(i, 5), approximate


@program(normal(3, 7, 4, 5), normal(3, 9, 4, 5), normal(5, 21))
def products(q, k, w):
    narrow = [(3 * q).astype(dtype) @ (3 * w).astype(dtype) for dtype in (np.int8, np.int64)]
    return (
        jnp.einsum("bqhd,bkhd->bhqk", q, k),
        jnp.einsum("bqhd,bkhd->qk", q, k),
        lax.complex(q, -q) @ w,
        jnp.matmul(q.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type="f4"),
        (q > 1) @ (w > 0),
        q[..., :0] @ w[:0],
        narrow,
    )


@program(normal(4, 9, 8, 6), normal(3, 2, 6, 10))
def convolutions(x, kernel):
    def convolve(x, kernel, strides=(1, 1), padding="SAME", **options):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, strides, padding, None, None, layout, **options)

    def loss(x, kernel, **options):
        return (convolve(x, kernel, (2, 1), **options) ** 2).sum()

    gradient = jax.grad(loss, (0, 1))
    dilated = (1, 2), [(1, -1), (2, 0)], (2, 1), (1, 2)
    return (
        gradient(x, kernel),
        gradient(x, kernel[:, :, :3], feature_group_count=2),
        gradient(x, kernel[:, :, :1, :6], feature_group_count=6),
        lax.conv_general_dilated(x.transpose(0, 3, 1, 2), kernel.T, *dilated),
        convolve(lax.complex(x, x**2), lax.complex(kernel, -kernel)),
        jnp.convolve(x.ravel(), kernel[0, 0, 0]),
    )


@program(normal(3, 6, 7), normal(4, 5, dtype=np.complex128))
def transforms(x, z):
    real = jnp.fft.rfft(x), jnp.fft.rfftn(x[..., 1:]), jnp.fft.irfft2(z), jnp.fft.irfft(z, 9)
    return *real, jnp.fft.fftn(x), jnp.fft.ifft2(z)


@program(np.uint32([1, 2, 2**32 - 2, 2**32 - 1]), np.uint32([5, 6]))
def random_bits(state, key):
    cases = ((3, 5), np.uint32), ((3, 4), np.uint8), ((5,), np.uint64), ((), np.uint16)
    bits = [
        lax.rng_bit_generator(state, shape, dtype, algorithm)
        for algorithm in lax.RandomAlgorithm
        for shape, dtype in cases
    ]
    return bits, jax.random.bits(key, (9,))


@program(normal(6), normal(5, 3))
def sparse_and_tridiagonal(data, dense):
    indices = np.int32([4, 0, 2, 2, 1, 5]), np.int32([0, 0, 3, 3, 5])
    matrix = sparse.BCSR((data, *indices), shape=(4, 5))
    solve = functools.partial(lax.linalg.tridiagonal_solve, perturb_singular=True)
    singular = solve(jnp.zeros(5), jnp.arange(5.0), jnp.zeros(5), dense)
    return matrix @ dense, matrix @ dense[:, 0], solve(*dense.T, dense), jnp.isfinite(singular)


def factorisations(a, b):
    linalg, square = lax.linalg, a[:, :4]
    positive = square @ square.conj().mT + jnp.eye(4)
    reflectors, taus = jnp.linalg.qr(a, "raw")
    eigenvalues, eigenvectors = jnp.linalg.eig(square)
    return (
        jnp.linalg.cholesky(jnp.stack([positive, -positive])),
        linalg.lu(a),
        jnp.linalg.qr(a, "complete"),
        linalg.qr(a, pivoting=True, full_matrices=False),
        linalg.ormqr(reflectors.mT, taus, a, transpose=True),
        jnp.linalg.eigh(positive),
        (eigenvalues, eigenvectors, jnp.linalg.eigvals(square * np.nan)),
        linalg.schur(square),
        linalg.hessenberg(square),
        linalg.tridiagonal(positive),
        jnp.linalg.svd(a),
        linalg.svd(a.mT, full_matrices=False, algorithm=linalg.SvdAlgorithm.QR),
        jnp.linalg.svdvals(a),
        jnp.linalg.solve(square, b),
        linalg.triangular_solve(square, b.mT, lower=True, transpose_a=True, conjugate_a=True),
        linalg.tridiagonal_solve(a[:, 0].at[:, 0].set(0), a[:, 1], a[:, 2].at[:, 3].set(0), b),
    )


for dtype in ("float64", "complex128"):
    arguments = normal(2, 6, 4, dtype=dtype), normal(2, 4, 3, dtype=dtype)
    program(*arguments, name=f"_{dtype}")(factorisations)


@functools.cache
def lowered_and_expected(name):
    function, arguments = PROGRAMS[name]
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return lowered.as_text(), jax.tree.leaves(lowered.compile()(*arguments))


def check(found, expected):
    assert len(found) == len(expected)
    for position, (x, y) in enumerate(zip(map(np.asarray, found), expected, strict=True)):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if ir.kind(x.dtype) in "fc":
            tolerance = 1e-9 if jnp.finfo(x.dtype).bits == 64 else 1e-5
            x, y = x.astype(complex), np.asarray(y).astype(complex)
            np.testing.assert_allclose(x, y, tolerance, tolerance, err_msg=f"result {position}")
        else:
            np.testing.assert_array_equal(x, y, err_msg=f"result {position}")


ONLY_COMPILED = ("tops", "windows", "convolutions", "sparse_and_tridiagonal", "factorisations")
"""They call routines that only JAX's programs have, and so the interpreter never meets."""


@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.startswith(ONLY_COMPILED)])
def test_interpreted(name):
    text, expected = lowered_and_expected(name)
    if "cpu_lgamma" in text:
        pytest.skip("This JAX takes lgamma from jaxlib, which only compiled code calls.")
    function = read_module(text)
    ir.verify(function)
    check(interpret(function, PROGRAMS[name][1], call=interpret_custom_call), expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled(client, name):
    text, expected = lowered_and_expected(name)
    buffers = [client.buffer_from_host(x, client.devices()[0]) for x in PROGRAMS[name][1]]
    check(client.compile_stablehlo(text).execute([buffers]).outputs[0], expected)


def test_complex_log1p_keeps_its_digits_near_zero(client):
    z = np.array([1e-20 + 1e-25j, -3e-9 + 1e-4j, 0.1 - 0.2j, -1 + 1e-30j, 1e200j])
    executable = client.compile_stablehlo(jax.jit(jnp.log1p).lower(z).as_text())
    (found,) = executable.execute([[client.buffer_from_host(z, client.devices()[0])]]).outputs[0]
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(np.asarray(found)), part(scipy.special.log1p(z)), 1e-14)
