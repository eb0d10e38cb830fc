"""A step is an operation that NumPy and a trace can both do, so that either may be chosen."""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.arrays import host
from minirt.arrays.array import Array
from minirt.arrays.device_put import place
from minirt.arrays.readable import posing
from minirt.arrays.transfer_guard import note_transfer
from minirt.core.numpy_internals import error_state
from minirt.errors import ArgumentTypeError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing import eager
from minirt.tracing.rules.alignment import check_broadcasts, sharded_as
from minirt.tracing.rules.elementwise import SIMPLE_EXPONENTS, convert, elementwise
from minirt.tracing.rules.shapes import expand_dims, transpose
from minirt.tracing.rules.slicing import concatenate, unmoved
from minirt.tracing.trace import Tracer
from minirt.tracing.views import overwrite

OPERATORS: dict[np.ufunc, tuple[str, str]] = {
    np.add: ("add", "radd"),
    np.subtract: ("sub", "rsub"),
    np.multiply: ("mul", "rmul"),
    np.matmul: ("matmul", "rmatmul"),
    np.true_divide: ("truediv", "rtruediv"),
    np.floor_divide: ("floordiv", "rfloordiv"),
    np.remainder: ("mod", "rmod"),
    np.power: ("pow", "rpow"),
    np.bitwise_and: ("and", "rand"),
    np.bitwise_or: ("or", "ror"),
    np.bitwise_xor: ("xor", "rxor"),
    np.left_shift: ("lshift", "rlshift"),
    np.right_shift: ("rshift", "rrshift"),
    np.divmod: ("divmod", "rdivmod"),
    np.equal: ("eq", "eq"),
    np.not_equal: ("ne", "ne"),
    np.less: ("lt", "gt"),
    np.less_equal: ("le", "ge"),
    np.greater: ("gt", "lt"),
    np.greater_equal: ("ge", "le"),
}
"""Of each operator's method, and of the one by which the other operand has its turn."""
_CHEAP = frozenset(
    [
        "absolute",
        "add",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "conjugate",
        "divide",
        "equal",
        "greater",
        "greater_equal",
        "invert",
        "less",
        "less_equal",
        "logical_and",
        "logical_not",
        "logical_or",
        "maximum",
        "minimum",
        "multiply",
        "negative",
        "not_equal",
        "positive",
        "square",
        "subtract",
    ]
)
_DEAR = 12
"""How many times as long an element takes for a ufunc that is not cheap."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Step:
    """Both functions take the same operands: `ours` as tracers, and `theirs` as NumPy's arrays."""

    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    writes: bool = False
    """Whether it changes its first operand, and gives nothing."""
    is_elementwise: bool = False
    """If so, shapes follow by broadcasting, and errors from the dtypes and numbers alone."""
    takes_out: bool = False
    """Whether `theirs` has a ufunc's keywords."""
    cost: int = 1
    """NumPy's time for an element, in additions."""
    is_flat: bool = False
    """Of a function's step: whether no argument of the call is a list or a tuple."""

    @property
    def is_quick(self) -> bool:
        """Whether a shortcut records it."""
        return self.takes_out or self.writes or self.is_flat


def _cost(ufunc: np.ufunc, constants: tuple[Any, ...]) -> int:
    return 1 if ufunc.__name__ in _CHEAP or constants == (2,) else _DEAR


def split_exponent(
    ufunc: np.ufunc, operands: Sequence[Any]
) -> tuple[Sequence[Any], tuple[Any, ...]]:
    """The operands and the constants. A simple exponent is a constant, which saves a `pow`."""
    if ufunc is np.power and type(operands[1]) in (int, float) and operands[1] in SIMPLE_EXPONENTS:
        return operands[:1], (operands[1],)
    return operands, ()


@functools.lru_cache(maxsize=None, typed=True)
def applying(ufunc: np.ufunc, *constants: float) -> Step:
    """`ufunc(*operands, *constants)`."""

    def ours(*operands: Tracer) -> Any:
        return elementwise(ufunc, *operands, *constants)

    def theirs(x: np.ndarray, **options: Any) -> Any:
        if constants == (2,) and x.dtype.kind != "b":
            return np.square(x, **options)
        return ufunc(x, *constants, **options)

    is_plain = ufunc.nout == 1 and ufunc is getattr(np, ufunc.__name__, None)
    function = theirs if constants else ufunc
    return Step(ufunc.__name__, ours, function, False, is_plain, is_plain, _cost(ufunc, constants))


def cast_in_place(ufunc: np.ufunc, result: Tracer, dtype: np.dtype[Any]) -> Tracer:
    if result.dtype != dtype and not np.can_cast(result.dtype, dtype, "same_kind"):
        raise ArgumentTypeError(
            f"The {result.dtype} result of {ufunc.__name__} cannot be stored in place in an array "
            f"of {dtype}. Write x = x ... y, or convert with astype."
        )
    return convert(result, dtype)


