"""A kernel gives what the same function gives in Python."""

import math
import random

import numpy as np
import pytest

import minirt as mrt
from minirt import P


def assert_agrees(kernel, *arguments, labels=(), rtol=2e-6):
    found = mrt.kernel(kernel)(*arguments)
    with np.errstate(all="ignore"):
        expected = kernel(*arguments)
    assert len(found) == len(expected)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        label = labels[index] if labels else index
        assert (label, ours.dtype, ours.shape) == (label, theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, err_msg=str(label))
        else:
            np.testing.assert_allclose(ours, theirs, rtol, rtol, err_msg=str(label))


OPERANDS = {
    "f": np.array([[1.5, -2.25, 0.0], [3.1, 0.7, -0.3]], np.float32),
    "d": np.array([0.5, -1.25, 3.0]),
    "i": np.array([[100], [-7]], np.int8),
    "u": np.array([200, 3, 0], np.uint8),
    "n": np.array([5, -4, 70_000], np.int32),
    "b": np.array([True, False, True]),
    "z": np.array([1 + 2j, -0.5j, 3], np.complex64),
    "sf": np.float32(0.3),
    "sd": np.float64(-1.7),
    "si": np.int16(-9),
    "pf": 0.9,
    "pi": 3,
    "pb": True,
}
ATOMS = [*OPERANDS, "0.1", "2", "-1", "f[0, 1]", "u[0]", "len(d)", "f.shape[0]", "np.pi", "1j"]
FORMS = [
    *(
        f"({{}} {sign} {{}})"
        for sign in ["+", "-", "*", "/", "+", "-", "*", "/", "//", "%", "<", ">=", "==", "&", "|"]
    ),
    *("(-{})", "abs({})", "({} ** 2)", "np.sqrt({})", "np.tanh({})", "np.maximum({}, {})"),
    *("np.where(b, {}, {})", "np.sum({})", "np.mean({})", "np.clip(f, -1, {})", "float({})"),
    *("np.cumsum({})", "np.square({})", "np.float32({})", "math.exp({})", "int({})"),
]


def _expression(rng, depth):
    """A random one that NumPy accepts, with no float16 in it and no value where rounding shows."""
    while True:
        form = rng.choice(FORMS)
        parts = [
            _expression(rng, depth - 1) if depth > 1 and rng.random() < 0.7 else rng.choice(ATOMS)
            for _ in range(2)
        ]
        text = form.format(*parts)
        try:
            with np.errstate(all="ignore"):
                value = np.asarray(eval(text, {"np": np, "math": math, **OPERANDS}))
                first = np.asarray(eval(parts[0], {"np": np, "math": math, **OPERANDS}))
        except (TypeError, ValueError, ArithmeticError, Warning):
            continue
        needs_array = form.startswith(("np.cumsum", "np.sum", "np.mean")) and not first.ndim
        needs_scalar = form.startswith(("np.float32", "float", "int", "math")) and first.ndim
        if not (needs_array or needs_scalar or value.dtype in (np.float16, object)):
            return text


@pytest.mark.parametrize("seed", range(2))
def test_random_expressions_agree_with_python(seed):
    rng = random.Random(seed)
    expressions = [_expression(rng, 2) for _ in range(25)]
    scope = {"np": np, "math": math}
    exec(f"def kernel({', '.join(OPERANDS)}): return ({', '.join(expressions)})", scope)
    assert_agrees(scope["kernel"], *OPERANDS.values(), labels=expressions, rtol=1e-5)


def _decay(rate, step):
    return rate / (1 + 0.5 * step)


def _adam(w, g, rate, steps):
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t in range(1, steps + 1):
        m = 0.9 * m + (1 - 0.9) * g
        v = 0.999 * v + (1 - 0.999) * g**2
        w = w - _decay(rate, t) * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return w, m, v


def test_adam_stays_float32():
    w, g = np.random.default_rng(0).random((2, 5, 4), np.float32)
    assert_agrees(_adam, w, g, 0.01, 3)


def test_variables_that_start_as_python_numbers():
    def kernel(x, bytes_, wide):
        total, largest, count, marker, double = 0.0, -np.inf, 0, -1, 0
        for index, value in enumerate(x):
            total += value * index
            largest = max(largest, value)
            count += bytes_[index]
            double += wide[index]
            if value > 100:
                marker = bytes_[index]
        for step in range(bytes_[0] // 50):
            x = x + step
        factors = [0.5, 0.25]
        for factor in factors:
            x = x * factor
        return total, largest, count, marker, x / total, x * double, 2**-1, sum(x), x / len(x)

    assert_agrees(kernel, np.arange(3, dtype=np.float32), np.full(3, 100, np.uint8), np.ones(3))


def test_views_broadcasting_and_overlap():
    def kernel(x):
        shifted, square = x.copy(), x[:, :2].copy()
        shifted[:, 1:] += shifted[:, :-1] * 2
        square += square.T
        np.multiply(square, 0.5, out=square)
        return (
            shifted,
            square,
            x.T * 2 + x.T,
            x[::-1, ::2] - x.max(axis=1, keepdims=True),
            x[:0] + 1,
        )

    assert_agrees(kernel, np.arange(6, dtype=np.float32).reshape(2, 3))


def test_division_by_zero_and_other_errors():
    def run(kernel, *arguments):
        return np.asarray(mrt.kernel(kernel)(*arguments))

    assert run(lambda x, y: x / y, np.float64(1), 0.0) == np.inf
    with pytest.raises(ZeroDivisionError):
        run(lambda x, y: x / y, 1.0, 0.0)
    with pytest.raises(OverflowError, match="out of bounds for uint8"):
        run(lambda x, y: x + y, np.ones(2, np.uint8), 300)
    with pytest.raises(ValueError, match="broadcast"):
        run(lambda x, y: x + y, np.ones(2), np.ones(3))


@pytest.mark.parametrize("interpret", [False, True])
def test_collectives_keep_python_numbers_weak(interpret):
    def kernel(x):
        mean = mrt.psum(x.sum(), "x") / mrt.psum(len(x), "x")
        return [(x - mean) * mrt.axis_size("x"), x * mrt.psum(np.float64(1), "x")]

    found = mrt.shard_map(
        kernel,
        mesh=mrt.make_mesh(2, "x"),
        in_specs=P("x"),
        out_specs=P("x"),
        interpret=interpret,
    )(np.arange(3, dtype=np.float32))
    assert [(each.dtype, each.tolist()) for each in found] == [
        ("f4", [-2, 0, 2]),
        ("f8", [0, 2, 4]),
    ]
    assert isinstance(found, list)


@pytest.mark.parametrize(("options", "dtype"), [({}, "f4"), ({"semantics": "numba"}, "f8")])
def test_only_numbas_arithmetic_widens_by_a_python_number(options, dtype):
    def scaled(w):
        return w * 0.5

    w, device = np.ones(2, np.float32), mrt.devices()[0]
    mesh = mrt.make_mesh(1, "x")
    executable = device.client.compile(scaled, [mrt.ShapeSpec((2,), np.float32)], **options)
    results = [
        mrt.kernel(scaled, **options)(w),
        mrt.shard_map(scaled, mesh=mesh, in_specs=P(), out_specs=P(), **options)(w),
        mrt.pmap(scaled, **options)(w[None]),
        executable.execute([[device.client.buffer_from_host(w, device)]]).outputs[0][0],
    ]
    assert [each.dtype for each in results] == [dtype] * 4
