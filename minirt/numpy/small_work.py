"""Which functions, operators and methods have a native shortcut, and for how much work."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minirt.arrays import array
from minirt.arrays import indexing_native as indexing
from minirt.arrays import shortcuts_native as native
from minirt.arrays.array import Array
from minirt.arrays.readable import posing
from minirt.arrays.shortcuts import Loops, Parameters, exactly, index_directly, shortcut
from minirt.core.collector import for_ever
from minirt.core.numpy_internals import undispatched
from minirt.numpy import routes, views
from minirt.numpy.routes import name_set
from minirt.tracing import eager
from minirt.tracing.computation import Computation
from minirt.tracing.deferred import recording
from minirt.tracing.recording_native import record_assignment, record_operator
from minirt.tracing.relaunch import relaunching
from minirt.tracing.steps import ASSIGN, OPERATORS, applying, split_exponent, updating

Function = Callable[..., Any]


_ARITHMETIC: dict[np.ufunc, int] = {
    np.add: indexing.ADD,
    np.subtract: indexing.SUBTRACT,
    np.multiply: indexing.MULTIPLY,
    np.true_divide: indexing.DIVIDE,
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "all": np.logical_and,
    "any": np.logical_or,
    "max": np.maximum,
    "mean": np.add,
    "min": np.minimum,
    "prod": np.multiply,
    "sum": np.add,
}
_NO_LIMIT = 2**62
_UFUNC_KEYWORDS = frozenset({"dtype", "casting", "where", "axis", "keepdims", "initial"})
_NOT_PLAIN = frozenset({"out", "device", "like", "copy", "order", "overwrite_input"})
"""With these keywords, a function may write to an argument or have to choose a place."""
LISTED = frozenset({"broadcast_arrays", "meshgrid"})
"""The array API has these give lists, where NumPy gives tuples."""
_NEVER = name_set("asfortranarray broadcast_arrays from_dlpack fromfunction nan_to_num")
_SAME = name_set(
    "all any argmax argmin cumprod cumsum diagonal max mean min nonzero prod ravel repeat round "
    "squeeze sum take trace"
)
"""NumPy's functions that only pass their arguments on to a method, which takes them a while."""
_METHODS = _SAME | name_set("astype clip copy dot reshape searchsorted std swapaxes transpose var")
ufunc_calls: dict[np.ufunc, Function] = {}
"""For each of NumPy's ufuncs, minirt's."""
_ENTRIES = dict.fromkeys(name_set("T ravel reshape transpose"), indexing.rearrange)


def _parameters(theirs: Function) -> Parameters:
    _, keywords, _, least, reads = routes.describe(theirs)
    return Parameters((keywords or _UFUNC_KEYWORDS) - _NOT_PLAIN, least, reads)


def _limit(name: str) -> dict[str, Any]:
    """The work beyond which there may be a better way than NumPy at once."""
    if name in views.NAMES:
        return {"limit": _NO_LIMIT}
    if name in routes.COSTS or name in routes.OURS_ALONE:
        return {"measure": native.PRODUCT if name == "outer" else native.LARGEST}
    measure = native.LARGEST if name in routes.HEAVY else native.STACK
    return {"measure": measure, "limit": routes.LEAST_LAUNCHED - 1}


def _loops(name: str, theirs: Function) -> dict[str, Any]:
    """The options of a shortcut for a ufunc's loops, if they are all that `theirs` comes to."""
    if theirs is not getattr(np, name, None):
        return {}
    if name in _REDUCTIONS:
        options = native.REDUCES | native.AVERAGES * (name == "mean")
        return {"loops": Loops(_REDUCTIONS[name], reduces=True), "options": options}
    is_simple = type(theirs) is np.ufunc and theirs.nout == 1 and not theirs.signature
    # The logical ones would take a number for its truth, and not round it to the arrays' dtype.
    return {"loops": Loops(theirs)} if is_simple and "logical" not in name else {}


def _meshgrid(*arrays: Any, **options: Any) -> Any:
    grids = np.meshgrid(*arrays, **options)
    return grids if posing.is_on else list(grids)  # See `LISTED`.


def of_function(fallback: Function, theirs: Function) -> Any:
    """`fallback`, which is the public namesake of `theirs`, with a shortcut."""
    name = theirs.__name__
    if name in _NEVER:
        return fallback
    is_elementwise = name in ("where", "clip") or (
        type(theirs) is np.ufunc and not theirs.signature
    )
    if is_elementwise and type(theirs) is np.ufunc and theirs.nout == 1 and theirs.nin <= 2:
        fallback = _recording(fallback, theirs)
    return shortcut(
        fallback,
        _meshgrid if theirs is np.meshgrid else undispatched(routes.in_its_place(theirs)),
        functools.partial(_parameters, theirs),
        method=getattr(np.ndarray, name) if name in _SAME and theirs is getattr(np, name) else None,
        entry=indexing.as_it_is if theirs is np.asarray else native.call,
        **({"measure": native.BROADCAST} if is_elementwise else _limit(name)),
        **_loops(name, theirs),
    )


