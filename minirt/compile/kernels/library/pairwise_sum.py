"""The sum of a row of real numbers: pairwise as in NumPy, vectorised, and always in float64."""

import dataclasses
from typing import Literal

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.library.loops import BYTES, INDEX, advance, equal

DOUBLE = ir.DoubleType()
_LANES = 16
_BLOCK = 16 * _LANES  # no partial sum takes more than 16 terms in a row, as in NumPy


@dataclasses.dataclass(frozen=True)
class Term:
    """What each element adds to a sum."""

    dtype: types.Type
    form: Literal["value", "squared_deviation", "one"] = "value"
    skips_nan: bool = False

    @property
    def stored(self) -> ir.Type:
        if isinstance(self.dtype, types.Float):
            return DOUBLE if self.dtype.bitwidth == 64 else ir.FloatType()
        return ir.IntType(8 * as_dtype(self.dtype).itemsize)

    def load(self, builder: ir.IRBuilder, address: ir.Value, lanes: int = 0) -> ir.Value:
        kind = ir.VectorType(self.stored, lanes) if lanes else self.stored
        return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)

    def of(self, builder: ir.IRBuilder, stored: ir.Value, center: ir.Value) -> ir.Value:
        """For a number or a vector. `center` has the result's type."""
        wide = center.type
        if isinstance(self.dtype, types.Float):
            x = stored if stored.type == wide else builder.fpext(stored, wide)
        else:
            x = (builder.sitofp if getattr(self.dtype, "signed", 0) else builder.uitofp)(
                stored, wide
            )
        term = wide(1.0) if self.form == "one" else x
        if self.form == "squared_deviation":
            deviation = builder.fsub(x, center)
            term = builder.fmul(deviation, deviation)
        if self.skips_nan:
            return builder.select(builder.fcmp_unordered("uno", x, x), wide(0.0), term)
        return term


def row_sum(
    builder: ir.IRBuilder,
    term: Term,
    start: ir.Value,
    length: ir.Value,
    stride: ir.Value,
    center: ir.Value,
) -> ir.Value:
    total = cgutils.alloca_once(builder, DOUBLE)
    row = start, length, stride, center
    with builder.if_else(builder.icmp_signed("<", length, INDEX(_LANES))) as (short, long):
        with short:  # spares a loop over points in 3-D the cost of a call
            builder.store(_sequential(builder, term, *row), total)
        with long:
            builder.store(builder.call(_pairwise(builder.module, term), row), total)
    return builder.load(total)


def _sequential(
    builder: ir.IRBuilder,
    term: Term,
    start: ir.Value,
    length: ir.Value,
    stride: ir.Value,
    center: ir.Value,
) -> ir.Value:
    total = cgutils.alloca_once_value(builder, DOUBLE(0.0))
    with cgutils.for_range(builder, length) as loop:
        element = term.load(builder, advance(builder, start, loop.index, stride))
        builder.store(builder.fadd(builder.load(total), term.of(builder, element, center)), total)
    return builder.load(total)


def _pairwise(module: ir.Module, term: Term) -> ir.Function:
    name = f"minirt.sum.{term.dtype}.{term.form}.{term.skips_nan}"
    if name in module.globals:
        return module.globals[name]
    function = ir.Function(module, ir.FunctionType(DOUBLE, [BYTES, INDEX, INDEX, DOUBLE]), name)
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    start, length, stride, center = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    with builder.if_then(builder.icmp_signed(">", length, INDEX(_BLOCK))):
        half = builder.and_(builder.lshr(length, INDEX(1)), INDEX(-_LANES))
        rest = advance(builder, start, half, stride), builder.sub(length, half)
        sums = [builder.call(function, [*row, stride, center]) for row in ((start, half), rest)]
        builder.ret(builder.fadd(*sums))
    count = builder.udiv(length, INDEX(_LANES))
    head = _sum_vectors(builder, term, start, count, stride, center)
    done = builder.mul(count, INDEX(_LANES))
    tail = advance(builder, start, done, stride), builder.sub(length, done), stride, center
    builder.ret(builder.fadd(head, _sequential(builder, term, *tail)))
    return function


def _sum_vectors(
    builder: ir.IRBuilder,
    term: Term,
    start: ir.Value,
    count: ir.Value,
    stride: ir.Value,
    center: ir.Value,
) -> ir.Value:
    centers = _vector(builder, [center] * _LANES)
    sums = cgutils.alloca_once_value(builder, centers.type(0.0))
    is_dense = equal(builder, stride, as_dtype(term.dtype).itemsize)
    with builder.if_else(is_dense) as branches:
        for branch, loads_whole in zip(branches, (True, False), strict=True):
            with branch, cgutils.for_range(builder, count) as loop:
                first = advance(builder, start, builder.mul(loop.index, INDEX(_LANES)), stride)
                if loads_whole:
                    elements = term.load(builder, first, _LANES)
                else:
                    lanes = (advance(builder, first, INDEX(i), stride) for i in range(_LANES))
                    elements = _vector(builder, [term.load(builder, lane) for lane in lanes])
                terms = term.of(builder, elements, centers)
                builder.store(builder.fadd(builder.load(sums), terms), sums)
    vector = builder.load(sums)
    while (width := vector.type.count // 2) > 0:
        mask = ir.VectorType(ir.IntType(32), width)
        halves = [mask(list(range(at, at + width))) for at in (0, width)]
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, half) for half in halves))
    return builder.extract_element(vector, INDEX(0))


def _vector(builder: ir.IRBuilder, lanes: list[ir.Value]) -> ir.Value:
    vector = ir.VectorType(lanes[0].type, len(lanes))(ir.Undefined)
    for index, lane in enumerate(lanes):
        vector = builder.insert_element(vector, lane, INDEX(index))
    return vector
