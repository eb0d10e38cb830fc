"""A digest of all that a kernel's machine code depends on, apart from the toolchain.

It follows what the kernel can reach. Each kind of value is either understood or makes the kernel
unkeyable, so a kind that nobody thought of costs a compilation and never a wrong answer.
"""

import builtins
import ctypes
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import inspect
import os
import pickle
import sys
from dataclasses import MISSING
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
from numba import types
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import Signature
from numba.core.typing.typeof import typeof_impl
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.cache import overload_index, purity
from minirt.compile.kernels.exceptions.source_map import Place
from minirt.compile.kernels.source import KernelSource
from minirt.core.dtypes import AbstractValue
from minirt.core.python_code import (
    VERSIONED_PACKAGES,
    Wrapper,
    is_device_array,
    is_library,
    numpys_own,
    package_of,
)
from minirt.core.tree_nodes import Node, dataclass_node, is_dataclass_instance

_LOOKS_OUTSIDE = {"open", "input", "eval", "exec", "globals", "vars", "id", "__import__"}
_IN_EVERY_CLASS = {
    *vars(type("Empty", (Exception,), {})),
    "__firstlineno__",
    "__static_attributes__",
}
_PLAIN = (NoneType, EllipsisType, bool, int, float, complex, str, bytes, range)


class _UnkeyableError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    digest: str
    classes: tuple[type, ...]
    """The user's classes. The digest has only what they look like."""
    places: tuple[Place, ...]
    """Where the functions are. The digest leaves that out."""
    addressed: tuple[object, ...]
    """Objects that the digest knows by address. It is void once they are freed."""


def fingerprint(source: KernelSource, arguments: tuple[object, ...]) -> Fingerprint | None:
    """None if the kernel reaches something that cannot be keyed."""
    walk = _Walk()
    try:
        walk.function(source.function, _Mode.COMPILED)
        given = source.name, source.bound, source.keywords, source.options, source.locals
        walk.value((given, arguments), _Mode.COMPILED)
        walk.follow_names()
        walk.check_purity()
    except (_UnkeyableError, RecursionError):
        return None
    found = tuple(walk.classes), tuple(walk.places), tuple(walk.addressed)
    return Fingerprint(walk.hash.hexdigest(), *found)


