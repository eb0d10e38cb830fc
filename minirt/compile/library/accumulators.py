"""Folds get the wide running totals that `ir.widened_op` asks for."""

from collections.abc import Sequence

from minirt.compile import ir


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    """The wide operation between two conversions, which fuse with their neighbours."""
    wide = ir.widened_op(op)
    if wide is None:
        return None
    pairs = zip(op.operands, wide.operands, strict=True)
    operands = [b.convert(x, y.dtype) for x, y in pairs]
    totals = b.emit(op.name, operands, [x.type for x in wide.results], op.attrs, wide.regions)
    return [b.convert(x, y.dtype) for x, y in zip(totals, op.results, strict=True)]
