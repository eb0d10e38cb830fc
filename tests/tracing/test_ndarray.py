"""`mnp.ndarray`: conversion, operators, indexing and assignment, against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.compile.lowering import compiler

DATA = np.arange(60).reshape(5, 4, 3)
MASK = np.array([True, False, True, True, False])


def cut(data=DATA):
    return mnp.asarray(data, device=P("x"))


def assert_same(found, expected):
    assert type(found) is mnp.ndarray
    assert_array_equal(np.asarray(found), expected, strict=True)


def test_asarray():
    x = cut()
    assert mnp.asarray(x) is x is mnp.asarray(x, DATA.dtype, device=x.device, copy=False)
    assert mnp.asarray(DATA).sharding.spec == P()
    assert mnp.asarray(1.5, device=x.device).devices() == x.devices()
    assert_same(mnp.asarray(np.asfortranarray(DATA).astype(">i8")[::2]), DATA[::2])
    assert_same(mnp.asarray([[x[0, 0, 1], 2.5]]), np.array([[1, 2.5]]))
    assert_same(mnp.asarray(mrt.device_put(DATA, P("x")), np.int8), DATA.astype(np.int8))
    with mrt.set_mesh(None):
        assert mnp.asarray([1, 2]).devices() == {mrt.local_devices()[0]}
    with pytest.raises(ValueError, match="copy=False"):
        mnp.asarray(x, float, copy=False)


def test_there_is_one_class():
    assert mnp.ndarray is mrt.Array
    assert_same(mnp.ndarray((0, 2), np.int8), np.ndarray((0, 2), np.int8))
    x = cut()
    assert_same(
        mrt.shard_map(lambda x: x + 1, out_specs=P("x"), interpret=True)(x) * 2, 2 * DATA + 2
    )
    assert_same(mrt.device_put(x, P(None, "x")), DATA)
    assert_same(mrt.device_put(DATA, P("x")) + x, 2 * DATA)
    assert_same(DATA + x, 2 * DATA)


@pytest.mark.parametrize("name", ["floordiv", "mod", "lshift", "rshift", "lt", "truediv"])
def test_integer_operators_at_the_edges(name):
    values = np.array([-128, -7, -1, 0, 1, 3, 8, 127], np.int8)
    function = getattr(operator, name)
    with np.errstate(all="ignore"):
        expected = function(values[:, None], values)
    assert_same(function(cut(values)[:, None], values), expected)


def test_python_numbers_are_weak():
    small = np.array([0, 200, 255], np.uint8)
    assert_same(cut(small) + 100, small + 100)
    assert_same(2.5 * cut(small.astype(np.float32)), 2.5 * small.astype(np.float32))
    for number in -1, 200, 300, 2**63, 2**70, -(2**70):
        assert_same(cut(small) < number, small < number)
    assert_same(cut(small.astype(np.uint64)) > -1, small >= 0)
    assert (cut(small.astype(ml_dtypes.bfloat16)) * 0.5).dtype == ml_dtypes.bfloat16
    with pytest.raises(OverflowError):
        cut(small) + 300
    with pytest.raises(ValueError, match="negative integer powers"):
        (cut() ** -2).block_until_ready()


def test_python_numbers_are_weak_in_a_join_but_not_in_a_product():
    small = np.array([0, 200, 255], np.uint8)
    assert_same(mnp.dot(cut(small), 2), np.dot(small, 2))
    assert_same(mnp.inner(0.5, cut(small.astype("f4"))), np.inner(0.5, small.astype("f4")))
    assert_same(mnp.concatenate([cut(small), 1], None), np.concatenate([small, 1], None))


@pytest.mark.parametrize(("make", "size"), [(mnp.array, 6), (mnp.array, 2**19), (cut, 6)])
def test_each_item_of_a_list_is_converted_to_the_dtype_on_its_own(make, size):
    counts, halves = 2**60 + np.arange(size), np.arange(size) / 2
    found = mnp.array([make(counts), make(halves)], np.int64)
    assert_same(found, np.array([counts, halves], np.int64))
    assert_same(mnp.array([make(halves)[3], 2**60 + 1], np.int64), np.array([1, 2**60 + 1]))


@pytest.mark.parametrize(
    "call", ["'ijk->kji', x, optimize=False", "'ijk', x, optimize=True", "x, [0, 1, 2], [1, 2, 0]"]
)
def test_an_einsum_that_sums_nothing_is_a_view_however_it_is_spelt(call):
    found, expected = cut(), DATA.copy()
    for module, x in (mnp, found), (np, expected):
        eval(f"einsum({call})", {"einsum": module.einsum, "x": x})[1] = -1
    assert_same(found, expected)


def test_einsum_refuses_a_narrower_dtype():
    with pytest.raises(TypeError, match="int64 to int32"):
        mnp.einsum("ijk->i", cut(), dtype=np.int32)


@pytest.mark.parametrize(("make", "rows"), [(mnp.array, 6), (mnp.array, 2**17), (cut, 6)])
def test_assigning_a_dtype_gives_the_bytes_another_meaning(make, rows):
    def program(x):
        x += 1
        earlier = x[1:]
        x.dtype = np.int32
        x[:, ::2] += 3
        return x, earlier

    data = np.arange(rows * 4).reshape(rows, 4)
    for found, expected in zip(program(make(data)), program(data.copy()), strict=True):
        assert_same(found, expected)
    with pytest.raises(TypeError, match=r"x\.view"):
        make(data).dtype = ">i8"
    with pytest.raises(AttributeError):
        make(data).sum().dtype = float


def test_in_place_operators_change_the_array_and_its_views_and_keep_its_dtype():
    x = same = cut(DATA.astype(np.float32))
    part, twin = x[:], mnp.asarray(x, copy=True)
    x += np.ones(3)
    x **= 2
    assert x is same
    assert_same(x, (DATA.astype(np.float32) + 1) ** 2)
    assert_array_equal(part, x)
    assert_array_equal(twin, DATA)
    y = cut()
    with pytest.raises(TypeError, match="in place"):
        y += 0.5
    with pytest.raises(ValueError, match="broadcast"):
        y += np.ones((2, 5, 4, 3), int)
    assert_same(y, DATA)


KEYS = [
    (), ..., -1, (4, -4, 2), (..., None, 1), np.s_[::-2, None, 1:], [], [4, 0, -1], True, False,
    np.s_[1, :, [2, 0]], np.s_[[[0], [3]], ..., [1, 2]], np.s_[:, [1], ..., [2]], np.int8(2),
    MASK, DATA % 7 == 0, np.s_[MASK, 1:, 0], np.s_[MASK, [0, 1, 3]], np.s_[1, :, MASK[:3]],
    (..., DATA[0] > 4), (np.array(3), np.array([1], np.uint8)),
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=map(str, range(len(KEYS))))
@pytest.mark.parametrize("on_devices", [False, True])
def test_reading_and_assigning(key, on_devices, monkeypatch):
    monkeypatch.setenv("MINIRT_INTERPRET", "1")
    parts = key if isinstance(key, tuple) else (key,)
    ours = tuple(cut(p) if on_devices and np.ndim(p) and np.size(p) else p for p in parts)
    x, expected = cut(), DATA.copy()
    assert_same(x[ours], DATA[key])
    for value in -1, -DATA[key]:
        x[ours] = expected[key] = value
        assert_same(x, expected)
    x[ours] += 3
    expected[key] += 3
    assert_same(x, expected)
    assert x.block_sizes(0) == (2, 2, 1)


@pytest.mark.parametrize(
    "key", [5, (0, -5), (0, 0, 0, 0), (..., ...), 1.0, [0, 5], [-6], MASK[:4], ([0, 1], [0, 1, 2])]
)
def test_a_bad_index_is_an_index_error_and_changes_nothing(key):
    x = cut()
    with pytest.raises(IndexError):
        np.asarray(x[key])
    with pytest.raises(IndexError):
        x[key] = 0
    assert_same(x, DATA)


def test_an_index_out_of_bounds_is_named_by_the_call():
    with pytest.raises(IndexError, match="Index -77 is out of bounds for axis 0 with size 5"):
        cut()[cut(np.array([0, 1, -77, 2]))]


def test_a_mask_leaves_each_element_on_its_device():
    x = cut(np.arange(9))
    assert x[x > 3].block_sizes(0) == (0, 2, 3)
    assert [int(item) for item in x[x > 3] * 2] == [8, 10, 12, 14, 16]
    assert 4 in x and 9 not in x


def test_one_element_of_each_row():
    def f(x, columns):
        picked = x[np.arange(5), columns]
        x[np.arange(5), columns] -= 100
        return x + picked[:, None]

    columns = np.array([2, 0, -1, 1, 1])
    assert_same(mrt.jit(f)(cut(DATA[:, 0]), cut(columns)), f(DATA[:, 0].copy(), columns))


def test_nans_and_signed_zeros_cross_devices():
    data = np.array([-0.0, -0.0, 1, np.nan, 5, np.nan])
    x = cut(data)
    assert np.signbit(float(x[1])) and np.signbit(np.asarray(x.cumsum())[:2]).all()
    assert (int(x.argmax()), int(x.argmin()), int(x[:3].argmin())) == (3, 3, 0)


def test_a_new_shape_or_number_compiles_nothing(monkeypatch):
    def work(n, m):
        data = np.arange(n * m, dtype=float).reshape(n, m)
        x = cut(data)
        x[1:-1] = mnp.roll(x, n // 5, 0)[1:-1] * n
        data[1:-1] = np.roll(data, n // 5, 0)[1:-1] * n
        assert_same(
            (x[::2] - x.max(0)).sum(1) + x[n // 2, 1],
            (data[::2] - data.max(0)).sum(1) + data[n // 2, 1],
        )

    work(10, 4)
    monkeypatch.setattr(compiler, "_cached", lambda *_: pytest.fail("it needs new code"))
    for shape in (12, 12), (31, 2), (1000, 7):
        work(*shape)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_each_kind_of_dtype_travels(dtype):
    def f(xp, x):
        y = xp.roll(x, 1, 0)[[4, 0, 3, 3, 1]].T.reshape(5, 12)
        y[[3, 0]] = x[2].reshape(-1)
        return xp.concatenate([y, y.max(0, keepdims=True)]), y.argmax(0)

    data = (DATA % 7 % 4).astype(dtype)
    for found, expected in zip(mrt.jit(f)(mnp, cut(data)), f(np, data), strict=True):
        assert_same(found, expected)
