"""Arrays beside other objects: buffers, containers, other kinds of array, and C."""

import collections
import ctypes
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import minirt as mrt
import minirt.numpy as mnp

COUNT = 200_000
DATA = np.arange(12.0).reshape(3, 4)


def test_an_array_on_a_buffer_stays_one_with_it():
    raw = bytearray(COUNT)
    x = mnp.frombuffer(raw, np.uint8)
    before = x + 1
    raw[0] = 5
    x += 2
    assert (before[0], raw[0], raw[1]) == (1, 7, 2)
    numbers = (ctypes.c_double * COUNT)()
    mnp.ctypeslib.as_array(numbers)[...] = 3
    assert numbers[9] == 3


def test_the_address_after_a_resize_holds_too():
    x = mnp.zeros(COUNT)
    assert x.ctypes.data
    x.resize(2 * COUNT, refcheck=False)
    first = ctypes.c_double.from_address(x.ctypes.data)
    for _ in range(30):
        x += 1
        x[...] = mrt.jit(mnp.positive)(x)
    assert first.value == 30


def test_bytes_are_those_of_the_elements():
    x, data = mnp.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3)
    assert [bytes(x.T), bytes(x[0]), bytes(x[0, 2])] == [bytes(data.T), bytes(data[0]), b"\0\0"]


def test_an_address_holds_while_the_array_lives():
    x = mnp.zeros(COUNT)
    first = ctypes.c_double.from_address(x[:2].ctypes.data)
    x += 1
    assert first.value == 1
    memory = weakref.ref(x._root)
    del x, first
    gc.collect()
    assert memory() is None


def test_a_shown_array_can_be_made_writable_again():
    x = mnp.zeros(3)
    shown = np.asarray(x)
    shown.flags.writeable = False
    shown.flags.writeable = True
    shown[0] = 1
    assert x[0] == 1


@pytest.mark.parametrize("join", [mnp.stack, mnp.concatenate, np.vstack])
def test_any_sequence_of_arrays_is_joined(join):
    rows, objects = list(mnp.asarray(DATA)), np.empty(3, object)
    for index, row in enumerate(rows):
        objects[index] = row
    for held in collections.deque(rows), collections.namedtuple("Rows", "a b c")(*rows), objects:
        assert_array_equal(join(held), getattr(np, join.__name__)(list(DATA)))


@pytest.mark.parametrize("other", [np.ma.masked_less(DATA, 3), sparse.csr_array(DATA)])
def test_an_update_in_place_takes_other_kinds_of_array(other):
    x, expected = mnp.asarray(DATA), DATA.copy()
    x += other
    expected += other
    assert_array_equal(x, expected)


@pytest.mark.parametrize("shape", [(3, 4), (600, 500)])
@pytest.mark.parametrize(
    "code",
    [
        "x.copy('F')",
        "x.copy(order='F')",
        "x.astype('f4', 'F')",
        "x.astype('f4', order='F')",
        "x.T.astype(float, order='C', copy=False)",
        "xp.ones(x.shape, float, 'F')",
        "xp.copy(x, 'F')",
    ],
)
def test_an_order_that_is_asked_for_is_kept(code, shape):
    data = np.random.default_rng(0).random(shape)
    found, expected = (eval(code, {"xp": xp, "x": xp.asarray(data)}) for xp in (mnp, np))
    assert found.strides == expected.strides
    assert_array_equal(found, expected)


def test_an_element_is_a_seed():
    for key in 2, slice(None):
        found, expected = (xp.random.default_rng(xp.arange(3)[key]).random() for xp in (mnp, np))
        assert found == expected


def test_flat_compares_its_elements():
    flat = mnp.asarray(DATA).T.flat
    assert_array_equal(flat == 4, DATA.T.flat == 4)
    assert_array_equal(flat > 4, DATA.T.flat > 4)
    for _ in range(4):
        next(flat)
    assert flat.coords == (1, 1)


def test_compiled_code_converts_floats_that_do_not_fit_as_numpy_does():
    """Else the bin of a NaN would change at the pass of a loop at which it is fused."""
    odd = np.tile([np.nan, np.inf, -np.inf, 1e30, -3e9, -2.5, 300.7, 2.0**31], 8)
    cases = [
        (odd.astype(source), target) for source in ("f8", "f4") for target in ("i8", "i4", "u1")
    ]
    cases.append((np.tile([-3.5, 7.5, 1e19, 2.0**63], 8), "u8"))
    convert = mrt.jit(lambda xs: [x.astype(case[1]) for x, case in zip(xs, cases, strict=True)])
    with np.errstate(invalid="ignore"):
        for found, (x, target) in zip(convert([x for x, _ in cases]), cases, strict=True):
            assert_array_equal(found, x.astype(target))
