"""Passes that remove transposes, or add small ones, so that long loops read in order."""

from minirt.compile import ir
from minirt.compile.passes.code_motion import control_regions, users_of
from minirt.compile.passes.fills import is_fill
from minirt.compile.passes.simplify import SHORT_AXIS, made_by

LONG_AXIS = 16
_LONGEST_FOLDED_AXIS = 32


def swap_transposed_products(function: ir.Function) -> None:
    """`(a @ b).T`, as in the gradient of a layer's weights, is `b.T @ a.T` with no copy."""
    users = users_of(function)
    for op in function.walk():
        dot = made_by(op.operands[0], "dot_general") if op.name == "transpose" else None
        if dot is None or len(users[dot.result]) > 1:
            continue
        stack, rank = len(dot.attrs["batch"][0]), op.result.ndim
        split = dot.operands[0].ndim - len(dot.attrs["contracting"][0])
        if op.attrs["permutation"] == (*range(stack), *range(split, rank), *range(stack, split)):
            dot.operands = dot.operands[::-1]
            dot.attrs = {name: sides[::-1] for name, sides in dot.attrs.items()}
            dot.result.shape = op.result.shape
            op.name, op.attrs = "reshape", {}


def has_short_rows(shape: ir.Shape, longest: int = SHORT_AXIS) -> bool:
    """Whether it ends in many rows of a few elements, such as points in space."""
    *_, n, k = (1, 1, *shape)
    return isinstance(k, int) and 1 < k <= longest and (not isinstance(n, int) or n >= LONG_AXIS)


def transpose_points(function: ir.Function) -> None:
    """In `x[:, None] - y[None]` of points, every row reads all of `y`. With its coordinates in
    front, vectors can run along the points."""
    users = users_of(function)

    def is_only_folded(x: ir.Value) -> bool:
        while len(users[x]) == 1 and (op := next(iter(users[x]))):
            if op.name == "reduce":
                return op.attrs["axes"] == (x.ndim - 1,)
            if op.name not in ir.ELEMENTWISE or any(
                y is not x and not is_fill(y) for y in op.operands
            ):
                break
            x = op.result
        return False

    for region in control_regions(function):
        ops: list[ir.Op] = []
        for op in region.ops:
            shape = op.results[0].shape if op.name in ir.ELEMENTWISE else ()
            is_pairwise = len(shape) > 2 and all(
                made_by(x, "broadcast_in_dim") for x in op.operands
            )
            if (
                is_pairwise
                and has_short_rows(shape, _LONGEST_FOLDED_AXIS)
                and (has_short_rows(shape) or is_only_folded(op.result))
            ):
                op.operands = tuple(_coordinates_first(x, ops) for x in op.operands)
            ops.append(op)
        region.ops = ops


def _coordinates_first(x: ir.Value, ops: list[ir.Op]) -> ir.Value:
    assert x.op is not None
    (points,), axes, rank = x.op.operands, x.op.attrs["axes"], x.ndim
    if axes[-2:] != (rank - 2, rank - 1) or points.shape[-2:] != x.shape[-2:]:
        return x
    order, location = (*range(points.ndim - 2), points.ndim - 1, points.ndim - 2), x.op.location

    def add(name: str, operand: ir.Value, shape: ir.Shape, **attrs: object) -> ir.Value:
        ops.append(op := ir.Op(name, (operand,), attrs, location=location))
        op.results = (ir.Value(x.dtype, shape, op),)
        return op.result

    turned = add("transpose", points, tuple(points.shape[a] for a in order), permutation=order)
    return add("broadcast_in_dim", turned, x.shape, axes=tuple(axes[a] for a in order))
