import copy
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from runtime_kernels import LONG, add_one, add_one_in_place, aligned, gated, load, put, result_of

import minirt as mrt

Semantics = mrt.HostBufferSemantics
COPYING = [Semantics.IMMUTABLE_ONLY_DURING_CALL, Semantics.IMMUTABLE_UNTIL_TRANSFER_COMPLETES]
ZERO_COPY = [Semantics.IMMUTABLE_ZERO_COPY, Semantics.MUTABLE_ZERO_COPY]
CUBE = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


@pytest.fixture
def device():
    with mrt.Client(2) as client:
        yield client.devices()[0]


def upload(device, x, semantics, on_done=None):
    return device.client.buffer_from_host(x, device, semantics=semantics, on_done=on_done)


def donate(buffer):
    in_place = load(buffer.device.client, add_one_in_place, donate_argnums=0)
    return in_place.execute([[buffer]]).outputs[0][0]


@pytest.mark.parametrize("semantics", COPYING)
def test_on_done_of_a_copy_may_overwrite_the_array(device, semantics):
    host = aligned(4)
    buffer = upload(device, host, semantics, lambda: host.fill(-1))
    assert (host.tolist(), buffer.to_numpy().tolist()) == ([-1] * 4, [0, 1, 2, 3])


@pytest.mark.parametrize("semantics", ZERO_COPY)
def test_zero_copy_aliases_until_the_last_view_has_gone(device, semantics):
    host, calls = aligned(4), []
    buffer = upload(device, host, semantics, lambda: calls.append("done"))
    view, alive = buffer.to_numpy(), weakref.ref(host)
    assert view.ctypes.data == host.ctypes.data
    del host
    buffer.delete()
    assert (calls, alive() is None, view.tolist()) == ([], False, [0, 1, 2, 3])
    del view
    assert (calls, alive()) == (["done"], None)


@pytest.mark.parametrize("semantics", ZERO_COPY)
def test_on_done_waits_for_the_launch_that_reads_the_array(device, semantics):
    done = threading.Event()
    buffer = upload(device, aligned(2), semantics, done.set)
    run = load(device.client, gated).execute([[buffer]])
    buffer.delete()
    assert not done.is_set()
    device.transfer_to_infeed(5.0)
    assert result_of(run) == [5, 6]
    assert done.wait(LONG)


@pytest.mark.parametrize("semantics", ZERO_COPY)
@pytest.mark.parametrize("host", [aligned(4, offset=8), aligned(8)[::2], aligned(0)])
def test_an_array_that_cannot_be_aliased_is_copied_and_let_go_at_once(device, semantics, host):
    done = threading.Event()
    buffer = upload(device, host, semantics, done.set)
    assert done.is_set() and not np.shares_memory(buffer.to_numpy(), host)
    assert buffer.to_numpy().tolist() == host.tolist()


def test_a_donated_mutable_array_becomes_the_result(device):
    host, done = aligned(3), threading.Event()
    result = donate(upload(device, host, Semantics.MUTABLE_ZERO_COPY, done.set))
    assert result.to_numpy().ctypes.data == host.ctypes.data
    assert host.tolist() == [1, 2, 3] and not done.is_set()
    result.delete()
    assert done.wait(LONG)


@pytest.mark.parametrize("semantics", ZERO_COPY)
def test_an_immutable_or_read_only_array_is_never_written(device, semantics):
    host = aligned(3)
    host.flags.writeable = semantics == Semantics.IMMUTABLE_ZERO_COPY
    assert donate(upload(device, host, semantics)).to_numpy().tolist() == [1, 2, 3]
    assert host.tolist() == [0, 1, 2]


def test_a_copy_of_an_alias_does_not_hold_the_array(device):
    host = aligned(3)
    buffer = upload(device, host, Semantics.IMMUTABLE_ZERO_COPY, lambda: host.fill(-1))
    duplicate = buffer.copy_to(device)
    buffer.delete()
    assert (host.tolist(), duplicate.to_numpy().tolist()) == ([-1] * 3, [0, 1, 2])


@pytest.mark.parametrize("semantics", Semantics)
def test_on_done_does_not_run_if_the_call_fails(semantics):
    calls = []
    with mrt.Client(1, memory_limit=8) as client, pytest.raises(MemoryError):
        upload(client.devices()[0], aligned(2), semantics, lambda: calls.append("done"))
    assert calls == []


