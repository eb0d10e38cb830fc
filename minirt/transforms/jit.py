"""`jit`: trace a function of arrays into one launch."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np

from minirt.arrays.array import Array
from minirt.core.config import logger
from minirt.core.python_code import Wrapper
from minirt.core.tree_util import Tree, tree_map
from minirt.devices.execution.python_context import this_thread
from minirt.devices.layout import ShapeSpec
from minirt.errors import ArgumentTypeError
from minirt.tracing.call_keys import (
    is_array_or_number,
    is_operand,
    labelled,
    operand_key,
    static_key,
    tree_key,
)
from minirt.tracing.computation import (
    Computation,
    ComputationCache,
    Traced,
    context_key,
    trace_function,
)
from minirt.tracing.diagnostics import explaining_foreign_errors
from minirt.tracing.function_trace import FunctionTrace, NumberStep, replay
from minirt.tracing.trace import Tracer, active, lift
from minirt.transforms.binding import Selection, argument_numbers, as_names
from minirt.transforms.captures import Captures
from minirt.transforms.control_flow import with_sharding_constraint
from minirt.transforms.dispatch import SpmdFunction
from minirt.transforms.transformed import Transformed, transform
from minirt.transforms.written_arguments import TracedArguments, write_back

if TYPE_CHECKING:
    from minirt.transforms.lowered import Lowered

_MOST_TRACES = 256
_RETRACES_BEFORE_HINT = 8
_PLAIN_OPERANDS = frozenset({Array, float, int})

_Args = tuple[object, ...]
_Kwargs = dict[str, object]


@dataclasses.dataclass(slots=True)
class _HostPart:
    """What a call does in Python, around the launch of one trace."""

    captures: Captures
    numbers: Sequence[NumberStep] = ()
    writes: bool = False
    """If so, the launch gives the function's result and what it wrote to its arguments."""


