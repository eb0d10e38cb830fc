"""The numba types of the values that cross a kernel's boundary."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core.base import BaseContext
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.weak_types import strong, weak
from minirt.core.dtypes import KERNEL_DTYPES, MAX_RANK, AbstractValue
from minirt.core.tree_nodes import DataclassNode, DictNode
from minirt.core.tree_util import rebuild

Representation = Callable[[types.BaseTuple], types.BaseTuple]
"""Gives the type that stands for a tuple's in compiled code. `containers/boxes.py` has one."""

_representation = contextvars.ContextVar[Representation | None]("representation", default=None)


@contextlib.contextmanager
def tuples_as(representation: Representation | None) -> Iterator[None]:
    """For the tuple types that are made within this. None leaves them as numba has them."""
    token = _representation.set(representation)
    try:
        yield
    finally:
        _representation.reset(token)


def numba_type(tree: object) -> types.Type:
    """The type of nested tuples whose leaves are `AbstractValue`s or numba types."""
    if isinstance(tree, tuple):
        return tuple_type(type(tree), map(numba_type, tree))
    if isinstance(tree, AbstractValue):
        number = weak(from_dtype(tree.dtype)) if tree.is_weak else from_dtype(tree.dtype)
        return types.Array(number, tree.ndim, "C", not tree.writable) if tree.ndim else number
    return types.none if tree is None else tree


def describe(kind: types.Type) -> AbstractValue | None:
    """The dtype and rank of a numba scalar or array type, or None if kernels cannot pass it."""
    is_array = isinstance(kind, types.Array)
    number = types.unliteral(kind.dtype if is_array else strong(kind))
    if not isinstance(number, types.Number | types.Boolean):
        return None
    if as_dtype(number) not in KERNEL_DTYPES or (is_array and kind.ndim > MAX_RANK):
        return None
    return AbstractValue(as_dtype(number), kind.ndim if is_array else 0, is_array and kind.mutable)


def class_of(kind: types.Type | None) -> Any:
    """The class of a namedtuple or a `Node`, or else `tuple`."""
    return getattr(kind, "instance_class", tuple)


def split_tuple(kind: types.Type, items: Iterable[object]) -> tuple[object, ...]:
    """`items` in the Python class that a numba tuple type stands for."""
    return rebuild(getattr(kind, "instance_class", ()), items)


def tuple_type(container: type, items: Iterable[types.Type]) -> types.BaseTuple:
    """The type of a tuple, namedtuple or `Node` of this class."""
    items = list(items)
    if issubclass(container, DictNode | DataclassNode):  # numba would iterate over alike values
        kind = types.NamedTuple(list(map(types.unliteral, items)), container)
    else:
        kind = types.BaseTuple.from_types(items, container)
    return represent(kind) if (represent := _representation.get()) else kind


def make_tuple(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.BaseTuple,
    values: Iterable[ir.Value],
    *,
    on_stack: bool = False,
) -> ir.Value:
    """Takes over a reference to each value."""
    if hasattr(kind, "with_items"):  # a boxed tuple
        return kind.make(context, builder, values, on_stack)
    return context.make_tuple(builder, kind, list(values))
