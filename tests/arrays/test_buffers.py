"""An array as a buffer, through which `np.asarray` takes it too."""

import gc
import hashlib
import io
import signal
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt.arrays.host import DTYPES

LARGE = 300_000
VIEWS = [
    (),
    np.s_[::-1],
    np.s_[:, 1],
    np.s_[1, 2],
    np.s_[1, 2, ...],
    np.s_[:0],
    np.s_[None, :, ::2],
]


class Interrupt(BaseException):
    """Not Ctrl-C's, which would end the launch too."""


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
@pytest.mark.parametrize("is_launched", [False, True])
def test_a_buffer_has_what_numpys_has(dtype, is_launched):
    theirs = np.arange(12).reshape(3, 4).astype(dtype)
    for key in VIEWS:
        ours = mrt.jit(mnp.copy)(theirs) if is_launched else mnp.array(theirs)
        found, expected = memoryview(ours[key]), memoryview(theirs[key])
        assert (found.format, found.shape) == (expected.format, expected.shape)
        assert (found.nbytes, found.tobytes()) == (expected.nbytes, expected.tobytes())
        assert_array_equal(np.asarray(ours[key]), theirs[key], strict=True)


@pytest.mark.parametrize("count", [5, LARGE])
def test_the_standard_library_reads_and_writes_its_bytes(count):
    ours, theirs = mnp.arange(count) % 7 + 1, np.arange(count) % 7 + 1
    assert bytes(ours) == bytearray(ours) == bytes(theirs)
    assert hashlib.sha1(ours).digest() == hashlib.sha1(theirs).digest()
    file = io.BytesIO()
    file.write(ours * 2)
    file.seek(0)
    before = ours + 0
    file.readinto(ours)
    assert_array_equal(ours + 1, theirs * 2 + 1)
    assert_array_equal(before, theirs)
    with pytest.raises(ValueError, match="contiguous"):
        file.write(ours[::2])
    with pytest.raises(TypeError, match="read-write"):
        file.readinto(mnp.broadcast_to(ours, (1, count)))


@pytest.mark.parametrize("count", [5, LARGE])
@pytest.mark.parametrize(
    "take",
    [memoryview, np.frombuffer, lambda x: np.ndarray(x.shape, x.dtype, x)],
    ids=["memoryview", "frombuffer", "ndarray"],
)
def test_it_stays_one_with_the_array(count, take):
    x = mnp.zeros(count)
    seen = take(x)
    for _ in range(30):
        x += 1
        x[...] = mrt.jit(mnp.positive)(x)
    assert seen[3] == 30
    seen[3] = -1.0
    assert (x * 2)[3] == -2
    del x
    gc.collect()
    assert seen[4] == 30


def test_it_outlives_a_change_of_shape():
    x = mnp.arange(6.0)[:]
    seen = memoryview(x)
    x.shape = 2, 3
    assert seen.tolist() == [0, 1, 2, 3, 4, 5]
    assert memoryview(x).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_releasing_it_leaves_no_reference():
    def counts_after_use():
        np.asarray(x), np.array(x), bytes(x), hashlib.sha1(x)
        return [sys.getrefcount(each) for each in (x, x._data, x._base.shown)]

    x = mnp.ones(5)
    assert counts_after_use() == counts_after_use()
    assert not x._base.is_shown()


def test_numpys_view_of_an_array_is_copied_like_any_other():
    x = mnp.ones((2, 3))
    turned = mnp.transpose(np.asarray(x))
    x[0] = 2
    assert type(turned) is mrt.Array
    assert_array_equal(turned, np.ones((3, 2)))


def test_what_is_no_buffer_says_why_and_still_goes_to_numpy(client):
    with mrt.make_mesh((2,), ("x",), devices=client.devices()[:2]):
        sharded = mnp.arange(6, device=mrt.P("x"))
    narrow = mnp.asarray(np.arange(6).astype(ml_dtypes.bfloat16))
    for x, cure in (sharded, "np.asarray"), (narrow, "tobytes"), (narrow[2], "tobytes"):
        with pytest.raises(BufferError, match=cure):
            memoryview(x)
        assert np.asarray(x).dtype == x.dtype
    assert_array_equal(np.asarray(sharded), np.arange(6))


def test_numpy_does_not_swallow_an_interrupt_of_the_wait():
    def fed():
        item = np.zeros(3)
        mrt.infeed(item)
        return item

    def interrupt(*_):
        device.transfer_to_infeed(np.ones(3))  # A second wait would end well.
        raise Interrupt

    x = mrt.kernel(fed)()
    [device] = x.devices()
    old = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            np.asarray(x)
    finally:
        signal.signal(signal.SIGALRM, old)
    assert_array_equal(np.asarray(x), np.ones(3))
