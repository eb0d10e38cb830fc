"""Which way a call of a public function goes: to a view, the tape, NumPy or a launch."""

import collections
import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt.arrays import host
from minirt.arrays.array import Array
from minirt.arrays.auto_shard import LARGE, auto
from minirt.arrays.base import SMALL
from minirt.arrays.device_put import as_sharding
from minirt.arrays.geometry import memory_order
from minirt.arrays.readable import posing
from minirt.arrays.transfer_guard import note_transfer
from minirt.arrays.view import whole_type
from minirt.numpy import call_steps, views
from minirt.numpy.fallback import NotBuiltError, on_host
from minirt.sharding.mesh import Mesh
from minirt.tracing.steps import is_strict
from minirt.tracing.tape_tree import AT_ONCE
from minirt.tracing.trace import active

Function = Callable[..., Any]


def name_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


COSTS = {
    **dict.fromkeys(
        name_set(
            "all allclose amax amin any argmax argmin astype clip column_stack "
            "concatenate count_nonzero diff dstack empty_like full_like hstack max mean min "
            "ones_like outer pad prod ptp ravel reduce reshape roll stack sum tile tril triu "
            "vstack where zeros_like"
        ),
        1,
    ),
    **dict.fromkeys(
        name_set(
            "angle around cross cumsum einsum gradient isclose nan_to_num nanmax nanmean nanmin "
            "nansum norm polyval repeat round select sinc std trapezoid var"
        ),
        4,
    ),
    **dict.fromkeys(
        name_set("fft fft2 fftn ifft ifft2 ifftn irfft irfft2 irfftn rfft rfft2 rfftn"), 16
    ),
}
"""The functions that may wait on a tape, with NumPy's time for an element, as for `Step.cost`."""
_PRODUCTS = name_set("dot matmul vdot")
"""These wait only if they are sharded, or if NumPy's BLAS is not as quick."""
_ONE_PASS = name_set("argmax argmin norm")
"""Of a whole array, and with nothing to fuse, NumPy's one vectorised pass is the quickest."""
HEAVY = {
    **dict.fromkeys(name_set("interp searchsorted"), 75),
    **dict.fromkeys(name_set("argsort percentile quantile unique"), 20),
    **dict.fromkeys(name_set("median sort take_along_axis"), 7),
    **dict.fromkeys(name_set("compress convolve extract flatnonzero nonzero"), 3),
}
"""The other functions that one device does more quickly, with NumPy's nanoseconds an element."""
_OF_QUERIES = {"interp": 0, "searchsorted": 1, "take_along_axis": 1}
"""The argument whose elements these go through."""
_MAY_OVERFLOW = name_set(
    "accumulate average corrcoef cov cumprod cumsum cumulative_prod cumulative_sum det inner kron "
    "matrix_norm matrix_power multi_dot nancumprod nancumsum nanprod nanstd nanvar tensordot trace "
    "vecdot vector_norm"
).union(COSTS, _PRODUCTS)
"""Besides ufuncs, the functions for which `np.errstate` can raise."""
_OF_STACKS = dict.fromkeys(name_set("cholesky det inv matmul slogdet solve"), 10)
"""So too, for stacks of small matrices."""
LEAST_LAUNCHED = 2**18
_WORTH_COMPILING = 8_000_000
"""Such a function is launched on so many elements, once its calls have taken NumPy so long."""
_time_taken = collections.Counter[str]()
OURS_ALONE = name_set(
    "array asanyarray asarray ascontiguousarray asfortranarray copy from_dlpack fromfunction"
)
"""These choose their own way."""
_MAKERS = name_set("empty empty_like full full_like ones ones_like where zeros zeros_like")
"""Without dimensions, their result is still an array and no scalar."""
GIVE_BOOLS = name_set("allclose array_equal")
"""NumPy's give Python's."""
_IN_PLACE = name_set("at copyto fill_diagonal place put put_along_axis putmask shuffle")
_MOST_ITEMS = 16


class Namesake(NamedTuple):
    """What is known of one of NumPy's functions from its name and signature."""

    name: str
    keywords: frozenset[str] | None
    """None if it may take any."""
    first: str | None
    """The name of its first parameter."""
    least: int
    reads: int
    """How many arguments it can be given by position before one that it writes to."""


@functools.lru_cache(maxsize=4096)
def describe(theirs: Function) -> Namesake:
    name = getattr(theirs, "__name__", "")
    if isinstance(theirs, np.ufunc):
        return Namesake(name, None, None, theirs.nin, theirs.nin)
    try:
        parameters = [*inspect.signature(theirs).parameters.values()]
    except (TypeError, ValueError):  # It is written in C, and may take anything.
        return Namesake(name, None, None, 0, 0 if name in _IN_PLACE else _MOST_ITEMS)
    positional = [each for each in parameters if each.kind < each.VAR_POSITIONAL]
    names = [each.name for each in positional]
    is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return Namesake(
        name,
        None if is_open else frozenset(e.name for e in parameters if e.kind != e.POSITIONAL_ONLY),
        parameters[0].name if parameters else None,
        sum(each.default is each.empty for each in positional),
        0 if name in _IN_PLACE else names.index("out") if "out" in names else _MOST_ITEMS,
    )


