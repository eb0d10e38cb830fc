"""The long real functions as calls of code that all programs share. Their bits are the same.

A call costs a few cycles more than a copy of the function, and takes no time to compile.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.target import target
from minirt.compile.llvm import conversions, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I64, Register
from minirt.compile.llvm.shared_code import shared_function

_REGISTER = llvm.VectorType(I64, target().lanes(8))


def is_callable(op: ir.Op) -> bool:
    is_real = ir.kind(op.operands[0].dtype) == "f"
    return is_real and op.name != "rsqrt" and costs.is_transcendental(op)


def compute(e: Emitter, op: ir.Op, operands: Sequence[Register]) -> Register:
    """As `e.compute`. Each call takes one register of every operand."""
    if not is_callable(op):
        return e.compute(op, operands)
    builder, dtype = e.builder, ir.widened(op.result.dtype)
    width, lanes = max(map(registers.width_of, operands)), target().lanes(dtype.itemsize)
    vectors = [registers.splat(builder, x, max(width, 2)) for x in operands]
    symbol, kind = (
        _function(op.name, dtype.name, len(operands)),
        llvm.VectorType(registers.register_type(dtype), lanes),
    )
    parts = []
    for start in range(0, width, lanes):
        chosen = [(start + lane) % width for lane in range(lanes)]
        arguments = [
            builder.bitcast(registers.shuffle(builder, x, chosen), _REGISTER) for x in vectors
        ]
        parts.append(
            builder.bitcast(e.call(symbol, _REGISTER, [arguments[0], arguments[-1]]), kind)
        )
    result = registers.shuffle(builder, registers.joined(builder, parts), range(width))
    return conversions.rounded(builder, result, op.result.dtype)


@shared_function(_REGISTER, _REGISTER, _REGISTER)
def _function(e: Emitter, name: str, dtype_name: str, count: str) -> None:
    dtype, builder = np.dtype(dtype_name), e.builder
    kind = llvm.VectorType(registers.register_type(dtype), target().lanes(dtype.itemsize))
    operands = [builder.bitcast(x, kind) for x in builder.function.args[: int(count)]]
    builder.ret(builder.bitcast(e.elementwise(name, dtype, *operands), _REGISTER))