def of_borrowed(fallback: Function, theirs: Function) -> Any:
    """For a function that runs in NumPy anyway, and may keep or write to what it is given."""
    if theirs.__name__ in _NEVER or theirs.__name__ in views.NAMES:
        return fallback
    describe = functools.partial(_parameters, theirs)
    return shortcut(fallback, undispatched(theirs), describe, options=native.SHOWS)


def _replace(name: str, function: Function, describe: Any, **options: Any) -> None:
    setattr(
        Array, name, shortcut(getattr(Array, name), function, describe, is_method=True, **options)
    )


def _replace_method(name: str, describe: Any, **options: Any) -> None:
    def of_any(x: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(x, name)(*arguments, **keywords)

    entry = _ENTRIES.get(name, native.call)
    _replace(name, of_any, describe, method=getattr(np.ndarray, name), entry=entry, **options)


def _launched(
    ufunc: np.ufunc, is_reflected: bool, given: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Computation | None, list[int]]:
    places = [*range(len(given))][:: -1 if is_reflected else 1]
    if (
        options
        or len(given) != ufunc.nin
        or (ufunc is np.power and type(given[places[1]]) is float)
    ):
        return None, []  # An exponent may be a constant of the step.
    operands, constants = split_exponent(ufunc, [given[place] for place in places])
    return eager.launched(applying(ufunc, *constants).ours, operands), places


def _recording(fallback: Function, ufunc: np.ufunc, options: int = 0) -> Any:
    """For larger work, and for operands that are sharded or on the tape."""
    if not options & native.WRITES_FIRST:
        find = functools.partial(_launched, ufunc, bool(options & native.REFLECTED))
        fallback = relaunching(fallback, find, has_statics=ufunc is np.power)
    make = updating if options & native.WRITES_FIRST else applying
    steps = make(ufunc), make(ufunc, 2) if ufunc is np.power else None
    return recording(fallback, steps, ufunc.nin, record_operator, options)


def _replace_operator(name: str, function: Function, ufunc: np.ufunc, options: int = 0) -> None:
    if ufunc is np.matmul:
        return _replace(name, function, exactly(2), options=options, **_limit("matmul"))
    quick = shortcut(
        _recording(getattr(Array, name), ufunc, options),
        function,
        exactly(ufunc.nin),
        measure=native.BROADCAST,
        options=options | native.SQUARES * (ufunc is np.power),
        loops=Loops(np.square if ufunc is np.power else ufunc),
        entry=indexing.operate,
        is_method=True,
        arithmetic=_ARITHMETIC.get(ufunc, 0),
    )
    return setattr(Array, name, quick)


def give_array_shortcuts() -> None:
    """Put one in front of each method that loops call often. The methods stay as they are."""
    for ufunc, (name, theirs) in OPERATORS.items():
        if ufunc.nout == 1:
            function = getattr(operator, f"__{name}__")
            _replace_operator(f"__{name}__", function, ufunc)
            if theirs == "r" + name:
                _replace_operator(f"__{theirs}__", function, ufunc, native.REFLECTED)
                in_place = getattr(operator, f"__i{name}__")
                _replace_operator(f"__i{name}__", in_place, ufunc, native.WRITES_FIRST)
    for name, ufunc in {"neg": np.negative, "abs": np.absolute, "invert": np.invert}.items():
        _replace_operator(f"__{name}__", getattr(operator, name), ufunc)
    conversions = {"bool": operator.truth, "index": operator.index, "int": int, "float": float}
    for name, function in conversions.items():
        _replace(f"__{name}__", function, exactly(1), entry=indexing.convert)
    _replace("__len__", len, exactly(1), entry=indexing.measure)
    selecting: dict[str, Any] = {"measure": native.MASK, "limit": routes.LEAST_LAUNCHED - 1}
    _replace("__getitem__", operator.getitem, exactly(2), entry=indexing.get_item, **selecting)
    Array.__setitem__ = shortcut(  # type: ignore[method-assign]
        recording(Array.__setitem__, ASSIGN, 3, record_assignment),
        operator.setitem,
        exactly(3),
        measure=native.SELECTED,
        options=native.WRITES_FIRST,
        entry=indexing.set_item,
        is_method=True,
    )
    index_directly()
    _replace("__array__", np.asarray, exactly(1), entry=indexing.show)
    of_ufuncs: dict[str, Any] = {"measure": native.BROADCAST, "state": id(for_ever(ufunc_calls))}
    _replace("__array_ufunc__", np.ufunc, exactly(0), entry=native.array_ufunc, **of_ufuncs)
    for name in _METHODS:
        describe = functools.partial(_parameters, getattr(np, name))
        _replace_method(name, describe, **_limit(name), **_loops(name, getattr(np, name)))
    _replace_method("flatten", exactly(1))
    _replace_method("fill", exactly(2), options=native.WRITES_FIRST)
    for name in "T", "real", "imag":
        old = getattr(Array, name)
        getter, method = operator.attrgetter(name), np.ndarray.transpose if name == "T" else None
        entry = _ENTRIES.get(name, native.call)
        read = shortcut(old.fget, getter, exactly(1), limit=_NO_LIMIT, method=method, entry=entry)
        setattr(Array, name, property(read, old.fset, doc=old.__doc__))
    rank = operator.attrgetter("tiling.ndim")
    array.from_storage = shortcut(array.from_storage, rank, exactly(3), entry=indexing.from_storage)
