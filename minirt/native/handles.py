"""Python objects that own something native, safely under Ctrl-C.

A signal handler can raise between any two bytecodes. So nothing that must be released ever passes
through a Python variable, and no release runs Python code:

- Python makes an empty `Handle`, and a native function writes the reference into it. The handle's
  destructor is a native function too, which does nothing to an empty one.
- A native function that keeps a Python object counts the reference itself, under the GIL.

The cycle collector runs all destructors in a cycle first, in any order, so a user's `__del__` could
find its array freed. Handles are therefore hidden from it, and must not refer to their holders.
"""

import ctypes
import itertools
from typing import Any, NoReturn, Self

from minirt.native.builtin_native import as_builtin
from minirt.native.language.functions import NativeFunction
from minirt.native.language.structs import WORD, Struct

_as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def fields_of(struct: type[Struct]) -> list[tuple[str, Any]]:
    """The `_fields_` of a handle that native code sees as `struct`. Each word reads as an int."""
    offsets = [*(field.offset for field in struct.FIELDS.values()), struct.SIZE]
    return [
        (name, ctypes.c_int64 if stop - start == WORD else ctypes.c_byte * (stop - start))
        for name, (start, stop) in zip(struct.FIELDS, itertools.pairwise(offsets), strict=True)
    ]


class Handle(ctypes.Structure):
    __slots__ = ()
    __init__ = _as_method(_untrack)

    @classmethod
    def destroy_with(cls, function: NativeFunction[..., None]) -> None:
        """Call before the first handle is filled. `function` must leave the handle empty."""
        for name in ("__del__", "release"):
            setattr(cls, name, _as_method(as_builtin(function)))

    def release(self) -> None:
        """Do now what the destructor would do."""

    @property
    def address(self) -> int:
        """Of the handle itself, for the native function that fills it."""
        return ctypes.addressof(self)

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} refers to this process, and cannot be pickled.")


def python_object_at(address: int) -> Any:
    """An object that native code holds a reference to."""
    return ctypes.cast(address, ctypes.py_object).value