def written_by(theirs: Function, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """The arguments that NumPy's function writes to."""
    name, _, first, _, reads = describe(theirs)
    found = [*arguments[reads : reads + getattr(theirs, "nout", 1)]] if reads < _MOST_ITEMS else []
    if options:
        out = options.get("out")
        found += out if isinstance(out, tuple) else [out]
        found += [options.get(first or "")] * (name in _IN_PLACE)
    is_scratch = options.get("overwrite_input") or (
        name == "nan_to_num" and not options.get("copy", arguments[1] if arguments[1:] else True)
    )
    return [x for x in (*found, *arguments[: bool(is_scratch)]) if x is not None]


def _argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> Any:
    """The array API wants it stable, unless the script is NumPy's own."""
    is_open = kind is stable is None and not posing.is_on
    return np.argsort(a, axis, kind, order, stable=True if is_open else stable)


def in_its_place(theirs: Function) -> Function:
    """What runs for NumPy's function, where the two differ."""
    return _argsort if theirs is np.argsort else theirs


def call(
    ours: Function, theirs: Function, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """`ours(*arguments, **options)`, of which `theirs` is NumPy's namesake."""
    result = call_steps.defer_as_before(ours, arguments, options)
    if result is AT_ONCE:
        result = _routed(ours, theirs, arguments, options)
    if type(result) is Array and not result.is_scalar:
        return result
    name = describe(theirs).name
    if type(result) is np.bool and name in GIVE_BOOLS:
        return bool(result)
    return as_array(result) if name in _MAKERS and not isinstance(result, tuple) else result


def _routed(
    ours: Function, theirs: Function, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    name, keywords, _, least, _ = describe(theirs)
    is_common = len(arguments) + len(options) >= least and theirs is not ours
    if options and is_common:
        is_common = keywords is None or keywords >= options.keys() - {"device"}
    if name in ("ravel", "reshape") and arguments and (options or type(arguments[-1]) is str):
        arguments, options = _with_plain_order(name, arguments, options)
    gives_view = is_common and name in views.NAMES
    if gives_view and (view := views.call(ours, theirs, arguments, options)) is not None:
        return view
    if name == "einsum" and (view := views.of_einsum(ours, arguments, options)) is not None:
        return view
    result = NotImplemented
    is_plain_ufunc = type(theirs) is np.ufunc and not (
        options or theirs.signature or arguments[least:]
    )
    if is_common and active.trace is None and name not in OURS_ALONE and not is_plain_ufunc:
        result = _without_launch(name, ours, theirs, arguments, options)
    return ours(*arguments, **options) if result is NotImplemented else result


def _with_plain_order(
    name: str, arguments: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """NumPy takes an order in either case. "A" and "K" go by strides, which a rule does not see."""
    x, *rest = arguments

    def plain(value: object) -> object:
        if not isinstance(value, str):
            return value
        is_fortran = value in ("a", "A") and isinstance(x, Array) and x.flags.fnc
        return "F" if is_fortran else value.upper()

    rest, options = [*map(plain, rest)], {key: plain(value) for key, value in options.items()}
    if name == "ravel" and isinstance(x, Array) and "K" in (*rest, options.get("order")):
        order = memory_order(x._layout()[0])
        return [x.transpose(order) if order else x], {}
    return [x, *rest], options


def as_array(x: Any) -> Any:
    """A scalar as an array without dimensions, which can be assigned to."""
    if isinstance(x, np.generic):
        return host.adopt(np.array(x), host.default_mesh())
    if not (isinstance(x, Array) and x.is_scalar):
        return x
    if not x.is_traced and x._data is not None:
        return host.from_host(np.array(x._data), x._home)
    x = copy.copy(x)
    x._owner = None
    return x


def _without_launch(
    name: str,
    ours: Function,
    theirs: Function,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """The result from the tape or from NumPy. NotImplemented if the call needs its own launch."""
    given = [*arguments, *options.values()]
    arrays, written = host.arrays_in(given), written_by(theirs, arguments, options)
    mesh = None if any(map(host.is_exotic, given)) else host.mesh_for_numpy(arrays)
    if (device := options.get("device")) is not None:
        return _placed(theirs, arguments, options, mesh and _whole_mesh(device))
    if not arrays and auto.mesh is not None and _size_asked_for(name, given) >= LARGE:
        return NotImplemented
    may_wait = any(x.size > SMALL or (x._base and x._base.tape) for x in arrays) or name == "outer"
    if may_wait and arrays and not is_strict():
        if type(theirs) is np.ufunc and theirs.signature is None:
            is_simple = options.keys() <= {"out"} and all(type(x) is Array for x in written)
            if is_simple and theirs.nout == 1:
                return NotImplemented  # It is then a ufunc and an assignment, which both can wait.
        elif name == "gradient" and (axes := _each_axis(arguments, options)):
            return tuple(call(ours, theirs, *each) for each in axes)  # A step has one result.
        elif name in _ONE_PASS and mesh and len(given) == 1 and not arrays[0]._based().tape:
            pass
        elif not written and (
            name in COSTS or (name in _PRODUCTS and (not mesh or _beats_blas(arrays)))
        ):
            result = call_steps.defer(ours, theirs, COSTS.get(name, 1), arguments, options)
            if result is not AT_ONCE:
                return result
        is_unstable = name == "argsort" and posing.is_on and options.get("kind") != "stable"
        if (
            mesh
            and not (written or is_unstable)
            and is_worth_a_launch(name, arguments, arrays, mesh)
        ):
            with contextlib.suppress(NotBuiltError, TypeError):  # NumPy takes more arguments.
                return ours(*arguments, **options)
    if mesh is not None:
        return host.call(in_its_place(theirs), arguments, options, mesh, written)
    if arrays and is_strict() and (name in _MAY_OVERFLOW or type(theirs) is np.ufunc):
        note_transfer(f"Under np.errstate, {name} runs on the host")
        return on_host(None, theirs, arguments, options, written)
    return NotImplemented


def is_turned(x: Array) -> bool:
    """Whether what NumPy makes of it is not in C order, and the program is to see that."""
    return posing.is_on and x._data is not None and x.ndim > 1 and bool(memory_order(x._data))


def is_worth_a_launch(
    name: str, arguments: Sequence[Any], arrays: Sequence[Array], mesh: Mesh
) -> bool:
    size, time = max(x.size for x in arrays), HEAVY.get(name, 0)
    if name in _OF_STACKS and all(max(x.shape[-2:], default=0) <= _MOST_ITEMS for x in arrays):
        time = _OF_STACKS[name]
    if name in _OF_QUERIES and len(arguments) > _OF_QUERIES[name]:
        size = math.prod(getattr(arguments[_OF_QUERIES[name]], "shape", ()))
    if not time or size < LEAST_LAUNCHED or any(map(is_turned, arrays)):
        return False
    _time_taken[name] += size * time
    is_alone = mesh.size == 1 and not mesh.client.scheduler.in_flight.is_closed
    return is_alone and _time_taken[name] >= _WORTH_COMPILING


def _each_axis(arguments: Sequence[Any], options: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """A call of `gradient` along all axes, as one for each."""
    f, *spacings = arguments or [None]
    if type(f) is not Array or f.ndim < 2 or options.get("axis") is not None:
        return []
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= f.ndim
    axes = range(f.ndim) if len(spacings) in (0, f.ndim) else ()
    return [((f, *spacings[axis : axis + 1]), {**options, "axis": axis}) for axis in axes]


def _beats_blas(factors: Sequence[Array]) -> bool:
    """BLAS has no integers. And in a product with a vector, a fused factor is never stored."""
    if any(x.dtype.kind in "iu" for x in factors):
        return True
    is_thin = len(factors) < 2 or any(x.size == max(x.shape, default=0) for x in factors)
    return is_thin and any(x._base is not None and x._base.is_written for x in factors)


def _whole_mesh(device: Any) -> Mesh | None:
    sharding = as_sharding(device)
    is_whole = not any(sharding.spec.axes()) and not len(sharding.spec)
    mesh = sharding.mesh
    return mesh if is_whole and host.suits_numpy(whole_type(mesh, np.dtype(bool), 0)) else None


def _placed(
    theirs: Function, arguments: Sequence[Any], options: Mapping[str, Any], mesh: Mesh | None
) -> Any:
    if mesh is None or auto.mesh is not None or theirs is np.astype:
        return NotImplemented
    keywords = {key: value for key, value in options.items() if key != "device"}
    return host.call(theirs, arguments, keywords, mesh)


def _size_asked_for(name: str, given: Sequence[Any]) -> float:
    """Roughly, of what a function makes from numbers alone."""
    if name in ("zeros", "ones", "empty", "full", "indices") and np.iterable(given[0]):
        return math.prod(given[0])
    longest = max((abs(int(n)) for n in given[:3] if isinstance(n, int | np.integer)), default=0)
    return longest ** (2 if name in ("eye", "identity", "tri") else 1)