class Jitted(Transformed, Wrapper):
    """What `jit` returns. Calling it launches the trace for such arguments, and returns at once."""

    def __init__(
        self,
        function: Callable[..., object],
        static: Selection,
        donated: Selection,
        out_shardings: Tree,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._name = getattr(getattr(function, "func", function), "__name__", "function")
        self._static, self._donated, self._out_shardings = static, donated, out_shardings
        self._cache = ComputationCache(_MOST_TRACES)
        # Not in the cache, which a client owns: what is captured may lead back to this object.
        # A WeakKeyDictionary would cost each call a twentieth of its time.
        self._host_parts: dict[weakref.ref[Computation], _HostPart] = {}
        self._retraces = 0

    def as_helper(self) -> tuple[Callable[..., object], Mapping[str, object]]:
        return self.function, {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<minirt jit of {self._name}>"

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if active.trace is not None:
            return self._placed(self.function(*args, **kwargs))
        key, operands = self._key(args, kwargs)
        computation, host = self._lookup(key, operands, args, kwargs)
        while host.numbers and (surprise := replay(host.numbers, operands)):
            key = key, surprise
            computation, host = self._lookup(key, operands, args, kwargs)
        if not host.writes:
            return computation.launch(operands)
        result, written = computation.launch(operands)
        write_back(self._name, self._dynamic(args, kwargs), written, operands, host.captures.arrays)
        return result

    def lower(self, *args: object, **kwargs: object) -> "Lowered":
        """Trace the function for these arguments, and neither compile nor run it.

        A `ShapeSpec` stands for a replicated array.
        """
        from minirt.transforms.lowered import Lowered  # The compiler is slow to import.

        args, kwargs = tree_map(_without_data, (args, kwargs))
        return Lowered(self._trace(args, kwargs, self._key(args, kwargs)[1])[0])

    def launch(self, *args: object, **options: object) -> NoReturn:
        """Only a kernel has this."""
        raise ArgumentTypeError("Only a kernel has launch. Use minirt.kernel in place of jit.")

    def _placed(self, result: Tree) -> Tree:
        shardings = self._out_shardings
        return result if shardings is None else with_sharding_constraint(result, shardings)

    def _is_static(self, label: int | str, args: _Args) -> bool:
        return self._static.has(label, len(args))

    def _dynamic(self, args: _Args, kwargs: _Kwargs) -> list[object]:
        if not self._static.labels:
            return [*args, *kwargs.values()]
        return [x for label, x in labelled(args, kwargs) if not self._is_static(label, args)]

    def _key(self, args: _Args, kwargs: _Kwargs) -> tuple[Hashable, list[Any]]:
        """What tells the call from those that need another trace, and its operands."""
        parts: list[Hashable] = [*kwargs]
        operands: list[Any] = []
        has_statics = self._static.labels
        for label, value in labelled(args, kwargs) if kwargs else enumerate(args):
            if has_statics and self._is_static(label, args):
                parts.append(static_key(value))
            elif type(value) in _PLAIN_OPERANDS:
                parts.append(operand_key(value, operands))
            else:
                parts.append(tree_key(value, operands, label))
        parts.append(context_key(operands))
        return tuple(parts), operands

    def _lookup(
        self, key: Hashable, operands: list[Any], args: _Args, kwargs: _Kwargs
    ) -> tuple[Computation, _HostPart]:
        computation = self._cache.get(key) or self._cache.find(key, operands)
        if computation and (host := self._host_parts.get(weakref.ref(computation))):
            if not (host.captures.watches and (changed := host.captures.changed())):
                return computation, host
            self._retraces += 1
            if self._retraces == _RETRACES_BEFORE_HINT:
                logger.warning(
                    "jit traces %s again and again, because it captures %s, which keeps changing. "
                    "Pass that as an argument.",
                    self._name,
                    changed,
                )
        traced, host = self._trace(args, kwargs, operands)
        computation = self._cache.store(key, traced)
        live = {ref: part for ref, part in self._host_parts.copy().items() if ref()}
        self._host_parts = live | {weakref.ref(computation): host}
        return computation, host

    def _trace(self, args: _Args, kwargs: _Kwargs, operands: list[Any]) -> tuple[Traced, _HostPart]:
        for selection in self._static, self._donated:
            selection.check_count(len(args) + len(kwargs))
        host = _HostPart(
            Captures(self.function, labelled(args, kwargs), self._dynamic(args, kwargs))
        )
        donated: set[int] = set()

        def body(tracers: list[Tracer]) -> Tree:
            trace, remaining = active.trace, enumerate(tracers)
            assert isinstance(trace, FunctionTrace)
            trace.values += operands

            def traced_leaf(label: int | str, leaf: object) -> object:
                if not is_operand(leaf):
                    return leaf
                position, tracer = next(remaining)
                if self._donated.has(label, len(args)):
                    donated.add(position)
                return tracer

            def traced(label: int | str, value: object) -> object:
                is_static = self._is_static(label, args)
                return (
                    value if is_static else tree_map(functools.partial(traced_leaf, label), value)
                )

            positional = tuple(traced(*pair) for pair in enumerate(args))
            keywords = {name: traced(name, value) for name, value in kwargs.items()}
            arguments = TracedArguments(
                self._dynamic(args, kwargs),
                self._dynamic(positional, keywords),
                [tracers[position] for position in donated],
            )
            try:
                this_thread.is_under_jit = True
                with explaining_foreign_errors():
                    result = self.function(*positional, **keywords)
            finally:
                this_thread.is_under_jit = False
            result = self._placed(
                tree_map(lambda x: lift(x) if is_array_or_number(x) else x, result)
            )
            written = arguments.written()
            host.numbers, host.writes = trace.steps, bool(written)
            host.captures.settle(self._name, trace.captured)
            return (result, written) if written else result

        traced = trace_function(
            self._name, body, operands, is_eager=False, donated=donated, kind=FunctionTrace
        )
        return traced, host


def _without_data(leaf: object) -> object:
    if not isinstance(leaf, ShapeSpec):
        return leaf
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)  # type: ignore[arg-type]


@overload
def jit(f: SpmdFunction, **options: Any) -> SpmdFunction: ...
@overload
def jit(f: Callable[..., object], **options: Any) -> Jitted: ...
@overload
def jit(f: None = None, **options: Any) -> Callable[[Callable[..., object]], Jitted]: ...
@transform
def jit(
    f: Any = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    out_shardings: Tree = None,
    **refused: object,
) -> Any:
    """Trace `f`, a function of arrays, and run all that it does as one fused launch.

    `f` is traced once for each shape, dtype and sharding of its arguments, and for each value of
    those that are static. Donated arrays are deleted, and the launch may reuse their memory.
    `out_shardings` places the results. Without `f` this is a decorator.

    A `shard_map`, `pmap` or `kernel` is one launch already, and is returned with these options.
    """
    if "trace" in refused:
        raise ArgumentTypeError(
            "jit always traces, so leave out trace=. For a numba kernel, use minirt.kernel."
        )
    if refused:
        raise ArgumentTypeError(
            f"jit has no option {', '.join(refused)}. It takes static_argnums, static_argnames, "
            "donate_argnums and out_shardings. Give a kernel's options to minirt.kernel, shard_map "
            "or pmap."
        )
    if not callable(f):
        raise ArgumentTypeError(f"jit takes a function, but got {f!r}.")
    if isinstance(f, SpmdFunction) and out_shardings is None:
        return f.remade(
            static_argnums=argument_numbers(static_argnums, "static_argnums"),
            static_argnames=as_names(static_argnames),
            donate_argnums=argument_numbers(donate_argnums, "donate_argnums"),
        )
    static = Selection(f, "static", static_argnums, static_argnames)
    return Jitted(f, static, Selection(f, "donate", donate_argnums), out_shardings)
