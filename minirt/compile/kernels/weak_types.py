"""The types of Python's own numbers, with NumPy's arithmetic.

They are *weak*, as NumPy calls it: beside a NumPy value, they take its dtype. Each is stored as its
64-bit *strong* form is, and numba's own code sees only that.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.datamodel import models
from numba.core.extending import lower_cast, register_model


class _Bool(types.Boolean):
    pass


class _Int(types.Integer):
    pass


class _Float(types.Float):
    bitwidth = 64

    def __init__(self, name: str) -> None:
        types.Type.__init__(self, name)  # numba's reads the width from the name


class _Complex(types.Complex):
    bitwidth, underlying_float = 128, types.float64

    def __init__(self, name: str) -> None:
        types.Type.__init__(self, name)


WEAK: dict[type, types.Type] = {
    bool: _Bool("python_bool"),
    int: _Int("python_int", 64, True),
    float: _Float("python_float"),
    complex: _Complex("python_complex"),
}
_STRONG = dict(
    zip(WEAK.values(), (types.boolean, types.int64, types.float64, types.complex128), strict=True)
)
_PYTHON_CLASSES = {kind: python for python, kind in WEAK.items()}

register_model(_Bool)(models.BooleanModel)
register_model(_Int)(models.IntegerModel)
register_model(_Float)(lambda manager, kind: models.PrimitiveModel(manager, kind, ir.DoubleType()))
register_model(_Complex)(models.ComplexModel)


@lower_cast(_Bool, types.Boolean)
@lower_cast(types.Boolean, _Bool)
@lower_cast(types.BooleanLiteral, _Bool)
def _same_bit(
    context: BaseContext,
    builder: ir.IRBuilder,
    source: types.Type,
    target: types.Type,
    value: ir.Value,
) -> ir.Value:
    return value


def python_class(kind: types.Type) -> type | None:
    """`bool`, `int`, `float` or `complex` for a weak type or a literal number, and else None."""
    if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral):
        return type(kind.literal_value)
    return _PYTHON_CLASSES.get(kind)


def _map_numbers(convert: Callable[[types.Type], types.Type], kind: types.Type) -> types.Type:
    def inner(each: types.Type) -> types.Type:
        return _map_numbers(convert, each)

    if isinstance(kind, types.BaseTuple):
        items = list(map(inner, kind))
        if items == list(kind) or isinstance(kind, types.Literal):
            return kind
        if hasattr(kind, "with_items"):  # a boxed tuple
            return kind.with_items(items)
        if isinstance(kind, types.NamedUniTuple):
            return types.NamedUniTuple(items[0], len(items), kind.instance_class)
        if isinstance(kind, types.NamedTuple):
            return types.NamedTuple(items, kind.instance_class)
        return types.Tuple(items)
    if isinstance(kind, types.Optional):
        return types.Optional(inner(kind.type))
    if isinstance(kind, types.Pair):
        return types.Pair(inner(kind.first_type), inner(kind.second_type))
    if isinstance(kind, types.UniTupleIter):
        return types.UniTupleIter(inner(kind.container))
    if isinstance(kind, types.EnumerateType):
        return types.EnumerateType(inner(kind.source_type))
    if isinstance(kind, types.ZipType):
        return types.ZipType(list(map(inner, kind.source_types)))
    return convert(kind)


def strong(kind: types.Type) -> types.Type:
    """`kind` with NumPy's numbers for Python's, at any depth of tuples and iterators."""
    return _map_numbers(lambda number: _STRONG.get(number, number), kind)


def without_literals(kind: types.Type) -> types.Type:
    """Unlike numba's `unliteral`, it keeps a literal number weak."""
    return _map_numbers(lambda k: WEAK[c] if (c := python_class(k)) else k, kind)


def weak(kind: types.Type) -> types.Type:
    """`kind` with Python's numbers for NumPy's."""

    def convert(number: types.Type) -> types.Type:
        families = types.Boolean, types.Integer, types.Float, types.Complex
        pairs = zip(families, WEAK.values(), strict=True)
        found = (python for family, python in pairs if isinstance(number, family))
        return number if python_class(number) else next(found, number)

    return _map_numbers(convert, kind)
