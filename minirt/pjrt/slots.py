"""How a slot is written in Python, and the objects that handles stand for."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from minirt import errors
from minirt.native.language.structs import Arena, Struct
from minirt.pjrt import abi
from minirt.pjrt.state_native import do_nothing

_Args = TypeVar("_Args", bound=Struct)
_Handle = TypeVar("_Handle", bound="Handle")
Attributes = Mapping[str, str | int | float | Sequence[int]]

PYTHON_SLOTS: dict[str, Callable[[int], None]] = {}
"""Each takes the address of its struct, and raises its error. If interrupted, it runs again."""

handles: dict[int, "Handle"] = {}


class Handle:
    """What a pointer of the API stands for. It owns the memory of all answers about it."""

    def __init__(self, nbytes: int = 1) -> None:
        self.arena = Arena()
        self.address = self.arena.allocate(nbytes)
        self._kept: dict[bytes, int] = {}

    def publish(self) -> int:
        handles[self.address] = self
        return self.address

    @classmethod
    def at(cls: type[_Handle], address: int) -> _Handle:
        found = handles.get(address)
        if not isinstance(found, cls):
            raise errors.InvalidArgumentError(f"{address:#x} is no live {cls.__name__}.")
        return found

    def keep(self, data: bytes) -> int:
        """The address of a copy, which is the same for each repetition of a question."""
        if data not in self._kept:
            address = self.arena.allocate(len(data))
            ctypes.memmove(address, data, len(data))
            self._kept[data] = address
        return self._kept[data]

    def keep_words(self, values: Iterable[int]) -> int:
        return self.keep(packed(values))

    def keep_attributes(self, attributes: Attributes) -> int:
        area = ctypes.create_string_buffer(abi.NamedValue.SIZE * len(attributes))
        for index, (name, value) in enumerate(attributes.items()):
            item = abi.NamedValue(ctypes.addressof(area))[index]
            item.struct_size = abi.NamedValue.SIZE
            item.name, item.name_size = self.keep(name.encode()), len(name.encode())
            if isinstance(value, int):
                item.type, item.value, item.value_size = abi.INT64, value, 1
            elif isinstance(value, float):
                item.type, item.value_size = abi.FLOAT, 1
                item.value = int.from_bytes(ctypes.c_float(value), sys.byteorder)
            elif isinstance(value, str):
                text = value.encode()
                item.type, item.value, item.value_size = abi.STRING, self.keep(text), len(text)
            else:
                item.type, item.value_size = abi.INT64_LIST, len(value)
                item.value = self.keep_words(value)
        return self.keep(area.raw)


def packed(values: Iterable[int], c_type: Any = ctypes.c_int64) -> bytes:
    items = list(values)
    return bytes((c_type * len(items))(*items))


def slot(*names: str) -> Callable[[Callable[[_Args], None]], None]:
    """Make a function the slot of these names, behind a check of its struct's size."""

    def declare(function: Callable[[_Args], None]) -> None:
        _add(names, function.__annotations__["args"], function)

    return declare


def _add(names: Sequence[str], kind: type[Struct], function: Callable[[Any], None]) -> None:
    # jaxlib leaves the size of the profiler's structs unset.
    least = abi.least_size(kind) if issubclass(kind, abi.Extensible) else None

    def checked(address: int) -> None:
        if least and (size := abi.Extensible(address).struct_size) < least:
            raise short_struct(size)
        function(kind(address))

    PYTHON_SLOTS.update(dict.fromkeys(names, checked))


def short_struct(size: int) -> errors.InvalidArgumentError:
    return errors.InvalidArgumentError(
        f"A PJRT call has a struct_size of {size}, which is too small for its arguments. The "
        "caller was built for an older version of the PJRT C API."
    )


class Getters:
    """Declares the slots that only ask about one kind of handle. `names` are split at spaces."""

    def __init__(self, kind: type[Handle]) -> None:
        self._kind = kind

    def number(self, names: str, query: type[abi.HandleArgs], get: Callable[[Any], int]) -> None:
        def answer(args: Any) -> None:
            args.answer = get(self._kind.at(args.handle))

        _add(names.split(), query, answer)

    def array(
        self,
        names: str,
        get: Callable[[Any], str | bytes | Sequence[int]],
        query: type[abi.HandleArgs] = abi.ArrayQuery,
    ) -> None:
        """A text, bytes, or words."""

        def answer(args: Any) -> None:
            handle = self._kind.at(args.handle)
            value = get(handle)
            value = value.encode() if isinstance(value, str) else value
            args.items = handle.keep(value if isinstance(value, bytes) else packed(value))
            args.count = len(value)
            if isinstance(args, abi.OwnedArrayQuery):
                args.owner, args.deleter = args.items, do_nothing.address

        _add(names.split(), query, answer)

    def texts(self, names: str, get: Callable[[Any], Sequence[bytes] | None]) -> None:
        def answer(args: abi.ArraysQuery) -> None:
            handle = self._kind.at(args.handle)
            texts = get(handle)
            args.count = args.items = args.sizes = 0
            if texts is not None:
                args.count = len(texts)
                args.items = handle.keep_words(map(handle.keep, texts))
                args.sizes = handle.keep_words(map(len, texts))

        _add(names.split(), abi.ArraysQuery, answer)

    def attributes(
        self, names: str, query: type[abi.HandleArgs], get: Callable[[Any], Attributes]
    ) -> None:
        def answer(args: Any) -> None:
            handle = self._kind.at(args.handle)
            attributes = get(handle)
            args.items, args.count = handle.keep_attributes(attributes), len(attributes)
            if isinstance(args, abi.OwnedArrayQuery):
                args.owner, args.deleter = args.items, do_nothing.address

        _add(names.split(), query, answer)
