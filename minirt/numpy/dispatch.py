"""What every public function does with a call: run it on the devices, or leave it to NumPy."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.host import names_fortran_order
from minirt.arrays.readable import posing
from minirt.core.dtypes import NotStorableError
from minirt.core.numpy_internals import NO_VALUE
from minirt.devices.device import Device
from minirt.numpy import routes, small_work, views
from minirt.numpy.arguments import with_out
from minirt.numpy.fallback import NotBuiltError, on_host
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing.eager import Operation
from minirt.tracing.relaunch import relaunching

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Options = Mapping[str, Any]

_USERS_TYPES = {
    "Operand": "ArrayLike",
    "Axes": "int | Sequence[int] | None",
    "ShapeLike": "int | Sequence[int]",
    "Casting": "str",
    "Order": "float | str | None",
    "FloatInfo": "np.finfo",
    "DType": "DTypeLike | None",
    "Out": "Array | None",
    "Place": "NamedSharding | PartitionSpec | Device | None",
}
_NAMED_IN_SIGNATURES = ArrayLike, DTypeLike, Device, NamedSharding, PartitionSpec, Sequence
"""Tools look the names in a public function's annotations up in this module."""


def public(*operands: str) -> Callable[[Function], Function]:
    """Publish a function under its name, with NumPy's namesake to do what it does not.

    With `operands` it is a function of tracers, as for `tracing.operation`, whose parameter `out`
    is never given: the result is stored there.
    """

    def publish(function: Function) -> Function:
        operation, code = Operation(function, operands), function.__code__
        ours = operation.as_function() if operands else function
        if operands and "out" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            ours = with_out(ours)
        part = function.__module__.split(".")[2]
        theirs = getattr(np, part) if part in ("fft", "linalg") else np
        namesake = getattr(theirs, function.__name__, ours)  # An older NumPy may lack it.
        name = f"{theirs.__name__}.{function.__name__}"

        has_order = function.__module__.endswith(("creation", "conversion"))
        is_listed = function.__name__ in small_work.LISTED

        def either(*arguments: Any, **options: Any) -> Any:
            result = call(name, ours, namesake, arguments, options)
            if is_listed:
                return tuple(result) if posing.is_on else list(result)
            is_fortran = has_order and names_fortran_order([*arguments, options.get("order")])
            return in_fortran_order(result) if is_fortran else result

        either.__name__ = function.__name__
        is_adapted = is_listed or function.__name__ in views.NAMES | routes.GIVE_BOOLS
        is_one_launch = operands and not is_adapted
        quick = relaunching(either, operation.find, has_statics=True) if is_one_launch else either
        quick = quick if namesake is ours else small_work.of_function(quick, namesake)
        return named(quick, function, f"minirt.{theirs.__name__}")

    return publish


def public_as(name: str, doc: str, function: Function, *operands: str) -> Function:
    """Publish one of a family of functions that are made from one definition."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return public(*operands)(function)


def in_fortran_order(x: Any) -> Any:
    """Storage is always in C order, so this is the transpose of a copy of the transpose."""
    if not isinstance(x, Array) or x.flags.f_contiguous:
        return x
    made = x.T.copy().T
    if not made.is_traced:
        made._owner = None  # Nothing else has those elements, so it is no view.
    return made


def query(function: Function, module: str = "minirt.numpy") -> Function:
    """Publish a function that never needs NumPy's."""
    return named(lambda *arguments, **options: function(*arguments, **options), function, module)


def named(wrapper: Any, function: Function, module: str) -> Any:
    """`wrapper` as `function` would be if `module` defined it, and in the user's types."""
    if inspect.isfunction(wrapper):
        vars(wrapper)["__signature__"] = users_signature(function)
    else:  # A shortcut can leave it for later. All of them would take a sixth of the import.
        wrapper.find_signature = functools.partial(users_signature, function)
    wrapper.__annotations__ = {
        name: _for_users(each, "Array" if name == "return" else "ArrayLike")
        for name, each in function.__annotations__.items()
    }
    wrapper.__name__, wrapper.__qualname__ = function.__name__, function.__qualname__
    wrapper.__module__, wrapper.__doc__ = module, function.__doc__
    vars(wrapper).pop("__wrapped__", None)
    return wrapper


def users_signature(function: Function) -> inspect.Signature:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=_for_users(parameter.annotation, "ArrayLike"))
        for parameter in signature.parameters.values()
    ]
    result = _for_users(signature.return_annotation, "Array")
    return inspect.Signature(parameters, return_annotation=result)


