"""`jit`: trace a function of `minirt.numpy` arrays into one launch, or compile a kernel."""

import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.device_put import as_sharding
from minirt.compile import ir
from minirt.compile.passes.code_motion import remove_dead_code
from minirt.core.python_code import Wrapper
from minirt.core.tree_util import Tree, all_leaves, flatten, map_tree
from minirt.core.validation import as_int64s
from minirt.devices.device import Device
from minirt.devices.layout import ShapeSpec
from minirt.errors import ArgumentTypeError, CompileError, InvalidArgumentError
from minirt.tracing.call_keys import labelled, operand_key, static_key
from minirt.tracing.computation import ComputationCache, Traced, context_key, trace_function
from minirt.tracing.trace import Tracer, active, lift
from minirt.transforms.binding import Statics
from minirt.transforms.control_flow import with_sharding_constraint
from minirt.transforms.dispatch import SpmdFunction
from minirt.transforms.kernel import kernel_jit
from minirt.transforms.transformed import Transformed, keeps_recipe

Function = Callable[..., Tree]

_MOST_TRACES = 256
_HOW_TO_TRACE = (
    "jit gave this function to numba, as no argument is an mnp.ndarray. If it is written with "
    "minirt.numpy, pass mnp.asarray(x), or use jit(f, trace=True)."
)


@dataclasses.dataclass(frozen=True)
class _Options:
    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    out_shardings: Any
    trace: bool | None
    device: Device | None
    kernel_options: Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A function traced for some arguments."""

    _function: ir.Function

    def as_text(self) -> str:
        """The program of one device, with its collectives, before fusion."""
        return ir.to_text(self._function)


class _Assigning(NamedTuple):
    """What a function gives that assigns to its arguments. As without jit, the caller's change."""

    result: object
    assigned: Mapping[int, Array]


def _is_operand(leaf: object) -> bool:
    """Other leaves, such as strings, enums and functions, are static."""
    if isinstance(leaf, Array | float | int | complex):
        return not isinstance(leaf, enum.Enum)
    return hasattr(leaf, "__array__") and not isinstance(leaf, str | bytes | type)


def _has_ndarray(values: Iterable[object]) -> bool:
    for value in values:
        if isinstance(value, Array):
            return True
        is_leaf = isinstance(value, Array | np.ndarray | float | int)
        if not is_leaf and any(isinstance(leaf, Array) for leaf in all_leaves(value)):
            return True
    return False


