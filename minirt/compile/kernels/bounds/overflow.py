"""Python's integers have 64 bits in a kernel. One that needs more raises, where numba wraps."""

import collections
import math
import operator

from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, ir
from numba.core.compiler import StateDict
from numba.core.lowering import Lower

from minirt.compile.kernels.ir_tools import application, assignments, operation, reads
from minirt.compile.kernels.weak_types import python_class
from minirt.native.language.intrinsics import I64

CHECKED = "minirt_python_integers"
"""In a function's metadata: the variables whose computation may overflow."""

_INTRINSICS = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_GROWING = (*_INTRINSICS, operator.lshift, operator.pow)
_KEEP_LOW_BITS = (*_INTRINSICS, operator.xor, operator.or_)
_ROUNDING = (int, round, math.floor, math.ceil, math.trunc)
_SMALL = 2**32
_TOO_LARGE = (
    "This Python integer needs more than the 64 bits that it has in a kernel. Use a float, or "
    "np.int64 or np.uint64 for one that is meant to wrap."
)


def mark(state: StateDict) -> None:
    """While the types still tell Python's numbers from NumPy's."""
    kinds, readers = state.typemap, collections.defaultdict(list)
    for name, reader, result in reads(state.func_ir):
        readers[name].append((reader, result))

    def is_masked(name: str, seen: frozenset[str]) -> bool:
        """Whether only its low bits are used, as in a hash. Those are right after a wrap."""

        def masks(reader: ir.Inst, result: ir.Var | None) -> bool:
            function, operands = application(reader, kinds)
            if result is None or python_class(kinds[result.name]) is not int:
                return False
            if function is operator.mod:
                modulus = getattr(kinds[operands[1].name], "literal_value", 0)
                return modulus > 0 and modulus.bit_count() == 1
            is_copy = isinstance(reader, ir.Var) or operation(reader) == "phi"
            return function is operator.and_ or (
                (is_copy or function in _KEEP_LOW_BITS) and is_masked(result.name, seen | {name})
            )

        return name in seen or all(masks(*each) for each in readers[name])

    checked = state.metadata[CHECKED] = set()
    for assignment in assignments(state.func_ir):
        name = assignment.target.name
        function, operands = application(assignment.value, kinds)
        if not operands or python_class(kinds[name]) is not int:
            continue
        given = [kinds[each.name] for each in operands]
        if function in _ROUNDING and len(given) == 1 and isinstance(given[0], types.Float):
            checked.add(name)
        elif function in _GROWING and all(python_class(kind) in (int, bool) for kind in given):
            # Counting would take years to overflow, and a check would stop vectorisation.
            counts = function in (operator.add, operator.sub) and any(
                isinstance(kind, types.Boolean)
                or abs(getattr(kind, "literal_value", _SMALL)) < _SMALL
                for kind in given
            )
            if not (counts or is_masked(name, frozenset())):
                checked.add(name)


def check(lower: Lower, node: ir.Expr) -> None:
    """Emits the check of a marked computation, before that runs."""
    builder = lower.builder
    function, operands = application(node, lower.fndesc.typemap)
    kind = types.float64 if function in _ROUNDING else types.int64
    x, *rest = (
        lower.context.cast(builder, lower.loadvar(each.name), lower.typeof(each.name), kind)
        for each in operands
    )

    def raise_if(condition: llvm.Value, error: type[Exception], message: str) -> None:
        with cgutils.if_unlikely(builder, condition):
            lower.return_exception(error, (message,), lower.loc)

    if function in _INTRINSICS:
        result = getattr(builder, f"{_INTRINSICS[function]}_with_overflow")(x, *rest)
        overflows = builder.extract_value(result, 1)
    elif function is operator.lshift:
        raise_if(cgutils.is_neg_int(builder, rest[0]), ValueError, "negative shift count")
        is_wide = builder.icmp_unsigned(">", rest[0], I64(63))
        count = builder.select(is_wide, I64(0), rest[0])
        back = builder.select(is_wide, I64(0), builder.ashr(builder.shl(x, count), count))
        overflows = builder.icmp_signed("!=", back, x)
    else:
        double = llvm.DoubleType()
        if function is operator.pow:
            power = builder.module.declare_intrinsic("llvm.pow", [double])
            x = builder.call(power, [builder.sitofp(each, double) for each in (x, *rest)])
        raise_if(
            builder.fcmp_unordered("uno", x, x), ValueError, "cannot convert float NaN to integer"
        )
        overflows = builder.or_(
            builder.fcmp_ordered(">=", x, double(2.0**63)),
            builder.fcmp_ordered("<", x, double(-(2.0**63))),
        )
    raise_if(overflows, OverflowError, _TOO_LARGE)
