"""The cache key of a compilation unit: its functions' source, and every value that they capture.

Each kind of value is either understood or leaves the unit without a key, so a kind that nobody
thought of costs a compilation and never runs stale code.
"""

import enum
import hashlib
import marshal
import opcode
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType, NoneType

import numpy as np

from minirt.core.python_code import names_in
from minirt.native.language.declarations import Declaration, Definition, Intrinsic
from minirt.native.language.structs import CInteger, Function, Pointer, Struct
from minirt.native.loader import disk_cache, sources

_COMPILER = "native/language"
_LOADS_A_GLOBAL = re.compile(rb"\x%02x*\x%02x" % (opcode.EXTENDED_ARG, opcode.opmap["LOAD_GLOBAL"]))
_PLAIN = {NoneType, bool, int, float, str, bytes}
_KNOWN_BY_REPR = (*_PLAIN, range, CInteger, np.dtype)
_MARSHAL_WITHOUT_REFERENCES = 2  # later versions show which equal values are one object
# The toolchain's versions cover these.
_LIBRARIES = {"llvmlite", "numpy", *sys.stdlib_module_names} - {"__main__"}


class _UnkeyableError(Exception):
    pass


def cache_key(functions: Sequence[Definition], checked: bool) -> str | None:
    walk = _Walk()
    try:
        for function in functions:
            walk.definition(function)
        walk.finish()
    except _UnkeyableError:
        return None
    facts = marshal.dumps((checked, walk.facts), _MARSHAL_WITHOUT_REFERENCES)
    return disk_cache.key_for("unit", hashlib.sha256(facts).hexdigest(), folders=(_COMPILER,))


def _globals_in(code: CodeType) -> Iterator[str]:
    """`dis.get_instructions` would add a tenth of a second to every start."""
    words = code.co_code
    for load in _LOADS_A_GLOBAL.finditer(words[::2]):
        argument = int.from_bytes(words[2 * load.start() + 1 : 2 * load.end() : 2])
        yield code.co_names[argument >> 1]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_in(constant)


def _is_library(value: object) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(module).partition(".")[0] in _LIBRARIES


def _is_class_constant(name: str, value: object) -> bool:
    """Not a field, a method or Python's own."""
    return not (hasattr(value, "__get__") or name.startswith("__") or name == "FIELDS")


class _Walk:
    def __init__(self) -> None:
        self.facts: list[object] = []
        # What stands for each object that has been met, by its id. `_objects` keeps those alive.
        self._met: dict[int, object] = {id(kind): ("class", kind.__name__) for kind in _PLAIN}
        self._objects: list[object] = []

    def finish(self) -> None:
        for each in self._objects:  # it grows meanwhile
            self._object(each)

    def definition(self, function: Definition) -> None:
        self._object(function, with_body=True)

    def _value(self, value: object, names: Sequence[str] = ()) -> None:
        if type(value) in _PLAIN:
            self.facts.append(value)
        elif id(value) in self._met:
            self.facts.append(self._met[id(value)])
        elif isinstance(value, tuple | list):
            self.facts.append(("sequence", len(value), getattr(value, "_fields", None)))
            for item in value:
                self._value(item)
        elif isinstance(value, _KNOWN_BY_REPR):
            self.facts.append(("repr", repr(value)))
        elif isinstance(value, dict):
            self._value(list(value.items()))
        elif isinstance(value, Pointer):
            self._value((type(value), value.address))
        elif _is_library(value) and hasattr(value, "__name__"):
            self.facts.append(("library", value.__name__))
            if isinstance(value, ModuleType):
                found = [(name, vars(value).get(name)) for name in names]
                self._value([pair for pair in found if isinstance(pair[1], int | float)])
        elif isinstance(value, ModuleType):
            for name in names:
                if name in vars(value):
                    self.facts.append(name)
                    self._value(vars(value)[name], [each for each in names if each != name])
        elif type(value).__module__ == "llvmlite.ir.types":
            self.facts.append(str(value))
        else:
            self._met[id(value)] = ("object", len(self._objects))
            self._objects.append(value)
            self._value(value)

    def _object(self, value: object, *, with_body: bool = False) -> None:
        if isinstance(value, Declaration):
            result, parameters = value.signature
            self.facts.append((type(value).__name__, value.source.__name__))
            self._value((result, *parameters))
            if isinstance(value, Intrinsic):
                self._value(value.emit)
            elif isinstance(value, Definition):
                self.facts.append((value.symbol, value.is_exported))
                if with_body or not value.is_exported:
                    self._body(value.source, value.text)
        elif isinstance(value, FunctionType):  # one that emits an intrinsic
            self._body(value, sources.text_of(value))
            self._value((value.__code__.co_code, value.__defaults__, value.__kwdefaults__))
        elif isinstance(value, type) and issubclass(value, Pointer):
            self._value((value.__qualname__, value.__bases__))
            self._value([pair for pair in vars(value).items() if _is_class_constant(*pair)])
            if issubclass(value, Struct):
                for name, field in value.FIELDS.items():
                    self.facts.append((name, field.offset, field.nbytes, field.is_inline))
                    self._value(field.kind)
            elif issubclass(value, Function) and value is not Function:
                self._value(value.signature())
        elif isinstance(value, enum.EnumType):
            self._value(dict(value.__members__))
        else:
            raise _UnkeyableError

    def _body(self, function: Callable[..., object], text: bytes) -> None:
        code = function.__code__
        self.facts.append((sources.checksum(text), code.co_firstlineno))
        names = list(names_in(code))
        for name in dict.fromkeys(_globals_in(code)):
            if name in function.__globals__:
                self.facts.append(name)
                self._value(function.__globals__[name], names)
        for cell in function.__closure__ or ():
            self._value(cell.cell_contents, names)
