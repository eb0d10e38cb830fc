"""Operations on Arrays against NumPy. Few dtypes and ranks are used, as each is a compilation."""

import contextlib
import platform
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from support import COUNT_COMPILATIONS, run_script

import minirt as mrt
from minirt import P

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 7, 5))
SPECS = [P(), P("a"), P(None, "b"), P("b", "a"), P(("a", "b"))]


def put(x, spec=P("a"), **options):
    return mrt.device_put(x, mrt.NamedSharding(mrt.make_mesh((3, 2), ("a", "b")), spec), **options)


def _same(x):
    return x


def from_a_launch(x):
    """The same array, with lengths that the host does not know."""
    spec = x.sharding.spec
    return mrt.shard_map(_same, mesh=x.sharding.mesh, in_specs=spec, out_specs=spec)(x)


def assert_same(found, expected, spec=None):
    assert isinstance(found, mrt.Array)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 1e-5 if expected.dtype in (np.float32, np.complex64) else 1e-12
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tolerance, atol=tolerance)
    for shard in found.addressable_shards:
        assert shard.data.shape == expected[shard.index].shape
    assert spec is None or found.sharding.spec == spec


@pytest.mark.parametrize("left", SPECS)
@pytest.mark.parametrize("right", SPECS)
def test_operands_that_lie_differently(left, right):
    assert_same(put(X, left) - put(Y, right), X - Y)


@pytest.mark.parametrize("hide", [_same, from_a_launch])
@pytest.mark.parametrize(
    ("left", "right"),
    [((7, 5), (1, 5)), ((1, 5), (7, 5)), ((7, 1), (1, 5)), ((1, 1), (1, 1)), ((0, 5), (1, 5))],
)
def test_broadcasting_along_cut_dimensions(left, right, hide):
    x, y = RNG.normal(size=left), RNG.normal(size=right)
    assert_same(hide(put(x)) - hide(put(y)), x - y)
    assert_same(hide(put(x)) - y, x - y)
    assert_same(x - hide(put(y)), x - y)


@pytest.mark.parametrize("hide", [_same, from_a_launch])
def test_ragged_operands(hide):
    x, y = hide(put(X, sizes={0: [0, 6, 1]})), hide(put(Y, sizes={0: [4, 0, 3]}))
    assert_same(x - y, X - Y, P("a"))
    assert (x - y).block_sizes(0) == (0, 6, 1)
    assert_same(x - Y[0], X - Y[0], P("a"))
    assert_same(x.T @ y, X.T @ Y, P())
    assert_same(x.min(axis=0), X.min(axis=0), P())
    assert_same(x.mean(axis=0), X.mean(axis=0))
    with pytest.raises(ValueError, match=r"shape"):
        np.asarray(x - hide(put(Y[:6])))
    with pytest.raises(ValueError, match=r"shape"):
        np.asarray(x - hide(put(Y[:, :4])))


def test_operands_on_different_meshes():
    other = mrt.device_put(Y, mrt.NamedSharding(mrt.make_mesh(4, "a"), P("a")))
    assert_same(other - put(X), Y - X, P("a"))
    assert_same(mrt.device_put(Y) - put(X), Y - X, P("a"))


SMALL = np.array([-128, -7, 0, 3, 127], np.int8)


