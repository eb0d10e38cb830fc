"""Native functions: the runtime's own code, in the subset of Python of docs/internals/language.md.

Such a function has the C calling convention, and cannot raise. One that belongs to a
`CompilationUnit` is compiled once, with that unit, and others call it by its symbol. One that
belongs to none is copied into each unit that uses it. Nothing is compiled before its first use.
"""

import ctypes
import typing
from collections.abc import Callable
from typing import Generic, NamedTuple, ParamSpec, TypeVar

from minirt.core import config
from minirt.native.language.cache_key import cache_key
from minirt.native.language.declarations import Definition, external, intrinsic
from minirt.native.language.structs import c_type
from minirt.native.loader import disk_cache, object_code

__all__ = [
    "CORE",
    "CompilationUnit",
    "NativeFunction",
    "exported",
    "external",
    "intrinsic",
    "native",
]

_P = ParamSpec("_P")
_R = TypeVar("_R")


class NativeFunction(Definition, Generic[_P, _R]):
    """A compiled function. Python can call it if it belongs to a unit."""

    source: Callable[_P, _R]

    def __init__(
        self,
        source: Callable[_P, _R],
        unit: "CompilationUnit | None" = None,
        *,
        blocking: bool = False,
        variant: str = "",
    ) -> None:
        super().__init__(source, variant, is_exported=unit is not None)
        self.unit = unit
        self.blocking = blocking
        self._raw: Callable[..., int] | None = None
        self._wrap: Callable[[int], object] = int
        if unit is not None:
            if object_code.is_provided(self.symbol):
                raise TypeError(
                    f"Two native functions have the symbol {self.symbol}. Give each a `variant`."
                )
            unit.functions.append(self)
            object_code.provide(self.symbol, lambda: self.address, unit.start)

    # No `cached_property` here: before Python 3.12 it holds one lock for all instances, which
    # deadlocks against the compiler lock.
    @property
    def address(self) -> int:
        assert self.unit is not None, f"{self.symbol} can only be called from native code"
        return self.unit.address_of(self.symbol)

    @property
    def raw(self) -> Callable[..., int]:
        """The bare foreign function, for hot paths. Only a blocking one releases the GIL."""
        if self._raw is None:
            result, parameters = self.signature
            prototype = ctypes.CFUNCTYPE if self.blocking else ctypes.PYFUNCTYPE
            arguments = [c_type(kind) if kind is float else ctypes.c_void_p for kind in parameters]
            if result is None or isinstance(result, type):
                self._wrap = result or (lambda _: None)
            self._raw = prototype(c_type(result), *arguments)(self.address)
        return self._raw

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        result = (self._raw or self.raw)(*args, **kwargs)
        return typing.cast(_R, self._wrap(result))


class _Started(NamedTuple):
    function_count: int
    key: str | None
    code: object_code.ObjectCode | object_code.BackgroundEmission


class CompilationUnit:
    """Native functions that are compiled, cached and loaded together."""

    def __init__(self, *, vectorize: bool = False) -> None:
        """Only loops over numbers repay `vectorize`, which takes ten times as long to compile."""
        self._vectorize = vectorize
        self.functions: list[Definition] = []
        self._addresses: dict[str, int] = {}
        self._started: _Started | None = None

    def function(self, source: Callable[_P, _R]) -> NativeFunction[_P, _R]:
        return NativeFunction(source, self)

    def blocking(self, source: Callable[_P, _R]) -> NativeFunction[_P, _R]:
        """Like `function`, for one that may take long: a call from Python releases the GIL."""
        return NativeFunction(source, self, blocking=True)

    def address_of(self, symbol: str) -> int:
        if symbol in self._addresses:  # errors must not wait for another thread's compilation
            return self._addresses[symbol]
        with object_code.compiler_lock:
            if symbol not in self._addresses:
                self._addresses = object_code.load(self._code())
            return self._addresses[symbol]

    def start(self) -> None:
        """Unless the unit is loaded or cached, have LLVM begin on it while the caller goes on."""
        if not self._addresses:
            with object_code.compiler_lock:
                if not self._addresses and self._started is None:
                    self._started = self._start()

    def is_compiling(self) -> bool:
        """Whether `start` found nothing in the cache, and the code is not loaded yet."""
        started = self._started
        return started is not None and isinstance(started.code, object_code.BackgroundEmission)

    def _start(self) -> _Started:
        checked = __debug__ and config.checks_native_assertions()
        key = cache_key(self.functions, checked)
        code = disk_cache.read(key) if key else None
        if code is None:
            from minirt.native.language.lowering import start_compiling  # slow to import

            code = start_compiling(self.functions, checked=checked, vectorize=self._vectorize)
        return _Started(len(self.functions), key, code)

    def _code(self) -> object_code.ObjectCode:
        started, self._started = self._started, None
        if started is None or started.function_count != len(self.functions):
            started = self._start()
        if isinstance(started.code, object_code.ObjectCode):
            return started.code
        code = started.code.take()
        if started.key:
            disk_cache.write(started.key, code)
        return code


CORE = CompilationUnit()
"""What every program needs: queues, memory, waiting and failure."""


def native(source: Callable[_P, _R]) -> NativeFunction[_P, _R]:
    """Declare a helper of other native functions."""
    return NativeFunction(source)


def exported(source: Callable[_P, _R]) -> NativeFunction[_P, _R]:
    """Declare a function that is a unit of its own, compiled only if a program needs it."""
    return CompilationUnit().function(source)
