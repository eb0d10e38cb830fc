"""The table of slots, called as a C program would. Structs are packed here, from the header."""

import ctypes
import struct

import jax
import numpy as np
from jax_worker import on_minirt

from minirt import StatusCode
from minirt.jax.installation import installed_plugin
from minirt.pjrt import buffers, slot_order


def _read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _call(name, layout, *fields, size=None):
    """The error's address, and the struct's fields after the call."""
    layout = "NP" + layout
    packed = struct.pack(layout, size or struct.calcsize(layout), 0, *fields)
    area = ctypes.create_string_buffer(packed)
    [address] = _read("P", installed_plugin().api + 40 + 8 * slot_order.API.index(name))
    error = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address)(area)
    return error, struct.unpack_from(layout, area)[2:]


def _status(name, layout, *fields, **options):
    error, _ = _call(name, layout, *fields, **options)
    if not error:
        return StatusCode.OK, ""
    _, (_, code) = _call("Error_GetCode", "Pi", error, 0)
    _, (_, text, size) = _call("Error_Message", "PPN", error, 0, 0)
    message = ctypes.string_at(text, size).decode()
    _call("Error_Destroy", "P", error)
    return code, message


def _handle(x):
    with buffers.pointers_are_handles():
        return x.unsafe_buffer_pointer()


@on_minirt
def test_the_header_and_the_chain_of_extensions():
    size, extension, _, _, major, minor = _read("NPNPii", installed_plugin().api)
    assert (size, major, minor) == (40 + 138 * 8, 0, 114)
    assert all(_read("138P", installed_plugin().api + 40))
    types = []
    while extension:
        _, kind, extension = _read("NiP", extension)
        types.append(kind)
    assert sorted(types) == [1, 4, 5, 6, 19]


@on_minirt
def test_bad_calls_give_errors_with_their_codes():
    x = jax.device_put(np.arange(3.0))
    for name, handle in (("Buffer_IsDeleted", _handle(x)), ("Device_IsAddressable", 0)):
        code, message = _status(name, "P?", handle, False, size=24)
        assert code == StatusCode.INVALID_ARGUMENT and "struct_size of 24" in message
    assert _status("Buffer_IsDeleted", "P?q", _handle(x), False, 0)[0] == StatusCode.OK
    assert _status("Device_IsAddressable", "P?", 8, False)[0] == StatusCode.INVALID_ARGUMENT
    dropped = _status("Buffer_DecreaseExternalReferenceCount", "P", _handle(x))
    assert dropped[0] == StatusCode.INVALID_ARGUMENT
    assert _status("Client_DmaMap", "PPN", 0, 0, 0) == (
        StatusCode.UNIMPLEMENTED,
        "minirt does not implement PJRT_Client_DmaMap.",
    )


@on_minirt
def test_bytes_are_read_within_bounds():
    x, target = jax.device_put(np.arange(4.0)), np.zeros(2)
    error, (*_, event) = _call(
        "Buffer_CopyRawToHost", "PPqqP", _handle(x), target.ctypes.data, 8, 16, 0
    )
    assert not error and _status("Event_Await", "P", event)[0] == StatusCode.OK
    _call("Event_Destroy", "P", event)
    assert target.tolist() == [1, 2]
    beyond = _status("Buffer_CopyRawToHost", "PPqqP", _handle(x), target.ctypes.data, 24, 16, 0)
    assert beyond[0] == StatusCode.INVALID_ARGUMENT


@on_minirt
def test_a_deleted_buffer_has_an_event_that_has_failed():
    x = jax.device_put(np.arange(3.0))
    handle = _handle(x)
    _call("Buffer_Delete", "P", handle)
    for _ in range(2):
        error, (_, event) = _call("Buffer_ReadyEvent", "PP", handle, 0)
        assert not error and "deleted" in _status("Event_Await", "P", event)[1]
        _call("Event_Destroy", "P", event)