@pytest.mark.parametrize(
    "expression",
    [
        "i + 1",
        "i * 0.5",
        "i // 2",
        "i % -3",
        "-i",
        "~i & i",
        "i / i.sum()",
        "f * 0.5",
        "f * np.float64(2)",
        "2 ** f",
        "f + i.astype(np.int64)",
        "f * 1j",
        "(f > 0) + (i > 0)",
        "i.astype(bool)",
        "np.sqrt(abs(f))",
        "np.maximum(f, np.nan)",
        "np.floor(i)",
        "(f * 1j).conj().imag + i.imag",
        "np.sign(i.astype(np.uint8))",
        "(f * 1j) ** (3 - 2j)",
        "i @ i",
        "(i > 0).sum()",
        "i.mean()",
        "i.max()",
        "np.sum(f)",
        "np.add.reduce(f)",
        "(i > 0).any() ^ (i > 0).all()",
    ],
)
def test_dtypes_follow_numpy(expression):
    host = {"i": SMALL, "f": SMALL.astype(np.float32) / 16}
    placed = {name: put(value) for name, value in host.items()}
    assert_same(
        eval(expression, {"np": np}, placed), np.asarray(eval(expression, {"np": np}, host))
    )


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
@pytest.mark.parametrize(
    "name", ["floor_divide", "remainder", "fmod", "left_shift", "right_shift", "power"]
)
def test_integer_operations_at_their_edges(name, dtype):
    edges = np.array([0, 1, 2, 7, 8, 63, 64, -1, -7, -(2**7), -(2**63), 2**63 - 1]).astype(dtype)
    a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    ufunc, b = getattr(np, name), b.clip(0) if name == "power" else b
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.asarray(ufunc(put(a), put(b))), ufunc(a, b), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floor_division_of_floats(dtype):
    edges = np.array([0, -0.0, 1, -1, 0.1, -2.5, 7, 1e-8, 1e30, np.inf, -np.inf, np.nan], dtype)
    a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.asarray(put(a) // put(b)), a // b, strict=True)


def _edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 7, 8, 63, 64, -1, -2, -7]).astype(dtype)
        return np.concatenate([small, np.array([info.min, info.max], dtype)])
    info = np.finfo(dtype)
    sizes = [0, 1e-20, 1, 400, np.inf] + [0.1, 2, 4, 2.5, info.tiny, info.max] * (dtype.kind == "f")
    reals = np.array([*sizes, *np.negative(sizes, dtype=float), np.nan], info.dtype)
    if dtype.kind == "f":
        return reals
    return np.stack(np.meshgrid(reals, reals), -1).view(dtype).ravel()


def _assert_alike_at_the_edges(found, expected, label):
    assert found.dtype == expected.dtype, label
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected, label)
        return
    info = np.finfo(expected.dtype)
    slack = 8 * info.eps * np.nan_to_num(abs(expected), posinf=0) * (expected.dtype.kind == "c")
    for part in (np.real, np.imag):
        ours, theirs = part(found), part(expected)
        is_close = np.isclose(ours, theirs, 8 * info.eps, slack, equal_nan=True)
        # In these, the sign of NumPy's own zeros depends on the CPU.
        is_product = expected.dtype.kind == "c" and label.startswith(("multiply", "square"))
        if not (is_product or label.startswith(("max", "min", "fmax", "fmin"))):
            is_close &= (theirs != 0) | (np.signbit(ours) == np.signbit(theirs))
        assert is_close.all(), (label, ours[~is_close], theirs[~is_close])


@pytest.mark.parametrize("dtype", [*map(np.dtype, "?bBhHiIlLefdFD")], ids=str)
def test_every_ufunc_at_its_edges(dtype):
    """They are traced together, to be one compilation."""
    edges = _edge_values(dtype)
    x, y = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    ufuncs = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature}

    def sweep(x, y):
        results = {}
        for ufunc in sorted(ufuncs - {np.isnat}, key=repr):
            second = y.clip(0) if ufunc is np.power and dtype.kind == "i" else y
            with contextlib.suppress(TypeError):
                outputs = ufunc(*(x, second)[: ufunc.nin])
                for index, output in enumerate(outputs if ufunc.nout > 1 else [outputs]):
                    results[f"{ufunc.__name__} {index}"] = output
        return results

    with np.errstate(all="ignore"):
        found, expected = mrt.jit(sweep)(x, y), sweep(x, y)
        assert found.keys() == expected.keys()
        for label, values in expected.items():
            _assert_alike_at_the_edges(np.asarray(found[label]), values, label)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_extremes_of_two_zeros_have_numpys_sign(dtype):
    """Whole vectors of them, as NumPy's `fmax` has another rule for the elements left over."""
    if dtype != np.float16 and platform.machine() != "x86_64":
        pytest.skip("NumPy's choice between zeros is the CPU's.")
    x = np.tile(np.array([0.0, -0.0], dtype), 64)

    def extremes(x, y):
        return [ufunc(x, y) for ufunc in (np.maximum, np.minimum, np.fmax, np.fmin)]

    np.testing.assert_array_equal(np.signbit(mrt.jit(extremes)(x, -x)), np.signbit(extremes(x, -x)))


