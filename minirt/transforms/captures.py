"""What a traced function reads besides its arguments, so that `jit` can tell when that changes.

The search starts at the function and its static arguments. It follows the globals, closures,
attributes and items that the user's code names, and stops at libraries.
"""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import inspect
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.view import Version
from minirt.core.config import logger
from minirt.core.python_code import Wrapper, is_library
from minirt.errors import FailedPreconditionError, InvalidArgumentError
from minirt.tracing.call_keys import static_key
from minirt.tracing.trace import Tracer
from minirt.transforms.written_arguments import nodes

_WATCHES_BEFORE_HINT = 10_000
_BYTES_BEFORE_HINT = 2**24
_DESCRIPTIONS = ("shape", "ndim", "size", "dtype")
_VALUES = (bool, int, float, complex, str, bytes, np.generic)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_DELETED = (LookupError, ValueError, AttributeError)
_ARGUMENTS = ("argument ", "self.")
_RANDOM_MODULES = ("numpy.random", "minirt.numpy.random")


@dataclasses.dataclass(slots=True)
class _Watch:
    name: str
    read: Callable[[], object]
    value: object
    write: Callable[[object], object] | None = None

    def now(self) -> object:
        try:
            return self.read()
        except _DELETED:
            return self

    def holds(self) -> bool:
        now = self.now()
        if now is self.value:
            return True
        if type(now) is bytes:
            return now == self.value
        return isinstance(now, _VALUES) and static_key(now) == self._key()

    def _key(self) -> object:
        return static_key(self.value) if isinstance(self.value, _VALUES) else None


