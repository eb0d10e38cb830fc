"""Local rewrites that leave fewer, or more fusible, operations. None changes a rounding, except
that sums and products of arrays may be taken in another order or with more precision."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.constants import is_uniform
from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.interpreter import known_value
from minirt.compile.ir.target import target
from minirt.compile.passes import updates

_Replacement: TypeAlias = Sequence[ir.Value] | None

SHORT_AXIS = 4
"""A last axis of at most this length is unrolled, and vectors run along the one before it."""
_MOST_FUSED_PIECES = 8
_FEW_RESULTS = 32
_NEUTRAL = {"add": -0.0, "subtract": 0.0, "multiply": 1.0}
"""The right operand that leaves every number as it is, the sign of a zero included."""


def simplify(b: ir.Builder, op: ir.Op) -> _Replacement:
    maker = op.operands[0].op if op.name in ir.ELEMENTWISE else None
    if maker and maker.name in _AFTER and (found := _AFTER[maker.name](b, op)):
        return found
    return _RULES[op.name](b, op) if op.name in _RULES else None


def made_by(x: ir.Value, name: str) -> ir.Op | None:
    return x.op if x.op is not None and x.op.name == name else None


def _fold(b: ir.Builder, op: ir.Op) -> _Replacement:
    """Arithmetic on constant integers, which may turn out to be lengths. LLVM folds the rest."""
    first = made_by(op.operands[0], "constant")
    if op.result.ndim or first is None:
        return None
    if op.name == "select":
        return [op.operands[1 if first.attrs["value"] else 2]]
    is_exact = op.operands[0].dtype.kind in "iu" and op.result.dtype.kind in "biu"
    number = known_value(op.result, {}, depth=1) if is_exact else None
    return None if number is None else [b.constant(number)]


def _before_broadcast(b: ir.Builder, op: ir.Op) -> _Replacement:
    """Compute once for each element of the small operands, and broadcast the result."""
    makers = [maker for x in op.operands if (maker := made_by(x, "broadcast_in_dim"))]
    if len(makers) < len(op.operands):
        return None
    forms = {(m.operands[0].shape, m.attrs["axes"]) for m in makers if m.operands[0].ndim}
    if len(forms) > 1:
        return None
    shape, axes = forms.pop() if forms else ((), ())
    small = [m.operands[0] for m in makers]
    small = [x if x.ndim else b.broadcast_in_dim(x, shape, ()) for x in small]
    (result,) = b.emit(op.name, small, [ir.Type(op.result.dtype, shape)], op.attrs)
    return [b.broadcast_in_dim(result, op.result.shape, axes)]


def _before_merging(b: ir.Builder, op: ir.Op) -> _Replacement:
    """Two arrays that are interleaved by padding and adding are written in one loop."""
    spread = [inner.operands[0] for x in op.operands if (inner := made_by(x, "reshape"))]
    if len(spread) != 2 or len(op.operands) != 2 or spread[0].shape != spread[1].shape:
        return None
    if not all(made_by(x, "pad") for x in spread):
        return None
    (result,) = b.emit(op.name, spread, [ir.Type(op.result.dtype, spread[0].shape)], op.attrs)
    return [b.reshape(result, op.result.shape)]


def _constant(b: ir.Builder, op: ir.Op) -> _Replacement:
    array = op.attrs["value"]
    if array.ndim == 0 or not is_uniform(array):
        return None
    return [b.full(array.shape, array.reshape(-1)[:1].reshape(()), array.dtype)]


def _broadcast(b: ir.Builder, op: ir.Op) -> _Replacement:
    (x,), axes = op.operands, op.attrs["axes"]
    if inner := made_by(x, "broadcast_in_dim"):
        x, axes = inner.operands[0], [axes[axis] for axis in inner.attrs["axes"]]
    elif x.ndim < op.result.ndim:
        return None
    return [b.broadcast_in_dim(x, op.result.shape, axes)]


def _rearranged(b: ir.Builder, op: ir.Op) -> _Replacement:
    (x,) = op.operands
    if (inner := made_by(x, "broadcast_in_dim")) and inner.operands[0].ndim == 0:
        return [b.broadcast_in_dim(inner.operands[0], op.result.shape, ())]
    if op.result.ndim == 0 and (known := known_value(x, {})) is not None:
        return [b.constant(known.reshape(()))]
    if op.name == "reshape":
        inner = made_by(x, "reshape")
        return [b.reshape(inner.operands[0] if inner else x, op.result.shape)]
    if op.name == "transpose" and (inner := made_by(x, "transpose")):
        first = inner.attrs["permutation"]
        return [b.transpose(inner.operands[0], [first[axis] for axis in op.attrs["permutation"]])]
    if op.name == "slice":
        return [b.slice(x, op.attrs["starts"], op.result.shape, op.attrs["strides"])]
    return None


def _pad(b: ir.Builder, op: ir.Op) -> _Replacement:
    """Padding between the elements becomes that of a new axis, or else a strided store. So `pad`
    itself has only edges."""
    (x, value), interior = op.operands, op.attrs["interior"]
    if not any(interior):
        return None
    lengths = (*x.shape, *op.attrs["low"], *op.attrs["high"])
    if 0 not in x.shape and all(isinstance(n, int) and n >= 0 for n in lengths):
        return [_pad_new_axes(b, op)]
    zeros = (0,) * x.ndim
    spread = b.broadcast_in_dim(value, b.pad(x, value, zeros, zeros, interior).shape, ())
    spread = b.update_slice(spread, x, zeros, [gap + 1 for gap in interior])
    return [b.pad(spread, value, op.attrs["low"], op.attrs["high"])]


def _pad_new_axes(b: ir.Builder, op: ir.Op) -> ir.Value:
    (x, value), axes, merged = op.operands, [], []
    columns: Any = (x.shape, op.attrs["low"], op.attrs["interior"], op.result.shape)
    for n, low, gap, total in zip(*columns, strict=True):
        rows = -(-total // (gap + 1))
        row, column = divmod(low, gap + 1)
        axes += [(n, row, rows - n - row), (1, column, gap - column)][: 1 + bool(gap)]
        merged.append(rows * (gap + 1))
    shape, low, high = zip(*axes, strict=True)
    spread = b.reshape(b.pad(b.reshape(x, shape), value, low, high), merged)
    return b.slice(spread, (0,) * x.ndim, op.result.shape)


def _scatter(b: ir.Builder, op: ir.Op) -> _Replacement:
    """JAX writes `x.at[1:-1].add(y)` as a scatter of one window, at a constant place."""
    (x, indices, update, *more), (body,) = op.operands, op.regions
    name, is_assignment = ir.binary_name(body), body.results == (body.parameters[-1],)
    if more or len(op.attrs["dims"]) < update.ndim or not (name or is_assignment):
        return None
    windows, index = Windows(**op.attrs), known_value(indices, {})
    if index is None or not all(isinstance(n, int) for n in (*x.shape, *update.shape)):
        return None
    given = dict(zip(windows.indexed_axes, index.reshape(-1).tolist(), strict=True))
    spans = {axis: update.shape[dim] for dim, axis in windows.axes.items()}
    starts, sizes = (
        [found.get(a, k) for a in range(x.ndim)] for k, found in enumerate((given, spans))
    )
    if not all(0 <= at <= n - size for at, size, n in zip(starts, sizes, x.shape, strict=True)):
        return [x]
    new = b.reshape(update, sizes)
    return [
        b.update_slice(
            x, b.elementwise(name, b.slice(x, starts, sizes), new) if name else new, starts
        )
    ]


def _update_slice(b: ir.Builder, op: ir.Op) -> _Replacement:
    """`x[1:] += y` adds a padded `y`. Then `x` is read at one index only, and can be fused."""
    (x, update), starts = op.operands, op.attrs["starts"]
    if update.op is None or update.op.name not in _NEUTRAL or ir.kind(x.dtype) not in "iuf":
        return None
    if x.dtype.itemsize == 1 and ir.kind(x.dtype) == "f":  # Not all of these have a zero.
        return None
    old, change = update.op.operands
    if old.op is None or not updates.is_same_window(old.op, op) or not updates.updates_most(op):
        return None
    if x.op is None or not (x.op.name in ir.ELEMENTWISE or x.op.name in ir.VIEWS):
        return None  # It is in memory anyway, where the update costs only what it changes.
    columns = zip(x.shape, starts, change.shape, strict=True)
    high = [b.size_sub(n, b.size_add(start, length)) for n, start, length in columns]
    padded = b.pad(change, b.constant(_NEUTRAL[update.op.name], x.dtype), starts, high)
    return [b.elementwise(update.op.name, x, padded)]


def _concatenate(b: ir.Builder, op: ir.Op) -> _Replacement:
    """Choosing among many pieces for each element costs more than a loop for each piece."""
    axis, order, count = op.attrs["axis"], list(range(op.result.ndim)), len(op.operands)
    is_large = costs.static_size(op.result.shape) * op.result.dtype.itemsize > target().l1_bytes
    if is_large and op.result.shape[axis:] == (count,) and count > SHORT_AXIS:
        order, axis = [axis, *order[:-1]], 0  # Columns are written as rows, and then turned over.
    elif count <= _MOST_FUSED_PIECES:
        return None
    result = b.full([op.result.shape[k] for k in order], 0, op.result.dtype)
    starts: list[ir.Length] = [0] * result.ndim
    for x in (b.transpose(piece, order) for piece in op.operands):
        result = b.update_slice(result, x, starts)
        starts[axis] = b.size_add(starts[axis], x.shape[axis])
    return [b.transpose(result, map(order.index, range(result.ndim)))]


def _reduce(b: ir.Builder, op: ir.Op) -> _Replacement:
    count, name = len(op.results), ir.binary_name(op.regions[0])
    axes = op.attrs["axes"]
    if axes and name and all(op.operands[0].shape[axis] == 1 for axis in axes):
        return [b.elementwise(name, op.operands[1], b.reshape(op.operands[0], op.result.shape))]
    inner = made_by(op.operands[0], "reshape")
    if inner and name and op.result.ndim == 0 and (whole := inner.operands[0]).ndim:
        return b.reduce([whole], op.operands[1:], range(whole.ndim), name)
    if not axes and name:
        return [b.elementwise(name, *reversed(op.operands))]
    if not axes:
        operands = [b.reshape(x, (1, *x.shape)) for x in op.operands[:count]]
        types = [result.type for result in op.results]
        return b.emit(
            "reduce", [*operands, *op.operands[count:]], types, {"axes": (0,)}, op.regions
        )
    return None


def _dot(b: ir.Builder, op: ir.Op) -> _Replacement:
    operands, contracting, batch = list(op.operands), [], []
    free: list[list[int]] = []
    for side, x in enumerate(op.operands):
        summed, shared = op.attrs["contracting"][side], op.attrs["batch"][side]
        rest = [axis for axis in range(x.ndim) if axis not in (*summed, *shared)]
        order = inner.attrs["permutation"] if (inner := made_by(x, "transpose")) else None
        if inner and order and (moved := [order[axis] for axis in rest]) == sorted(moved):
            operands[side], rest = inner.operands[0], moved
            summed, shared = ([order[axis] for axis in axes] for axes in (summed, shared))
        contracting.append(summed)
        batch.append(shared)
        free.append(rest)
    is_vector = [all(x.shape[a] == 1 for a in axes) for x, axes in zip(operands, free, strict=True)]
    terms = costs.static_size(operands[0].shape[axis] for axis in contracting[0])
    results = costs.static_size(op.result.shape[len(batch[0]) :])
    is_along_rows = all(x.ndim - 1 in axes for x, axes in zip(operands, contracting, strict=True))
    # For a few results, vectors are better spent on the terms. Complex numbers would go to BLAS.
    has_few_results = is_along_rows and results <= _FEW_RESULTS < terms
    if any(is_vector) or has_few_results or terms <= (4 if op.result.dtype.kind == "c" else 1):
        return [_dot_as_loops(b, op.result, operands, contracting, batch, free)]
    return [b.dot_general(operands[0], operands[1], (*contracting,), (*batch,))]


def _dot_as_loops(
    b: ir.Builder,
    result: ir.Value,
    operands: Sequence[ir.Value],
    contracting: Sequence[Sequence[int]],
    batch: Sequence[Sequence[int]],
    free: Sequence[Sequence[int]],
) -> ir.Value:
    """A product in which no element is used often is bound by memory, so it is best fused."""
    dtype = result.dtype
    wide = ir.widened(dtype)
    # A label is the axis of the result, or a negative number for one that is summed.
    labels, first_free = [], len(batch[0])
    for side, x in enumerate(operands):
        label = {axis: -1 - k for k, axis in enumerate(contracting[side])}
        label |= {axis: k for k, axis in enumerate(batch[side])}
        label |= {axis: first_free + k for k, axis in enumerate(free[side])}
        labels.append([label[axis] for axis in range(x.ndim)])
        first_free += len(free[side])
    # The loops follow the matrix's own order.
    major = int(all(operands[0].shape[axis] == 1 for axis in free[0]))
    lengths = {
        label: n
        for side in (major, 1 - major)
        for label, n in zip(labels[side], operands[side].shape, strict=True)
    }
    space = list(lengths)
    factors = [
        b.broadcast_in_dim(b.convert(x, wide), lengths.values(), map(space.index, own))
        for x, own in zip(operands, labels, strict=True)
    ]
    total = b.elementwise("multiply", *factors)
    if summed := [axis for axis, label in enumerate(space) if label < 0]:
        (total,) = b.reduce([total], [b.constant(0, wide)], summed, "add")
    kept = [label for label in space if label >= 0]
    return b.convert(b.transpose(total, map(kept.index, range(len(kept)))), dtype)


def _collective(b: ir.Builder, op: ir.Op) -> _Replacement:
    is_alone = all(len(group) == 1 for group in op.attrs["groups"])
    return op.operands[: len(op.results)] if is_alone else None


_AFTER = {"constant": _fold, "broadcast_in_dim": _before_broadcast, "reshape": _before_merging}
"""Rules for an elementwise operation, by what makes its first operand."""
_RULES: dict[str, Callable[[ir.Builder, ir.Op], _Replacement]] = {
    **dict.fromkeys(("reshape", "transpose", "slice", "reverse"), _rearranged),
    **dict.fromkeys(ir.COLLECTIVES - {"collective_permute"}, _collective),
    "add": updates.add_in_place,
    "select": updates.select_in_place,
    "constant": _constant,
    "broadcast_in_dim": _broadcast,
    "pad": _pad,
    "scatter": _scatter,
    "update_slice": _update_slice,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "dot_general": _dot,
}