@pytest.mark.parametrize(
    ("ufunc", "dtype"),
    [
        *((f, complex) for f in (np.tanh, np.expm1, np.cosh, np.sinh, np.arccosh, np.arctanh)),
        (np.remainder, float),
    ],
)
def test_arrays_have_numpys_edges(ufunc, dtype):
    edges = _edge_values(np.dtype(dtype))
    operands = (np.repeat(edges, len(edges)), np.tile(edges, len(edges)))[: ufunc.nin]
    with np.errstate(all="ignore"):
        found = ufunc(*map(put, operands))
        assert type(found) is mrt.Array
        _assert_alike_at_the_edges(np.asarray(found), ufunc(*operands), ufunc.__name__)


def test_operators_defer_as_numpys_do():
    matrix = sparse.csr_array(Y * (Y > 0))
    np.testing.assert_array_equal((put(X) * matrix).toarray(), (X * matrix).toarray())
    np.testing.assert_array_equal(put(X) @ matrix.T, X @ matrix.T, strict=True)
    np.testing.assert_array_equal(put(X) - matrix, X - matrix, strict=True)
    np.testing.assert_array_equal(matrix - put(X), matrix - X, strict=True)


def test_numpys_astype_and_membership():
    assert_same(np.astype(put(X), np.float32), X.astype(np.float32), P("a"))
    assert [value in put(X) for value in (X[6, 4], 2.0, "text")] == [True, False, False]


def test_stacks_whose_lengths_the_host_does_not_know():
    stack = RNG.normal(size=(4, 5, 2))
    for left in (X[None], np.stack([X, Y, X, Y])):
        assert_same(from_a_launch(put(left)) @ from_a_launch(put(stack)), left @ stack, P("a"))
    with pytest.raises(ValueError, match="cannot be multiplied"):
        np.asarray(from_a_launch(put(X)) @ from_a_launch(put(X[:1])))


def test_what_numpy_refuses_is_refused():
    with pytest.raises(OverflowError):
        put(SMALL) + 300
    with pytest.raises(ValueError, match="negative integer powers"):
        np.asarray(put(SMALL) ** -1)
    with pytest.raises(TypeError):
        put(X) << 1
    with pytest.raises(ValueError, match="zero-size"):
        np.asarray(put(X[:0]).min(axis=0))
    with pytest.raises(ValueError, match="cannot be multiplied"):
        put(X) @ put(Y)
    with pytest.raises(np.exceptions.AxisError):
        put(X).sum(2)


@pytest.mark.parametrize(
    ("axis", "keepdims", "spec"),
    [(None, False, P()), (-1, False, P("b")), (0, True, P(None, None, "a")), ((0, 2), False, P())],
)
def test_sums_along_axes(axis, keepdims, spec):
    x = RNG.normal(size=(3, 4, 2))
    found = put(x, P("b", None, "a")).sum(axis, keepdims=keepdims)
    assert_same(found, np.asarray(x.sum(axis, keepdims=keepdims)), spec)


def test_a_long_float32_sum_is_accurate():
    assert float(put(np.full(3_000_001, 0.1, np.float32)).sum()) == pytest.approx(300_000.1, 1e-6)


