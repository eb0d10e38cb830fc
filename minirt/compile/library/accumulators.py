"""Folds get the wide running totals that `ir.widened_op` asks for."""

from collections.abc import Callable, Sequence

from minirt.compile import ir


def _as_it_is(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    return b.emit(op.name, op.operands, [x.type for x in op.results], op.attrs, op.regions)


def expand(
    b: ir.Builder, op: ir.Op, build: Callable[[ir.Builder, ir.Op], Sequence[ir.Value]] = _as_it_is
) -> Sequence[ir.Value] | None:
    """The wide operation between two conversions, which fuse with their neighbours."""
    wide = ir.widened_op(op)
    if wide is None:
        return None
    pairs = zip(op.operands, wide.operands, strict=True)
    wide.operands = tuple(b.convert(x, y.dtype) for x, y in pairs)
    return [b.convert(x, y.dtype) for x, y in zip(build(b, wide), op.results, strict=True)]
