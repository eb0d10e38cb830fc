import gc

import ml_dtypes
import numpy as np
import pytest
from runtime_kernels import add_one_in_place, aligned, bytes_in_use, put
from support import run_script

import minirt as mrt


@pytest.fixture
def device():
    with mrt.Client(1) as client:
        yield client.devices()[0]


class Producer:
    """An array of a library that speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class OldProducer(Producer):
    """It speaks only the DLPack of before 1.0."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, np.complex64])
def test_an_export_shares_the_buffer_and_outlives_it(device, dtype, wrap):
    host = np.arange(6).reshape(2, 3).astype(dtype)
    buffer = put(device, host)
    exported = np.from_dlpack(wrap(buffer))
    assert exported.ctypes.data == buffer.to_numpy().ctypes.data
    assert not exported.flags.writeable
    buffer.delete()
    assert bytes_in_use(device) == host.nbytes
    np.testing.assert_array_equal(exported, host, strict=True)
    del exported
    assert bytes_in_use(device) == 0


def test_an_export_copies_on_request(device):
    buffer = put(device)
    copy = np.from_dlpack(buffer, copy=True)
    assert copy.tolist() == [1, 2]
    assert np.shares_memory(np.from_dlpack(buffer), buffer.to_numpy())
    assert not np.shares_memory(copy, buffer.to_numpy())


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_an_import_shares_the_producers_memory(device, wrap):
    host = aligned(5)
    semantics = mrt.HostBufferSemantics.IMMUTABLE_ZERO_COPY
    buffer = device.client.buffer_from_host(wrap(host), device, semantics=semantics)
    array = mrt.from_dlpack(wrap(host[1:]), device, copy=False)
    assert buffer.to_numpy().ctypes.data == host.ctypes.data
    assert np.from_dlpack(array).ctypes.data == host[1:].ctypes.data
    del host
    gc.collect()
    assert np.asarray(array).tolist() == [1, 2, 3, 4]


def test_an_import_copies_when_asked_or_when_it_must(device):
    host = np.arange(6.0)
    for source, copy in [(host, True), (host[::-2], None)]:
        imported = np.asarray(mrt.from_dlpack(source, device, copy))
        assert imported.tolist() == source.tolist() and not np.shares_memory(imported, host)
    with pytest.raises(ValueError, match="copy=False"):
        mrt.from_dlpack(host[::2], device, copy=False)
    with pytest.raises(TypeError, match="__dlpack__"):
        mrt.from_dlpack([1, 2], device)


def test_donating_an_import_leaves_the_producer_alone():
    host = aligned(3)
    result = mrt.kernel(add_one_in_place, donate_argnums=0)(mrt.from_dlpack(host))
    assert (np.asarray(result).tolist(), host.tolist()) == ([1, 2, 3], [0, 1, 2])


@pytest.mark.parametrize("value", [np.array(1.5), np.zeros((0, 3)), np.arange(4.0)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_round_trip_keeps_dtype_and_shape(device, value, dtype):
    returned = mrt.from_dlpack(put(device, value.astype(dtype)), device)
    np.testing.assert_array_equal(np.asarray(returned), value.astype(dtype), strict=True)


def test_jax_and_minirt_share_memory_both_ways():
    # JAX's threads would make every later fork in this process warn.
    done = run_script("""
        import jax.numpy as jnp, numpy as np, minirt as mrt

        [device] = mrt.Client(1).devices()
        for dtype in (jnp.float32, jnp.bfloat16):
            host = np.arange(64).astype(dtype)
            buffer = device.client.buffer_from_host(host, device)
            theirs = jnp.from_dlpack(buffer)
            ours = np.asarray(mrt.from_dlpack(theirs, device))
            assert theirs.dtype == ours.dtype == dtype
            assert np.array_equal(theirs, host) and np.array_equal(ours, host)
            address = buffer.to_numpy().ctypes.data
            assert theirs.unsafe_buffer_pointer() == ours.ctypes.data == address
    """)
    assert done.returncode == 0, done.stderr
