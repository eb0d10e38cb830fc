"""Handlers for XLA's FFI, written with ctypes from its header, which XLA itself can call too."""

import ctypes
import struct
import threading

import jax
import numpy as np

_DTYPES = dict(
    enumerate(["", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
)
_Handler = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_SLOTS = {"error": 0, "set state": 7, "get state": 8, "allocate": 9, "free": 10, "new future": 13}
_SLOTS |= {"set available": 14, "set error": 15, "device": 17}
_kept = []


def _read(layout, address):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _array(dtype, address, shape):
    nbytes = int(np.prod(shape)) * np.dtype(_DTYPES[dtype]).itemsize
    return np.ndarray(shape, _DTYPES[dtype], (ctypes.c_char * nbytes).from_address(address))


def _buffers(address):
    _, _, count, _, items = _read("NPqPP", address)
    described = (_read("NPiPqP", item)[2:] for item in _read(f"{count}P", items))
    return [_array(dtype, data, _read(f"{ndim}q", dims)) for dtype, data, ndim, dims in described]


def _attributes(address):
    _, _, count, kinds, names, values = _read("NPqPPP", address)
    found = {}
    columns = _read(f"{count}i", kinds), _read(f"{count}P", names), _read(f"{count}P", values)
    for kind, name, value in zip(*columns, strict=True):
        if kind == 1:
            dtype, size, data = _read("iNP", value)
            item = _array(dtype, data, [size]).copy()
        elif kind == 2:
            item = _attributes(value)
        elif kind == 3:
            item = _array(*_read("iP", value), ())[()]
        else:
            item = ctypes.string_at(*_read("PN", value))
        found[ctypes.string_at(*_read("PN", name)).decode()] = item
    return found


class Frame:
    def __init__(self, address):
        self.address = address
        _, _, self._api, self.context = _read("NPPP", address)

    operands = property(lambda self: _buffers(self.address + 40))
    results = property(lambda self: _buffers(self.address + 80))
    attributes = property(lambda self: _attributes(self.address + 120))

    def ask(self, name, layout, *fields):
        """The function's result, and its struct's fields afterwards."""
        layout = "NP" + layout
        area = ctypes.create_string_buffer(struct.pack(layout, struct.calcsize(layout), 0, *fields))
        [function] = _read("P", self._api + 48 + 8 * _SLOTS[name])
        return _Handler(function)(ctypes.addressof(area)), struct.unpack_from(layout, area)[2:]

    def error(self, code, message):
        text = ctypes.create_string_buffer(message.encode())
        return self.ask("error", "Pi", ctypes.addressof(text), code)[0]

    def finish_later(self, work):
        """`work` runs on another thread, and returns an error or None."""
        _, [future] = self.ask("new future", "P", 0)
        ctypes.c_int64.from_address(self.address + 168).value = future

        def run():
            error = work()
            self.ask("set error" if error else "set available", "PP", future, error or 0)

        threading.Timer(0.01, run).start()


def handler(function):
    """`function` takes a `Frame`, and returns an error or None."""

    @_Handler
    def call(address):
        if extension := _read("NP", address)[1]:  # XLA asks for the version at registration
            [metadata] = _read("P", extension + 24)
            ctypes.memmove(metadata + 8, struct.pack("NPii", 24, 0, 0, 3), 24)
            return 0
        return function(Frame(address)) or 0

    _kept.append(call)
    return jax.ffi.pycapsule(call)


def register(function):
    jax.ffi.register_ffi_target(function.__name__, handler(function))
    return function.__name__


def register_type(name, on_delete):
    """The address of the type's id."""
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_int64)(on_delete)
    type_id = ctypes.c_int64()
    info = (ctypes.c_int64 * 3)(24, 0, ctypes.cast(deleter, ctypes.c_void_p).value)
    _kept.append((deleter, type_id, info))
    parts = {"type_id": type_id, "type_info": info}
    capsules = {key: jax.ffi.pycapsule(ctypes.addressof(x)) for key, x in parts.items()}
    jax.ffi.register_ffi_type(name, capsules)
    return ctypes.addressof(type_id)