@pytest.mark.parametrize(
    ("left", "right", "spec"),
    [
        (P("a"), P(), P("a")),
        (P("a"), P("a"), P("a")),
        (P("a"), P(None, "b"), P("a", "b")),
        (P(None, "a"), P("a"), P()),
        (P("b", "a"), P("a", "b"), P("b")),
    ],
)
def test_matrix_products(left, right, spec):
    assert_same(put(X, left) @ put(Y.T, right), X @ Y.T, spec)


def test_products_with_vectors_and_stacks():
    stack = RNG.normal(size=(4, 1, 5, 2))
    assert_same(put(X) @ Y[0], X @ Y[0], P("a"))
    assert_same(X[:, 0] @ put(Y), X[:, 0] @ Y, P())
    assert_same(np.stack([X, Y]) @ put(stack), np.stack([X, Y]) @ stack, P("a"))
    assert_same(put(X[:, :0]) @ put(Y.T[:0], P()), np.zeros((7, 7)))


def test_transposition_permutes_the_spec():
    assert_same(put(X, P("a", "b")).T, X.T, P("b", "a"))
    assert_same(np.transpose(put(X)), X.T, P(None, "a"))


@pytest.mark.parametrize(
    "key",
    [
        3,
        -1,
        (2, 4),
        np.s_[1:6:2],
        np.s_[::-2, 3:0:-1],
        np.s_[..., None, 1],
        np.s_[5:2],
        [0, 6],
        X > 0,
    ],
    ids=str,
)
def test_indexing(key):
    assert_same(put(X, P("a", "b"))[key], X[key])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("zeros", [(4, 3)]),
        ("ones", [5, np.int8]),
        ("full", [(2, 3), [1, 2, 3]]),
        ("full", [7, 2.5, np.float32]),
        ("arange", [11]),
        ("arange", [5, -8, -3, np.int16]),
        ("arange", [0.1, 2.7, 0.3]),
        ("arange", [0.1, 2.7, 0.3, np.float32]),
        ("arange", [3, 1]),
    ],
)
def test_creation(name, arguments):
    sharding = put(X).sharding
    made = getattr(mrt, name)(*arguments, sharding=sharding)
    np.testing.assert_array_equal(np.asarray(made), getattr(np, name)(*arguments), strict=True)
    assert made.sharding == sharding


def test_creation_never_builds_the_whole_on_the_host():
    sharding, length = mrt.NamedSharding(mrt.make_mesh(16, "x"), P("x")), 2**21
    tracemalloc.start()
    try:
        made = mrt.ones(length, sharding=sharding), mrt.arange(length, sharding=sharding)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < made[0].nbytes / 4


def test_a_second_process_compiles_nothing():
    source = """
        import sys, numpy as np, minirt as mrt
        x = mrt.ones((4, 3), sharding=mrt.NamedSharding(mrt.make_mesh(1, "a"), mrt.P("a")))
        print(float((x.T @ np.exp(x - x)).mean(0).max()), bool(emitted))
    """
    assert run_script(source, COUNT_COMPILATIONS).returncode == 0
    assert run_script(source, COUNT_COMPILATIONS).stdout == "4.0 False\n"


def test_visualize_sharding_shows_blocks_and_keeps_text_as_text(capsys):
    name = "[bold]<b>:smile:"
    mesh = mrt.make_mesh((2, 2), (name, "y"))
    x = mrt.device_put(X, mrt.NamedSharding(mesh, P(name)))
    mrt.visualize_sharding(x)
    printed, page = capsys.readouterr().out, x._repr_html_()
    assert name in printed
    assert "<b>" not in page
    assert "[bold]&lt;b&gt;" in page
    for text in (printed, page):
        places = [
            text.index(part)
            for part in ("devices 0, 1", "[0:4, 0:5]", "devices 2, 3", "[4:7, 0:5]")
        ]
        assert places == sorted(places)