@pytest.mark.parametrize(
    "host",
    [
        CUBE,
        np.asfortranarray(CUBE),
        CUBE.transpose(1, 2, 0),
        CUBE[::-1, :, ::-2],
        np.broadcast_to(CUBE[0, :, :1], (2, 3, 4)),
        CUBE.astype(">i4"),
        np.frombuffer(bytes(range(25)), np.int32, offset=1),
        np.array([(1, 2.5), (3, 4.5)], "i1,f8")["f1"],
        CUBE[1, 2, 3],
    ],
)
def test_any_strides_come_in_and_the_layout_is_row_major(device, host):
    buffer, dense = put(device, host), np.array(host, host.dtype.newbyteorder("="), order="C")
    np.testing.assert_array_equal(buffer.to_numpy(), dense, strict=True)
    assert (buffer.shape, buffer.dtype, buffer.nbytes) == (dense.shape, dense.dtype, dense.nbytes)
    assert buffer.layout.minor_to_major == tuple(range(host.ndim))[::-1]
    assert buffer.layout.byte_strides == buffer.to_numpy().strides == dense.strides


def test_only_the_row_major_layout_can_be_asked_for(device):
    def with_layout(*fields, **options):
        return device.client.buffer_from_host(CUBE, device, layout=mrt.Layout(*fields, **options))

    assert with_layout((2, 1, 0)).layout == with_layout((2, 1, 0), (48, 16, 4)).layout
    with pytest.raises(NotImplementedError, match="Tiled") as info:
        with_layout((2, 1, 0), tiles=[(8, 128)])
    assert info.value.code == mrt.StatusCode.UNIMPLEMENTED
    for fields in [((0, 1, 2),), ((2, 1, 0), (96, 32, 8))]:
        with pytest.raises(mrt.UnimplementedError, match="row-major"):
            with_layout(*fields)
    for fields in [((1, 0),), ((2, 2, 0),), ((2, 1, 0), (4,))]:
        with pytest.raises(mrt.InvalidArgumentError, match="dimension"):
            with_layout(*fields)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_stored_and_copied_but_not_computed_with(device, dtype):
    client, host = device.client, np.array([[1.5, -0.0], [np.inf, np.nan]], dtype).T
    manager = client.create_transfer_manager([mrt.ShapeSpec((2, 2), dtype)], device)
    copies = [each.copy_to(client.devices()[1]) for each in (manager.buffer(0), put(device, host))]
    manager.transfer(0, host)
    for buffer in copies:
        assert (np.asarray(buffer).dtype, buffer.to_numpy().tobytes()) == (dtype, host.tobytes())
    with pytest.raises(TypeError, match=r"float16.*astype\(np.float32\)"):
        client.compile(add_one, [mrt.ShapeSpec((2, 2), dtype)])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.array(["a"]), {}, "astype"),
        (np.array([None]), {}, "astype"),
        (np.zeros(1, "M8[s]"), {}, "astype"),
        ([[1], [2, 3]], {}, "not an array"),
        (np.ma.masked_less([1, 2], 2), {}, "filled"),
        (1.0, {"semantics": "zero_copy"}, "HostBufferSemantics"),
        (1.0, {"on_done": 3}, "function"),
        (1.0, {"layout": (1, 0)}, "Layout"),
    ],
)
def test_what_cannot_be_a_buffer_is_refused(device, x, options, message):
    with pytest.raises(mrt.Error, match=message) as info:
        device.client.buffer_from_host(x, device, **options)
    assert info.value.code == mrt.StatusCode.INVALID_ARGUMENT


def test_a_place_must_be_one_of_the_clients(device, client):
    with pytest.raises(ValueError, match="another client"):
        client.buffer_from_host(1.0, device)
    with pytest.raises(TypeError, match="Device or a Memory"):
        put(device).copy_to(1)


def test_contents_cannot_be_changed(device):
    buffer = put(device)
    with pytest.raises(ValueError, match="read-only"):
        buffer.to_numpy()[0] = 9
    np.array(buffer)[0] = 9
    assert buffer.to_numpy().tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match="copy_to"):
        copy.deepcopy(buffer)


def test_a_deleted_buffer_says_so(device):
    buffer = put(device)
    buffer.delete()
    buffer.delete()
    assert buffer.is_deleted() and "deleted" in repr(buffer)
    uses = [buffer.to_numpy, buffer.ready_future, buffer.__dlpack__, lambda: buffer.copy_to(device)]
    for use in uses:
        with pytest.raises(mrt.DeletedError, match="deleted"):
            use()
