"""Typed pointers to raw memory, declared once for both Python and native code.

A struct object is only an address. Its annotations lay out its fields as C would: a number, a
pointer, or an `Atomic`, which lies inline. Python and native code use the same spelling:
`Storage(address)` casts, `storage.nbytes` loads, and `storages[i]` steps through an array.
"""

import ctypes
import dataclasses
import functools
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

WORD = 8
CACHE_LINE = 64

_word_at = ctypes.c_int64.from_address


@dataclasses.dataclass(frozen=True)
class CInteger:
    """A C integer that is narrower than a word. It is an `int` once it has been read."""

    nbytes: int
    is_signed: bool

    @property
    def values(self) -> range:
        start = -(1 << (8 * self.nbytes - 1)) if self.is_signed else 0
        return range(start, start + (1 << 8 * self.nbytes))


I32 = Annotated[int, CInteger(4, is_signed=True)]
U32 = Annotated[int, CInteger(4, is_signed=False)]
U8 = Annotated[int, CInteger(1, is_signed=False)]

Declared = type | CInteger | None
"""What an annotation says: a class, a narrow integer, or no value."""


def declared_by(annotation: object, module: str) -> Declared:
    if isinstance(annotation, str):
        return declared_by(getattr(sys.modules[module], annotation), module)
    if annotation is None:
        return None
    if isinstance(annotation, type) and (
        annotation in (int, bool, float) or issubclass(annotation, Pointer)
    ):
        return annotation
    if typing.get_origin(annotation) is Annotated:
        return typing.get_args(annotation)[1]
    raise TypeError(f"native code has no type {annotation!r}")


def c_type(declared: Declared) -> Any:
    """The ctypes class of a field or a result."""
    if isinstance(declared, CInteger):
        return getattr(ctypes, f"c_{'' if declared.is_signed else 'u'}int{8 * declared.nbytes}")
    return ctypes.c_double if declared is float else ctypes.c_int64


class Signature(NamedTuple):
    result: Declared
    parameters: tuple[Declared, ...]


def signature_of(function: Callable[..., object], *, skip: int = 0) -> Signature:
    code, annotations = function.__code__, function.__annotations__
    names = ["return", *code.co_varnames[skip : code.co_argcount]]
    is_variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if is_variadic or code.co_kwonlyargcount or not set(names) <= set(annotations):
        raise TypeError(
            f"{function.__qualname__} must have positional parameters only, and an annotation for "
            "each and for its result"
        )
    result, *parameters = (declared_by(annotations[name], function.__module__) for name in names)
    return Signature(result, tuple(parameters))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Pointer:
    """An address whose class says what lies there."""

    def __init__(self, address: int) -> None:
        self.address = address

    # Not Python code, as ctypes would turn Ctrl-C inside that into its own error.
    _as_parameter_ = property(operator.attrgetter("address"))


class Words(Pointer):
    """A pointer to 64-bit integers."""

    def __getitem__(self, index: int) -> int:
        return _word_at(self.address + WORD * index).value

    def __setitem__(self, index: int, value: int) -> None:
        _word_at(self.address + WORD * index).value = value

    def read(self, count: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * count).from_address(self.address))


class _Compiled(Protocol):
    @property
    def signature(self) -> Signature: ...

    @property
    def address(self) -> int: ...


class Function(Pointer):
    """A pointer to a C function. A subclass gives its type by a `__call__` that has no body.

    Only native code can make the call.
    """

    @classmethod
    def signature(cls) -> Signature:
        return signature_of(vars(cls)["__call__"], skip=1)

    @classmethod
    def check(cls, function: _Compiled) -> None:
        if function.signature != cls.signature():
            raise TypeError(f"a {cls.__name__} has {cls.signature()}, not {function.signature}")

    @classmethod
    def of(cls, function: _Compiled) -> Self:
        """Point to a native function, which must have this type."""
        cls.check(function)
        return cls(function.address)


@dataclasses.dataclass(frozen=True)
class _Placement:
    inline: bool = False
    nbytes: int | None = None
    starts_line: bool = False


