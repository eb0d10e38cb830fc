"""The vector functions against NumPy's and SciPy's, computed with more digits."""

import ctypes
import functools

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special
from llvmlite import ir

from minirt.compile.llvm.vector_math import FUNCTIONS
from minirt.compile.llvm.vector_math.reals import Real

LANES = 8
BINARY = ("atan2", "power", "hypot", "remainder")


def long_erf(x):
    """The series of erf(x) * exp(x**2), whose terms all have one sign."""
    x = np.clip(x, -7, 7)
    term = total = x
    for n in range(1, 160):
        term = term * 2 * x * x / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


EXACT = {
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "tanh": np.tanh,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "cbrt": np.cbrt,
    "atan2": np.arctan2,
    "power": np.power,
    "hypot": np.hypot,
    "remainder": np.fmod,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: long_erf(x) if x.dtype == np.longdouble else scipy.special.erf(x),
}
MAX_ULPS = {
    "exponential": 1.5,
    "exponential_minus_one": 2.5,
    "log": 1,
    "log_plus_one": 1,
    "tanh": 3,
    "logistic": 3,
    "erf": 2,
    "sine": 3,
    "cosine": 3,
    "tan": 4,
    "asin": 3,
    "acos": 3,
    "atan2": 2.5,
    "power": 1,
    "cbrt": 1,
    "hypot": 1.5,
    "remainder": 0,
}
"""The largest error of each function, in units of the last place of its result."""


@functools.cache
def compiled(name, dtype, features):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    element, word = ir.FloatType() if dtype == np.float32 else ir.DoubleType(), ir.IntType(64)
    vector = ir.VectorType(element, LANES)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType(), word]), "f")
    start, loop, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(start).branch(loop)
    builder = ir.IRBuilder(loop)
    index = builder.phi(word)
    address = builder.gep(function.args[0], [index], source_etype=element)
    x = builder.load(address, typ=vector, align=1)
    others = builder.gep(address, [function.args[1]], source_etype=element)
    operands = [x, builder.load(others, typ=vector, align=1)] if name in BINARY else [x]
    builder.store(FUNCTIONS[name](*(Real(builder, y) for y in operands)).value, address, align=1)
    following = builder.add(index, word(LANES))
    index.add_incoming(word(0), start)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, function.args[1]), loop, end)
    ir.IRBuilder(end).ret_void()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return signature(engine.get_function_address("f")), engine


def arguments(dtype, count=16_000):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, info.eps]
    limits = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], np.longdouble))
    near = [limit.astype(dtype) * (1 + info.eps * np.arange(-8, 8)) for limit in limits]
    parts = [
        edges,
        np.negative(edges),
        *near,
        np.pi / 2 * rng.integers(0, 2**20, count),
        np.frombuffer(rng.bytes(count * info.dtype.itemsize), dtype),
        *(rng.uniform(-width, width, count) for width in (1, 7, 40, -1.1 * float(limits[2]))),
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


def pairs(dtype):
    """Every two edges, unrelated numbers, numbers of one size, and powers near the limits."""
    rng, x, info = np.random.default_rng(1), arguments(dtype, 8000), np.finfo(dtype)
    edges = np.concatenate([x[:16], np.array([0.5, -0.5, 2, -2, 3, -3, 1e20, -7.5], dtype)])
    bases = rng.uniform(0.5, 2, 16_000)
    with np.errstate(all="ignore"):
        parts = [
            np.reshape(np.meshgrid(edges, edges), (2, -1)),
            [x, rng.permutation(x)],
            [x, x * rng.uniform(-3, 3, len(x))],
            [x, rng.integers(-9, 9, len(x))],
            [bases, np.log(info.max) * rng.uniform(-1, 1, len(bases)) / np.log(bases)],
        ]
        return np.concatenate([np.asarray(part, dtype) for part in parts], 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_are_floats_are_exact(dtype):
    def apply(name, *operands):
        memory = np.array(np.broadcast_arrays(*operands), dtype).reshape(len(operands), -1)
        features = llvm.get_host_cpu_features().flatten()
        compiled(name, dtype, features)[0](memory.ctypes.data, memory.shape[1])
        return memory[0]

    n = np.arange(1.0, 201)
    for exponent in (1, 2, 3):
        assert (apply("power", n, exponent) == n * n ** (exponent - 1)).all()
    assert (apply("power", n * n, 0.5) == n).all()
    assert (apply("power", 2, n - 100) == np.ldexp(1.0, n.astype(int) - 100)).all()
    assert (apply("power", 10, np.arange(8)) == 10 ** np.arange(8)).all()
    assert (apply("cbrt", n * n * n) == n).all()
    assert (apply("hypot", 3 * n, 4 * n) == 5 * n).all()
    assert (apply("atan2", n, n) == dtype(np.pi / 4)).all()
    assert (apply("acos", -n / n) == dtype(np.pi)).all()


@pytest.mark.parametrize("has_fma", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_the_stated_ulps(name, dtype, has_fma):
    wide = np.float64 if dtype == np.float32 else np.longdouble
    if np.finfo(wide).nmant <= np.finfo(dtype).nmant:
        pytest.skip("long double is no wider than double here")
    x = pairs(dtype) if name in BINARY else arguments(dtype)[None]
    memory = x.copy()
    found = memory[0]
    features = llvm.get_host_cpu_features().flatten() if has_fma else ""
    compiled(name, dtype, features)[0](found.ctypes.data, found.size)
    with np.errstate(all="ignore"):
        exact = EXACT[name](*x.astype(wide))
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        spacing = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(dtype).max * 0.75))
        ulps = np.abs(found[finite] - exact[finite]) / spacing
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    assert ulps.max() <= MAX_ULPS[name], (ulps.max(), x.T[finite][ulps.argmax()])