@functools.lru_cache(maxsize=None, typed=True)
def updating(ufunc: np.ufunc, *constants: float) -> Step:
    """`ufunc(target, *operands, *constants, out=target)`."""
    apply = applying(ufunc, *constants).theirs

    def ours(target: Tracer, *operands: Tracer) -> None:
        x, fitted = unmoved(target), []
        for other in operands:
            check_broadcasts(other.shape, x.shape)
            fitted.append(other if other.weak else sharded_as(other, x))
        overwrite(target, cast_in_place(ufunc, elementwise(ufunc, x, *fitted, *constants), x.dtype))

    def theirs(target: np.ndarray, *operands: Any) -> None:
        apply(target, *operands, out=target)

    return Step(ufunc.__name__, ours, theirs, True, True, cost=_cost(ufunc, constants))


@functools.lru_cache(maxsize=1024)
def transposed(step: Step, order: tuple[int, ...]) -> Step:
    """`step`, with the axes of its result in this order."""
    return Step(
        step.name,
        lambda *operands: transpose(step.ours(*operands), order),
        lambda *operands: step.theirs(*operands).transpose(order),
    )


ASSIGN = Step("assign", overwrite, lambda x, value: operator.setitem(x, ..., value), True, True)
COPY = Step("copy", lambda x: x, lambda x: x.copy(), is_elementwise=True)
STACK = Step(
    "stack",
    lambda *parts: concatenate([expand_dims(x, [0]) for x in parts], 0),
    lambda *parts: np.array(parts),
)


class _Lenient:
    """The last `np.errstate` and `warnings.filters`, with a copy of those, that were not strict."""

    __slots__ = ("filters", "rules", "state")

    def __init__(self) -> None:
        self.filters = self.rules = self.state = None


lenient: Any = _Lenient()
_OUTERMOST_FILTERS = warnings.filters
"""`catch_warnings` puts a copy in their place."""


def is_strict() -> bool:
    """Whether the program acts on floating-point errors, which only NumPy's own loops report."""
    state, filters = error_state.get(), warnings.filters
    if state is lenient.state and filters is lenient.filters and filters == lenient.rules:
        return False
    modes = {*np.geterr().values()} - {"ignore"}
    if modes - {"warn"} or (modes and posing.is_on and _heeds_warnings()):
        return True
    lenient.state, lenient.filters, lenient.rules = state, filters, [*filters]
    return False


def _heeds_warnings() -> bool:
    """Whether a `RuntimeWarning` may be raised or recorded. Only a script for NumPy is asked: a
    test runner does both around any code."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(RuntimeWarning, category):
            if action == "error":
                return True
            if not (message or module or line):
                return action != "ignore" and warnings.filters is not _OUTERMOST_FILTERS
    return warnings.filters is not _OUTERMOST_FILTERS


def _in_numpy(step: Step, operands: Sequence[Any], mesh: Mesh, written: Sequence[Any] = ()) -> Any:
    return host.call(step.theirs, operands, {}, mesh, written, name=step.name)


def at_once(step: Step, operands: Sequence[Any]) -> Any:
    """In NumPy if each device holds all of each operand, and else as one launch."""
    arrays = [x for x in operands if isinstance(x, Array)]
    written = operands[: step.writes]
    mesh = host.mesh_for_numpy(arrays)
    if mesh is not None and not any(map(host.is_exotic, operands)):
        return _in_numpy(step, operands, mesh, written)
    if step.writes and operands[0]._is_pinned():
        return _in_numpy(step, [*map(everywhere, operands)], operands[0]._mesh(), written)
    if arrays and step not in (ASSIGN, COPY) and is_strict():
        return gathered(step, operands)
    return eager.launch(step.name, step.ours, operands, step.writes)


def everywhere(x: Any) -> Any:
    """`x`, or a copy of it that each process of its mesh can read."""
    if not isinstance(x, Array) or x._is_held_here():
        return x
    return place(x, NamedSharding(x.sharding.mesh, PartitionSpec()), "An operand")


def gathered(step: Step, operands: Sequence[Any]) -> Any:
    """In NumPy, on gathered copies. A result that has an operand's shape gets its sharding."""
    note_transfer(f"Under np.errstate, {step.name} runs on the host")
    like = max((x for x in operands if isinstance(x, Array)), key=lambda x: x.size)
    given = [*map(everywhere, operands)]
    if step.writes:
        given[0] = np.array(given[0])
    result = _in_numpy(step, given, like.sharding.mesh)
    if step.writes:
        return eager.launch(ASSIGN.name, overwrite, [operands[0], given[0]], writes=True)
    if isinstance(result, Array) and result.ndim and result.shape == like.shape:
        return place(result, like.sharding, "The result", dict(enumerate(like.block_lengths())))
    return result