class _Mode(enum.Enum):
    """How code is used, which decides how much of its captured values can matter."""

    COMPILED = enum.auto()
    """numba compiles it, so it can use only what numba supports."""
    RUN = enum.auto()
    """Python runs it while numba compiles, as it does an `@overload`: see `purity.py`."""


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals, attributes and imports that one code object uses."""
    instructions = list(dis.get_instructions(code))

    def used_by(*operations: str) -> list[str]:
        return sorted({each.argval for each in instructions if each.opname in operations})

    attributes = used_by("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    if "getattr" in code.co_names:
        attributes += [constant for constant in code.co_consts if isinstance(constant, str)]
    return used_by("LOAD_GLOBAL", "LOAD_NAME"), attributes, used_by("IMPORT_NAME")


def _is_known(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in VERSIONED_PACKAGES


def _library_path(value: object) -> tuple[str, str] | None:
    """The module and name under which a known package offers `value`."""
    if isinstance(value, ModuleType):
        return (value.__name__, "") if _is_known(value.__name__) else None
    name = getattr(value, "__name__", None) if callable(value) else None
    if not isinstance(name, str) or name in _LOOKS_OUTSIDE:
        return None
    for module in (getattr(value, "__module__", None), "numpy", "numpy.random", "random"):
        offered = getattr(sys.modules.get(str(module)), "__dict__", {})
        if _is_known(module) and offered.get(name) is value:
            return str(module), name
    return None


class _Walk:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.classes: list[type] = []
        self.places: list[Place] = []
        self.addressed: list[object] = []
        self._used_by_python: list[object] = []
        self._names_in_python: set[str] = set()
        self._names = {overload_index.OPERATORS}
        self._namespaces: list[tuple[ModuleType | type, _Mode]] = []
        self._visited: dict[tuple[int, _Mode], tuple[int, object]] = {}

    def _note(self, *facts: object) -> None:
        self.hash.update(repr(facts).encode())

    def value(self, value: Any, mode: _Mode) -> None:
        kind = type(value := numpys_own(value) if mode is _Mode.COMPILED else value)
        if kind in _PLAIN:
            self._note(pickle.dumps(value))  # unlike a repr, it has a NaN's bits
        elif isinstance(value, Node):
            self._parts("node", mode, value.recipe[0].__name__, value.recipe[1:], tuple(value))
        elif kind in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            self.value(kind, mode)
            self._note(len(value))
            for item in value:
                self.value(item, mode)
        elif kind is dict:
            self._parts("dict", mode, *value.items())
        elif kind in (set, frozenset) and all(type(item) in _PLAIN for item in value):
            self._parts(kind.__name__, mode, *sorted(value, key=repr))
        elif kind is slice:
            self._parts("slice", mode, value.start, value.stop, value.step)
        elif kind is AbstractValue:
            self._note(value)
        elif isinstance(value, np.dtype):
            self._note(value, value.str)
        elif kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            self._array(value)
        elif isinstance(value, enum.Enum):
            self._parts("member", mode, kind, value.name)
        elif isinstance(value, types.Type):
            self._numba_type(value, mode)
        elif kind is Signature:
            self._parts("signature", mode, value.return_type, value.args)
        elif not isinstance(value, Wrapper) and (path := _library_path(value)):
            self._note("library", path)
            self._names.add(path[1])
            if mode is _Mode.RUN:
                self._used_by_python.append(value)
        elif self._is_new(value, mode):
            self._object(value, mode)

    def _parts(self, tag: str, mode: _Mode, *parts: object) -> None:
        self._note(tag)
        self.value(parts, mode)

    def _is_new(self, value: object, mode: _Mode) -> bool:
        if (id(value), mode) in self._visited:
            self._note("again", self._visited[id(value), mode][0])
            return False
        self._visited[id(value), mode] = len(self._visited), value
        return True

    def _array(self, array: np.ndarray | np.generic) -> None:
        if array.dtype.hasobject:
            raise _UnkeyableError
        self._note(type(array), array.dtype, array.dtype.str, array.shape, array.strides)
        self._note(array.flags.writeable)
        self.hash.update(np.ravel(array, "A").view(np.uint8).data)

    def _numba_type(self, kind: types.Type, mode: _Mode) -> None:
        if isinstance(kind, types.ClassInstanceType):
            self._parts("instance", mode, kind.class_type)
        elif isinstance(kind, types.ClassType):
            if self._is_new(kind, mode):
                members = kind.jit_methods, kind.jit_props, kind.jit_static_methods
                self._parts(kind.class_name, mode, dict(kind.struct), members)
        elif isinstance(kind, types.DeferredType):
            raise _UnkeyableError
        else:
            self._parts("type", mode, type(kind), kind.key, getattr(kind, "sig", None))

    def _object(self, value: Any, mode: _Mode) -> None:
        if isinstance(value, FunctionType):
            self._helper(value, mode)
        elif isinstance(value, ModuleType):
            if mode is _Mode.RUN and is_library(value):
                raise _UnkeyableError
            self._note("module")
            self._namespaces.append((value, mode))
        elif isinstance(value, CPUDispatcher):
            if mode is _Mode.RUN and value.overloads:  # Python would call code that may be stale
                raise _UnkeyableError
            declared = None if numba_internals.can_compile(value) else value.nopython_signatures
            self._parts("njit", mode, value.targetoptions, value.locals, declared)
            self.function(value.py_func, mode)
        elif isinstance(value, numba_internals.Intrinsic):
            definition, prefers_literals = numba_internals.intrinsic_parts(value)
            self._parts("intrinsic", mode, prefers_literals)
            self.function(definition, _Mode.RUN)
        elif isinstance(value, functools.partial):
            self._parts("partial", mode, value.func, value.args, value.keywords)
        elif isinstance(value, type) and not isinstance(value, JitClassType):
            self._class(value, mode)
        elif mode is _Mode.RUN:
            raise _UnkeyableError
        else:
            self._compiled_object(value)

    def _compiled_object(self, value: Any) -> None:
        mode = _Mode.COMPILED
        if isinstance(value, JitClassType):
            self.value(value.class_type, mode)
        elif isinstance(value, Wrapper):
            function, options = value.as_helper()
            self._parts("jit", mode, function, dict(options))
        elif is_device_array(value):
            self._array(np.asarray(value))
        elif is_dataclass_instance(value):
            self.value(dataclass_node(value), mode)
        elif isinstance(value, DUFunc):
            self._note(value.reorderable)
            self._ufunc(value, numba_internals.scalar_dispatcher(value))
        elif isinstance(value, GUFunc):
            self._note(value.gufunc_builder.signature, value.gufunc_builder.writable_args)
            self._ufunc(value, value.gufunc_builder.nb_func)
        elif isinstance(value, StencilFunc):
            self._parts("stencil", mode, value.mode, value.options)
            self.function(value.kernel_ir.func_id.func, mode)
        elif isinstance(value, ctypes._CFuncPtr):  # type: ignore[attr-defined]  # noqa: SLF001
            self._note(value.argtypes, value.restype, id(value))
            self.addressed.append(value)
        elif _is_known(type(value).__module__) and hasattr(
            typeof_impl(value, None), "literal_value"
        ):
            self._note("constant", repr(value), str(value))  # see `register_constant_class`
        else:
            raise _UnkeyableError

    def _class(self, kind: type, mode: _Mode) -> None:
        self._note("class", kind.__module__, kind.__qualname__)
        self.classes.append(kind)
        if mode is _Mode.RUN:  # Python can reach its methods and attributes
            own = [name for base in kind.__mro__ if not is_library(base) for name in vars(base)]
            if not issubclass(kind, BaseException) or {*own} - _IN_EVERY_CLASS:
                raise _UnkeyableError
        if issubclass(kind, enum.Enum):
            members = {name: member.value for name, member in kind.__members__.items()}
            self._parts("enum", mode, issubclass(kind, int), members)
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self._parts("namedtuple", mode, kind._fields, kind.__new__.__defaults__)
        elif dataclasses.is_dataclass(kind):
            self._dataclass(kind)
        elif issubclass(kind, BaseException):
            self._note("exception", issubclass(kind, Exception))
        else:
            raise _UnkeyableError

    def _dataclass(self, kind: type) -> None:
        fields = [
            (
                f.name,
                f.init,
                f.kw_only,
                bool(f.metadata.get("static")),
                f.default_factory is MISSING,
            )
            + (() if f.default is MISSING else (f.default,))
            for f in dataclasses.fields(kind)
        ]
        self._parts("dataclass", _Mode.COMPILED, fields, hasattr(kind, "__post_init__"))
        self._namespaces.append((kind, _Mode.COMPILED))
        self._names.add("__call__")

    def _ufunc(self, ufunc: DUFunc | GUFunc, compiler: CPUDispatcher) -> None:
        loops = [
            result.signature
            for result in compiler.overloads.values()
            if numba_internals.is_frozen(ufunc)
        ]
        self._parts("ufunc", _Mode.COMPILED, compiler.targetoptions, loops, ufunc.identity)
        self.function(compiler.py_func, _Mode.COMPILED)

    def _helper(self, function: FunctionType, mode: _Mode) -> None:
        if package_of(function) in sys.stdlib_module_names - {"__main__"}:
            raise _UnkeyableError
        registered = overload_index.of_function(function)
        self._extensions(registered)
        if mode is _Mode.RUN or not registered:
            self.function(function, mode)

    def _extensions(self, group: list[overload_index.Extension]) -> None:
        for extension in group:
            template, definition = extension.template, extension.definition
            if extension.is_installed:  # an upgrade rewrites all of a package's files
                status = os.stat(definition.__code__.co_filename)
                self._note(definition.__qualname__, status.st_mtime_ns, status.st_size)
                continue
            if template is None:  # its typing is registered elsewhere, out of sight
                raise _UnkeyableError
            later = list(map(group.index, overload_index.redefinitions(extension, group)))
            owner = str(extension.target) if isinstance(extension.target, tuple) else None
            options = numba_internals.jit_options(template), template.prefer_literal
            self._parts("extension", _Mode.COMPILED, owner, later, options)
            if extension.is_jitable:
                self.function(extension.target, _Mode.COMPILED)
            else:
                self.function(definition, _Mode.RUN)

    def function(self, function: object, mode: _Mode) -> None:
        if not isinstance(function, FunctionType):
            raise _UnkeyableError
        namespace = vars(builtins) | function.__globals__
        names = self._code(function.__code__, function.__code__.co_firstlineno, mode)
        captured = {name: namespace[name] for name in sorted(names) if name in namespace}
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a cell is still empty
            raise _UnkeyableError from None
        defaults = function.__defaults__, function.__kwdefaults__
        self._parts("function", mode, captured, cells, defaults)
        if mode is _Mode.RUN:
            self._parts(function.__name__, mode, vars(function))

    def _code(self, code: CodeType, base_line: int, mode: _Mode) -> set[str]:
        """Returns the globals that the code, and the code inside it, uses."""
        lines = [(start, line - base_line) for start, _, line in code.co_lines() if line]
        last_line = base_line + max(line for _, line in lines)
        self.places.append(Place(code.co_name, code.co_filename, code.co_firstlineno, last_line))
        self._note(code.co_name, code.co_code, code.co_exceptiontable, code.co_names, lines)
        self._note(code.co_varnames, code.co_freevars, code.co_cellvars, code.co_argcount)
        flags = code.co_flags & ~inspect.CO_NESTED
        self._note(code.co_posonlyargcount, code.co_kwonlyargcount, flags, len(code.co_consts))
        used_globals, attributes, imports = _names_in(code)
        if not all(map(_is_known, imports)):
            raise _UnkeyableError
        self._names.update(attributes)
        if mode is _Mode.RUN:
            self._names_in_python.update(attributes)
            self._used_by_python += map(importlib.import_module, imports)
        names = set(used_globals)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                names |= self._code(constant, base_line, mode)
            else:
                self.value(constant, _Mode.COMPILED)
        return names

    def check_purity(self) -> None:
        if not purity.are_pure(self._used_by_python, self._names_in_python):
            raise _UnkeyableError

    def follow_names(self) -> None:
        """Add attributes of modules and dataclasses, and extensions, that any of the code names.

        A module can be passed to a helper, so a name counts wherever it appears.
        """
        done: set[tuple[int, str]] = set()
        while pending := [
            (index, name)
            for index in range(-1, len(self._namespaces))
            for name in sorted(self._names)
            if (index, name) not in done
        ]:
            done.update(pending)
            named = overload_index.by_name()
            for index, name in pending:  # the index is a namespace's, or -1 for the extensions
                if index < 0:
                    self._extensions(named.get(name, []))
                else:
                    self._attribute(index, name)

    def _attribute(self, index: int, name: str) -> None:
        owner, mode = self._namespaces[index]
        if isinstance(owner, ModuleType):
            found = getattr(owner, name, MISSING)
        else:  # a dataclass, of which compiled code can use methods, properties and constants
            found = next((vars(c)[name] for c in owner.__mro__[:-1] if name in vars(c)), MISSING)
            found = MISSING if inspect.ismemberdescriptor(found) else getattr(found, "fget", found)
        if found is not MISSING:
            self._note("attribute", index, name)
            self.value(found, mode)