@functools.cache
def _for_users(annotation: Any, tracer: str) -> Any:
    if not isinstance(annotation, str):
        return annotation
    if re.match(r"[A-Z]\w+Result\b", annotation):  # a named tuple
        annotation = re.sub(r"\w+", "tuple[Array, ...]", annotation, count=1)
    types = _USERS_TYPES | {"Tracer": tracer}
    return re.sub(r"\w+", lambda word: types.get(word[0], word[0]), annotation)


def call(
    name: str, ours: Function, theirs: Function, arguments: Arguments, options: Options
) -> Any:
    """`ours(*arguments, **options)`, unless only `theirs`, which is NumPy's `name`, can do it."""
    if options:
        options = {key: value for key, value in options.items() if not _is_idle(key, value)}
    is_placed = options.get("device") is not None
    if not is_placed and any(map(_has_own_meaning, map(type, arguments))):
        result = in_numpy(name, theirs, arguments, options)
        # That library will put a scalar among its own, and there only NumPy's passes for a number.
        return np.array(result)[()] if type(result) is Array and result.is_scalar else result
    try:
        return routes.call(ours, theirs, arguments, options)
    except (NotBuiltError, NotStorableError) as error:
        if is_placed or tr.is_tracing():
            raise
        name += f" with {error.case}" if isinstance(error, NotBuiltError) else ""
    except (TypeError, AttributeError):
        if _binds(ours, arguments, options) or _bound(theirs, arguments, options) is None:
            raise
        if respelt := _respelt(ours, theirs, arguments, options):
            return call(name, ours, theirs, *respelt)
        name += f" with {', '.join(options) or 'these arguments'}"
    return in_numpy(name, theirs, arguments, options)


def _is_idle(key: str, value: object) -> bool:
    if key == "device":
        return isinstance(value, str) and value == "cpu"
    return value is NO_VALUE or (key == "where" and value is True)


@functools.lru_cache(maxsize=1024)
def _has_own_meaning(kind: type) -> bool:
    """Whether NumPy's functions give way to this class, as to a masked array or a `DataFrame`."""
    if issubclass(kind, Array | np.generic) or kind in (np.ndarray, np.memmap):
        return False
    return hasattr(kind, "__array_ufunc__") or hasattr(kind, "__array_function__")


@functools.lru_cache(maxsize=1024)
def _signature(function: Function) -> inspect.Signature:
    with contextlib.suppress(ValueError):
        if not isinstance(function, np.ufunc):  # Theirs leave out some ways to give `out`.
            return inspect.signature(function)
    return inspect.signature(lambda *arguments, **options: None)


def _bound(function: Function, arguments: Arguments, options: Options) -> Options | None:
    try:
        return _signature(function).bind(*arguments, **options).arguments
    except TypeError:
        return None


def _binds(ours: Function, arguments: Arguments, options: Options) -> bool:
    """None in the place of an array does not, as it makes an array of objects."""
    given, parameters = _bound(ours, arguments, options), _signature(ours).parameters
    return given is not None and not any(
        value is None and parameters[name].default is inspect.Parameter.empty and name != "axis"
        for name, value in given.items()
    )


def _respelt(
    ours: Function, theirs: Function, arguments: Arguments, options: Options
) -> tuple[Arguments, Options] | None:
    """The call as `ours` takes it, if it differs only in names, or gives NumPy's defaults."""
    signature, positional = _signature(theirs), []
    keywords: dict[str, Any] = {}
    for name, value in signature.bind(*arguments, **options).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            keywords |= value
        elif parameter.default is parameter.empty:
            positional.append(value)
        elif type(value) is not type(parameter.default) or value != parameter.default:
            keywords[name] = value
    keywords.pop("subok", None)  # Subclasses never come here.
    return (tuple(positional), keywords) if _binds(ours, tuple(positional), keywords) else None


def in_numpy(name: str, function: Function, arguments: Arguments, options: Options) -> Any:
    """NumPy's own `function`, which gives views and writes to arguments as it does for NumPy."""
    is_numpys = (getattr(function, "__module__", None) or "").startswith("numpy")
    gives_view = is_numpys and getattr(function, "__name__", None) in views.NAMES
    if gives_view and (view := views.call(None, function, arguments, options)) is not None:
        return view
    written = routes.written_by(function, arguments, options)
    return on_host(name, function, arguments, options, written)