class Captures:
    """Make one before the function is traced, and `settle` it afterwards."""

    def __init__(
        self, function: object, arguments: Iterable[tuple[int | str, object]], dynamic: list[object]
    ) -> None:
        self.arrays: list[object] = []
        self.watches: list[_Watch] = []
        self._large: list[str] = []
        """The names of the NumPy arrays that take long to compare."""
        self._generators: list[_Watch] = []
        self._names = {"__call__"}
        """The attributes and strings in the code that has been found."""
        self._owners: list[tuple[str, Any, set[str]]] = []
        """What has attributes or string keys, with the names that were tried on it."""
        self._seen: dict[int, object] = {}
        self._pending = collections.deque[tuple[str, Any]]([("self", function)])
        for label, value in arguments:
            is_dynamic = any(value is each for each in dynamic)
            roots = filter(callable, nodes([value])) if is_dynamic else [value]
            self._pending += ((f"argument {label}", root) for root in roots)
        self._search()
        for name, owner, tried in self._owners:
            if isinstance(owner, dict) and tried.isdisjoint(owner):  # So it is read as a whole.
                self._watch_items(name, owner, [*owner])
        self._search()

    def settle(self, function: str, read: Mapping[int, Array]) -> None:
        """`read` has the arrays that the trace took from outside, by whatever way."""
        for watch in self._generators:
            if not watch.holds():
                raise InvalidArgumentError(
                    f"{function} draws random numbers from {watch.name}. jit runs it only once, so "
                    "every call would get the same ones. Draw them outside and pass them in, use "
                    "minirt.random with a key, or use minirt.kernel."
                )
        state = [w for w in self.watches if w.write and isinstance(w.value, Array | np.ndarray)]
        if replaced := [w for w in state if not w.holds() and isinstance(w.now(), Tracer)]:
            for watch in replaced:
                watch.write(watch.value)  # type: ignore[misc]
            raise FailedPreconditionError(
                f"{function} assigns to {replaced[0].name}, which it has captured, and jit runs it "
                "only once. Return the new value, or keep it in a dict or a dataclass that is "
                "passed as an argument."
            )
        for name, owner, tried in self._owners:
            if isinstance(owner, dict) and not tried.isdisjoint(owner):
                keys = [key for key, item in owner.items() if id(item) in read]
                self._watch_items(name, owner, keys)
        self.arrays += read.values()
        self._pending += (("an array", x) for x in read.values())
        self._search()
        # What the function changes itself, such as a count of its traces, is no input. But if that
        # is part of a static argument, each call must change it, and so must run the function.
        self.watches = [w for w in self.watches if w.holds() or w.name.startswith(_ARGUMENTS)]
        self._seen, self._owners, self._generators = {}, [], []
        if len(self.watches) > _WATCHES_BEFORE_HINT:
            self._large.append(f"{len(self.watches):,} values")
        if self._large:
            logger.warning(
                "%s captures %s, which jit must compare in each call. To save that time, capture "
                "minirt.numpy.asarray of the data, or a NumPy array that is not writeable.",
                function,
                " and ".join(self._large),
            )

    def changed(self) -> str | None:
        """The name of something that is no longer as it was traced."""
        try:
            for watch in self.watches:
                if watch.read() is not watch.value and not watch.holds():
                    return watch.name
        except _DELETED:
            return watch.name
        return None

    def _search(self) -> None:
        while self._pending:
            while self._pending:
                name, value = self._pending.popleft()
                if id(value) not in self._seen and not isinstance(value, (*_VALUES, Tracer)):
                    self._seen[id(value)] = value
                    self._visit(name, value)
            for name, owner, tried in self._owners:
                names = sorted(self._names - tried)
                tried.update(names)
                if isinstance(owner, dict):
                    self._watch_items(name, owner, [key for key in names if key in owner])
                else:
                    for attribute in names:
                        self._visit_attribute(f"{name}.{attribute}", owner, attribute)

    def _watch(
        self,
        name: str,
        read: Callable[[], object],
        write: Callable[[object], object] | None = None,
        reads_elements: bool = True,
    ) -> None:
        with contextlib.suppress(ValueError, AttributeError):  # It has no value yet.
            value = read()
            if not (inspect.ismodule(value) and is_library(value)):
                self.watches.append(_Watch(name, read, value, write))
            if reads_elements or not isinstance(value, np.ndarray):
                self._pending.append((name, value))

    def _watch_attribute(
        self, name: str, owner: object, attribute: str, reads_elements: bool = True
    ) -> None:
        read, write = (functools.partial(f, owner, attribute) for f in (getattr, setattr))
        self._watch(name, read, write, reads_elements)

    def _watch_items(self, name: str, container: Any, keys: Sequence[object]) -> None:
        for key in keys:
            # Not `container[key]`, with which a defaultdict would make an item that was deleted.
            get = container.get if isinstance(container, dict) else container.__getitem__
            self._watch(
                f"{name}[{key!r}]",
                functools.partial(get, key),
                functools.partial(container.__setitem__, key),
            )

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, Array):
            self._watch(name, Version(value))
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            if _can_change(value):
                self._watch(name, _contents(value))
                if value.nbytes > _BYTES_BEFORE_HINT:
                    self._large.append(name)
        elif isinstance(value, tuple):
            self._pending += ((name, item) for item in value)
        elif isinstance(value, list):
            self._watch(name, value.__len__)
            self._watch_items(name, value, range(len(value)))
        elif isinstance(value, dict):
            self._watch(name, value.__len__)
            self._owners.append((name, value, set()))
        elif state := _generator_state(value):
            self._generators.append(_Watch(name, state, state()))
        elif isinstance(value, functools.partial):
            self._pending.append((name, (value.func, *value.args, *value.keywords.values())))
        elif isinstance(value, Wrapper):
            self._pending.append((name, value.as_helper()[0]))
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._pending.append((name, (value.__self__, getattr(value, "__func__", None))))
        elif inspect.isfunction(value):
            self._visit_function(name, value)
        elif (
            inspect.ismodule(value)
            or isinstance(value, _NAMESPACES)
            or not is_library(value if isinstance(value, type) else type(value))
        ):
            self._owners.append((name, value, set()))

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        if is_library(function):  # It may be a decorator's wrapper around the user's.
            self._pending.append((name, getattr(function, "__wrapped__", None)))
            return
        code, scope = function.__code__, function.__globals__
        instructions = list(_instructions(code))
        used, read = set(), _names_read(instructions)
        for instruction in instructions:
            argument = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                used.add(argument)
            elif instruction.opcode in dis.hasname or instruction.opcode in dis.hasconst:
                strings = argument if type(argument) is tuple else [argument]
                self._names.update(each for each in strings if isinstance(each, str))
        for each in sorted(used & scope.keys()):
            get, put = (functools.partial(f, each) for f in (scope.get, scope.__setitem__))
            self._watch(each, get, put, each in read)
        for each, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch_attribute(each, cell, "cell_contents", each in read)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._pending.append((f"a default of {name}", defaults))

    def _visit_attribute(self, name: str, owner: object, attribute: str) -> None:
        if inspect.ismodule(owner) and is_library(owner):
            if attribute == "random":  # NumPy imports it on first use.
                self._pending.append((name, getattr(owner, attribute, None)))
            return
        found = inspect.getattr_static(owner, attribute, self)
        is_own = not isinstance(owner, type) and attribute in getattr(owner, "__dict__", ())
        if is_own or inspect.ismemberdescriptor(found) or not hasattr(found, "__get__"):
            if found is not self:
                self._watch_attribute(name, owner, attribute)
        else:  # A method or a property, whose code must not be run from here.
            parts = (getattr(found, part, None) for part in ("fget", "__func__", "func"))
            self._pending.append((name, (found, *parts)))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _names_read(instructions: Sequence[dis.Instruction]) -> set[str]:
    """The variables that the code uses for more than `len(x)`, `x.shape` and the like.

    A step on a batch often asks for the size of the whole data set, which is slow to compare.
    """
    found = set()
    for before, load, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if not any(scope in load.opname for scope in ("GLOBAL", "NAME", "DEREF")):
            continue
        is_described = after.opname == "LOAD_ATTR" and after.argval in _DESCRIPTIONS
        is_measured = (
            (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
            and (after.opname, after.arg) in (("PRECALL", 1), ("CALL", 1))
            and not load.is_jump_target
        )
        if not (is_described or is_measured):
            found.add(load.argval)
    return found


def _can_change(x: object) -> bool:
    """Whether this NumPy array, or one that it is a view of, is writeable."""
    if isinstance(x, np.ndarray) and x.flags.writeable:
        return True
    return x is not None and _can_change(getattr(x, "base", None))


def _contents(x: np.ndarray) -> Callable[[], object]:
    """What gives another value once any element of `x` has changed."""
    if type(x) not in (np.ndarray, np.memmap) or x.dtype.hasobject or not x.flags.forc:
        return x.tobytes
    memory = x.ravel("K").view(np.uint8).data
    return functools.partial(operator.eq, bytearray(memory), memory)  # One `memcmp`, and no copy.


def _generator_state(value: object) -> Callable[[], bytes] | None:
    """For a source of random numbers: what reads its state."""
    read: Callable[[], object]
    home = getattr(value, "__name__" if inspect.ismodule(value) else "__module__", None)
    if value is random or type(value) is random.Random:
        read = value.getstate
    elif hasattr(type(value), "bit_generator"):
        read = functools.partial(operator.attrgetter("bit_generator.state"), value)
    elif isinstance(home, str) and home.startswith(_RANDOM_MODULES):
        is_generator = not isinstance(value, type) and hasattr(value, "get_state")
        owner = value if is_generator else getattr(value, "__self__", None)
        read = getattr(owner, "get_state", np.random.get_state)
    else:
        return None
    return lambda: pickle.dumps(read())