class Jitted(Transformed, Wrapper):
    def __init__(self, function: Callable[..., object], options: _Options) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"jit takes a function, but got {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._name = getattr(getattr(function, "func", function), "__name__", "function")
        self._options = options
        self._cache = ComputationCache(_MOST_TRACES)
        self._static = _positions_and_names(
            function, options.static_argnums, options.static_argnames
        )
        self._donated = _positions_and_names(function, options.donate_argnums, ())
        if options.kernel_options or (options.device is not None and not options.trace):
            _ = self._untraced  # so that bad options are refused now

    @functools.cached_property
    def _untraced(self) -> Function:
        options = self._options
        return kernel_jit(
            self.function,
            options.device,
            options.donate_argnums,
            options.kernel_options,
            Statics(options.static_argnums, options.static_argnames),
        )

    def as_helper(self) -> tuple[Callable[..., object], Mapping[str, object]]:
        return self.function, self._options.kernel_options

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<minirt jit of {self._name}>"

    def __call__(self, *args: object, **kwargs: object) -> Any:
        is_traced = self._options.trace
        if is_traced is None:
            is_traced = _has_ndarray(args) or (bool(kwargs) and _has_ndarray(kwargs.values()))
        if not is_traced:
            try:
                return self._placed(self._untraced(*args, **kwargs))
            except CompileError as error:
                error.add_note(_HOW_TO_TRACE)
                raise
        if active.trace is not None:
            return self._placed(self.function(*args, **kwargs))
        key, operands = self._key(args, kwargs)
        computation = self._cache.get(key) or self._cache.lookup(
            key, operands, functools.partial(self._trace, args, kwargs, operands)
        )
        result = computation(operands)
        if type(result) is not _Assigning:
            return result
        changed = [
            (operands[i], x) for i, x in result.assigned.items() if isinstance(operands[i], Array)
        ]
        if any(sum(x is operand for operand in operands) > 1 for x, _ in changed):
            raise InvalidArgumentError(
                f"{self._name} assigns to an array that is passed to it twice, but its trace has "
                "taken the two for different arrays. Pass x.copy() for one of them."
            )
        for x, value in changed:
            x.assign(value)
        return result.result

    def launch(self, *args: object, **options: object) -> Any:
        """A kernel's `launch`."""
        untraced: Any = self._untraced
        return untraced.launch(*args, **options)

    def lower(self, *args: object, **kwargs: object) -> Lowered:
        """Trace the function for these arguments, and neither compile nor run it.

        A `ShapeSpec` stands for a replicated array.
        """
        args, kwargs = map_tree(_without_data, (args, kwargs))
        function = self._trace(args, kwargs, self._key(args, kwargs)[1]).function
        remove_dead_code(function)
        return Lowered(function)

    def _placed(self, result: Any) -> Any:
        shardings = self._options.out_shardings
        return result if shardings is None else with_sharding_constraint(result, shardings)

    def _key(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[Hashable, list[Any]]:
        """What tells the call from those that need another trace, and its operands."""
        parts: list[Hashable] = [*kwargs]
        operands: list[Any] = []
        for label, value in labelled(args, kwargs):
            if self._static and _is_among(self._static, label, len(args)):
                parts.append(static_key(value))
            elif type(value) in (Array, float, int):
                parts.append(operand_key(value, operands))
            else:
                leaves, nesting = flatten(value)
                parts.append(nesting)
                for x in leaves:
                    parts.append(operand_key(x, operands) if _is_operand(x) else static_key(x))
        return (*parts, context_key(operands)), operands

    def _trace(
        self, args: tuple[object, ...], kwargs: dict[str, object], operands: list[Any]
    ) -> Traced:
        self._check_positions(len(args), kwargs)
        donated: set[int] = set()

        def body(tracers: list[Tracer]) -> object:
            remaining, originals = enumerate(tracers), [x.origin for x in tracers]

            def traced_leaf(label: int | str, leaf: object) -> object:
                if not _is_operand(leaf):
                    return leaf
                position, tracer = next(remaining)
                if _is_among(self._donated, label, len(args)):
                    donated.add(position)
                return tracer

            def traced(label: int | str, value: object) -> object:
                if _is_among(self._static, label, len(args)):
                    return value
                return map_tree(functools.partial(traced_leaf, label), value)

            positional = [traced(*pair) for pair in enumerate(args)]
            result = self.function(*positional, **{k: traced(k, x) for k, x in kwargs.items()})
            result = self._placed(map_tree(_as_array, result))
            assigned = {
                position: x
                for position, (x, origin) in enumerate(zip(tracers, originals, strict=True))
                if x.origin is not origin and position not in donated
            }
            return _Assigning(result, assigned) if assigned else result

        device, interpret = self._options.device, self._options.kernel_options.get("interpret")
        mesh = None if device is None else as_sharding(device).mesh
        return trace_function(
            self._name,
            body,
            operands,
            is_eager=False,
            donated=donated,
            mesh=mesh,
            interpret=bool(interpret),
        )

    def _check_positions(self, count: int, kwargs: Mapping[str, object]) -> None:
        limit = max(count + len(kwargs), len(_positional_names(self.function)))
        for option in "static_argnums", "donate_argnums":
            for number in getattr(self._options, option):
                if not -limit <= number < limit:
                    raise InvalidArgumentError(
                        f"{option} has {number}, but there are {limit} arguments. Use their "
                        "positions."
                    )


def _without_data(leaf: Any) -> Any:
    spec: Any = leaf
    return (
        np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
        if isinstance(leaf, ShapeSpec)
        else leaf
    )


def _as_array(leaf: object) -> object:
    return lift(leaf) if _is_operand(leaf) else leaf


def _is_among(labels: frozenset[int | str], label: int | str, count: int) -> bool:
    return label in labels or (isinstance(label, int) and label - count in labels)


def _positional_names(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def _positions_and_names(
    function: Callable[..., object], numbers: Sequence[int], names: Sequence[str]
) -> frozenset[int | str]:
    """Both for each of these parameters, as it may be passed either way."""
    if not numbers and not names:
        return frozenset()
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if unknown := [name for name in names if name not in parameters and not takes_any]:
        raise InvalidArgumentError(
            f"static_argnames has {unknown}, but the function's parameters are {list(parameters)}."
        )
    pairs = enumerate(_positional_names(function))
    both = [label for pair in pairs if pair[0] in numbers or pair[1] in names for label in pair]
    return frozenset([*numbers, *names, *both])


def _numbers(given: int | Sequence[int], what: str) -> tuple[int, ...]:
    return as_int64s(given if isinstance(given, Iterable) else [given], what)


@overload
def jit(f: SpmdFunction, **options: Any) -> SpmdFunction: ...
@overload
def jit(f: Callable[..., object], **options: Any) -> Jitted: ...
@overload
def jit(f: None = None, **options: Any) -> Callable[[Callable[..., object]], Jitted]: ...
@keeps_recipe
def jit(
    f: Callable[..., object] | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
    out_shardings: Any = None,
    trace: bool | None = None,
    device: Device | None = None,
    **numba_options: object,
) -> Callable[..., Tree]:
    """If an argument is an `mnp.ndarray`, or with `trace=True`, trace `f` into one fused launch.

    Otherwise numba compiles `f` for whole arrays on one device: `device`, or else that of the
    first `Array`. A `shard_map` or `pmap`, or a Python function that calls one, is then called.
    """
    if device is not None and not isinstance(device, Device):
        raise ArgumentTypeError(
            f"device must be a Device, but it is {device!r}. Take one from minirt.devices()."
        )
    options = _Options(
        _numbers(static_argnums, "static_argnums"),
        (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames),
        _numbers(donate_argnums, "donate_argnums"),
        out_shardings,
        trace,
        device,
        numba_options,
    )

    def build(function: Callable[..., object]) -> Callable[..., Tree]:
        if isinstance(function, SpmdFunction) and not trace and out_shardings is None:
            return kernel_jit(
                function,
                device,
                options.donate_argnums,
                numba_options,
                Statics(options.static_argnums, options.static_argnames),
            )
        return Jitted(function, options)

    return build if f is None else build(f)