def inline(nbytes: int | None = None, *, starts_line: bool = False) -> Any:
    """Declare a field that lies in the struct itself. Reading it gives its address."""
    return _Placement(True, nbytes, starts_line)


def new_line() -> Any:
    """Declare a field that starts a cache line, away from what other threads write."""
    return _Placement(starts_line=True)


class Field:
    """One field of a struct: where it lies, and its accessors for Python."""

    def __init__(
        self, owner: type, annotation: object, offset: int, nbytes: int, is_inline: bool
    ) -> None:
        self._module = owner.__module__
        self._annotation = annotation
        self.offset = offset
        self.nbytes = nbytes
        self.is_inline = is_inline

    @functools.cached_property
    def kind(self) -> Declared:
        return declared_by(self._annotation, self._module)

    @functools.cached_property
    def _accessors(self) -> tuple[Callable[[int], Any], Callable[[Any], object]]:
        return c_type(self.kind).from_address, self.kind if isinstance(self.kind, type) else int

    def __get__(self, struct: Pointer | None, owner: type) -> Any:
        if struct is None:
            return self
        at, wrap = self._accessors
        address = struct.address + self.offset
        return wrap(address if self.is_inline else at(address).value)

    def __set__(self, struct: Pointer, value: float | Pointer) -> None:
        stored = value.address if isinstance(value, Pointer) else value
        if isinstance(self.kind, CInteger) and int(stored) not in self.kind.values:
            raise OverflowError(f"{stored} does not fit in a field of {self.nbytes} bytes")
        self._accessors[0](struct.address + self.offset).value = stored


class Struct(Pointer):
    """The base of all structs. A subclass extends its parent's fields."""

    SIZE: ClassVar[int] = 0
    FIELDS: ClassVar[dict[str, Field]] = {}
    _ALIGNMENT: ClassVar[int] = 1
    _ALWAYS_INLINE: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.FIELDS = dict(cls.FIELDS)
        offset = cls.SIZE
        for name, annotation in inspect.get_annotations(cls).items():
            if name == "address" or name in cls.FIELDS:
                raise TypeError(f"{cls.__name__} already has an attribute called {name}")
            placement = cls.__dict__.get(name, _Placement())
            is_inline = placement.inline or getattr(annotation, "_ALWAYS_INLINE", False)
            if is_inline:
                nbytes = placement.nbytes or annotation.SIZE
                alignment = min(WORD, getattr(annotation, "_ALIGNMENT", WORD))
            elif typing.get_origin(annotation) is Annotated:
                nbytes = alignment = typing.get_args(annotation)[1].nbytes
            else:
                nbytes = alignment = WORD
            alignment = CACHE_LINE if placement.starts_line else alignment
            cls._ALIGNMENT = max(cls._ALIGNMENT, alignment)
            offset = round_up(offset, alignment)
            cls.FIELDS[name] = Field(cls, annotation, offset, nbytes, is_inline)
            setattr(cls, name, cls.FIELDS[name])
            offset += nbytes
        cls.SIZE = round_up(offset, cls._ALIGNMENT)

    def __getitem__(self, index: int) -> Self:
        return type(self)(self.address + index * self.SIZE)


class Atomic(Struct):
    """A word that several threads use. `value` is a plain access, for when only one does."""

    _ALWAYS_INLINE = True

    value: int


class CInt(Struct):
    """What a C function's `int *` points to."""

    value: I32


class Arena:
    """Zeroed, line-aligned memory that lives as long as this object."""

    def __init__(self) -> None:
        self._pieces: list[ctypes.Array[Any]] = []

    def allocate(self, nbytes: int) -> int:
        piece = ctypes.create_string_buffer(round_up(nbytes, CACHE_LINE) + CACHE_LINE)
        self._pieces.append(piece)
        return round_up(ctypes.addressof(piece), CACHE_LINE)

    def words(self, values: Iterable[int]) -> Words:
        items: list[Any] = list(values)
        address = self.allocate(WORD * len(items))
        (ctypes.c_int64 * len(items)).from_address(address)[:] = items
        return Words(address)
