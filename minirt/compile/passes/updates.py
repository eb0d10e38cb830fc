"""Updates of a part of an array, which should cost what they change and not the whole."""

import bisect
import functools
from collections.abc import Callable, Sequence

from minirt.compile import ir
from minirt.compile.ir.costs import static_size
from minirt.compile.ir.index_maps import Windows
from minirt.compile.passes.code_motion import control_regions

_FURTHEST_SEARCH = 200
_IMMOVABLE = frozenset({"update_slice", "scatter", *ir.CONTROL, *ir.COLLECTIVES})


def updates_most(op: ir.Op) -> bool:
    """Whether an `update_slice` is dense, and not known to be small."""
    return _covers_most(op.operands[0].shape, op.operands[1].shape, op.attrs["strides"])


def _covers_most(whole: ir.Shape, parts: ir.Shape, strides: ir.Shape) -> bool:
    for n, part, stride in zip(whole, parts, strides, strict=True):
        is_small = isinstance(part, int) and (2 * part <= n if isinstance(n, int) else part < 8)
        if stride != 1 or (is_small and part != n):
            return False
    return True


def is_same_window(part: ir.Op, update: ir.Op) -> bool:
    """Whether `part` is a slice of just the elements that `update` replaces."""
    is_of_target = part.name == "slice" and part.operands[0] is update.operands[0]
    return is_of_target and part.attrs == update.attrs


def source_of(x: ir.Value) -> ir.Value:
    """The array of which `x` is a view, or `x` itself."""
    while x.op is not None and x.op.name in ir.VIEWS and x.op.operands and x.op.operands[0].ndim:
        x = x.op.operands[0]
    return x


def number_in(x: ir.Value) -> complex | None:
    """Of a scalar constant, or of an array that is filled with one."""
    op = x.op.operands[0].op if x.op and x.op.name == "broadcast_in_dim" else x.op
    is_number = op is not None and op.name == "constant" and op.result.ndim == 0
    return op.attrs["value"].item() if op and is_number else None


def _is_zero(x: ir.Value) -> bool:
    return number_in(x) == 0


def _is_crowded(scatter: ir.Op) -> bool:
    """Whether it has so many updates, as in a histogram, that a pass over the whole costs less."""
    return 4 * static_size(scatter.operands[-1].shape, 1) >= static_size(scatter.result.shape)


def _add_scattered(b: ir.Builder, op: ir.Op, total: ir.Value) -> ir.Value:
    """Updates that meet are summed first: one by one, a large total could round them all away.
    Meanwhile the elements that they reach are set aside, and the sums take their places."""
    (_, indices, updates), windows = op.operands, Windows(**op.attrs)

    def scatter(x: ir.Value, new: ir.Value, body: ir.Region) -> ir.Value:
        return b.emit("scatter", [x, indices, new], [x.type], op.attrs, [body])[0]

    counts = (n for d, n in enumerate(updates.shape) if d not in windows.axes | windows.batching)
    if ir.kind(total.dtype) in "biu" or all(n == 1 for n in counts):
        return scatter(total, updates, op.regions[0])
    replace = b.region([ir.Type(total.dtype)] * 2, lambda _, new: new, isolated=True)
    old = b.gather(total, indices, updates.shape, windows)
    cleared = scatter(total, b.full(updates.shape, 0, total.dtype), replace)
    sums = scatter(cleared, updates, op.regions[0])
    new = b.elementwise("add", old, b.gather(sums, indices, updates.shape, windows))
    return scatter(sums, new, replace)


_Addition = Callable[[ir.Value], ir.Value]


def _as_addition(b: ir.Builder, x: ir.Value, depth: int = 0) -> _Addition | None:
    """If `x` is zero but for a few elements: what adds those to another array."""
    op = x.op
    if _is_zero(x):
        return lambda total: total
    if op is None or depth > 16:
        return None
    if op.name == "reshape" and (inner := _as_addition(b, op.operands[0], depth + 1)):
        return lambda total: b.reshape(inner(b.reshape(total, op.operands[0].shape)), x.shape)
    if op.name == "scatter" and ir.binary_name(op.regions[0]) == "add" and not _is_crowded(op):
        if before := _as_addition(b, op.operands[0], depth + 1):
            return lambda total: _add_scattered(b, op, before(total))
    elif op.name == "update_slice" and _is_zero(op.operands[0]) and not updates_most(op):
        return functools.partial(
            _add_at, b, op.operands[1], op.attrs["starts"], op.attrs["strides"]
        )
    elif op.name == "pad" and _is_zero(op.operands[1]):
        ones, edges = (1,) * x.ndim, (*op.attrs["low"], *op.attrs["high"])
        is_inside = all(isinstance(n, int) and n >= 0 for n in edges)
        if is_inside and not _covers_most(x.shape, op.operands[0].shape, ones):
            return functools.partial(_add_at, b, op.operands[0], op.attrs["low"], ones)
    return None


def _add_at(
    b: ir.Builder, part: ir.Value, starts: ir.Shape, strides: ir.Shape, total: ir.Value
) -> ir.Value:
    old = b.slice(total, starts, part.shape, strides)
    return b.update_slice(total, b.elementwise("add", old, part), starts, strides)


def _terms(x: ir.Value, depth: int = 0) -> list[ir.Value]:
    if x.op is None or x.op.name != "add" or depth > 8:
        return [x]
    return [term for operand in x.op.operands for term in _terms(operand, depth + 1)]


def add_in_place(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    """The gradient of a lookup is an update of zeros, which a loop adds to its total. Adding the
    few elements themselves differs only in the order of that sum, and in leaving a -0 as it is."""
    if not b.is_in_region or op.result.ndim == 0:
        return None
    for total, change in (op.operands, op.operands[::-1]):
        if _is_state(total):
            additions = [each for x in _terms(change) if (each := _as_addition(b, x))]
            if len(additions) == len(_terms(change)) and not _is_zero(change):
                return [functools.reduce(lambda x, add: add(x), additions, total)]
    return None


def _is_state(x: ir.Value) -> bool:
    """Whether it is a parameter, perhaps with updates."""
    for _ in range(_FURTHEST_SEARCH):
        if x.op is None or x.op.name not in ("update_slice", "scatter", "reshape"):
            break
        x = x.op.operands[0]
    return x.op is None


def select_in_place(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    """A choice between an array and a small update of it is a choice of what to write."""
    chosen, *sides = op.operands
    if chosen.op is None or chosen.op.name != "broadcast_in_dim":
        return None
    for side, x in enumerate(sides):
        update, old = x.op, sides[1 - side]
        if update and update.name == "update_slice" and update.operands[0] is old:
            (condition,), new = chosen.op.operands, update.operands[1]
            if condition.ndim == 0 and not updates_most(update):
                starts, strides = update.attrs["starts"], update.attrs["strides"]
                kept = b.slice(old, starts, new.shape, strides)
                new = b.select(condition, *((kept, new) if side else (new, kept)))
                return [b.update_slice(old, new, starts, strides)]
    return None


def read_before_updating(function: ir.Function) -> None:
    """Move what reads an array's old elements to before its update, which then needs no copy."""
    for region in control_regions(function):
        if any(op.name in ("update_slice", "scatter") for op in region.ops):
            region.ops = _reads_first(region.ops)


def _reads_first(ops: list[ir.Op]) -> list[ir.Op]:
    number = {op: k for k, op in enumerate(ops)}
    readers: dict[ir.Value, list[ir.Op]] = {}
    for op in ops:
        for x in op.operands:
            readers.setdefault(source_of(x), []).append(op)
    ordered: dict[ir.Op, None] = {}
    # Nothing moves past an effect, as a check may be what makes a later read safe.
    effects = [*(number[op] for op in ops if op.has_effect), len(ops)]

    def needed_for(reader: ir.Op, limit: int) -> list[ir.Op]:
        """The reader and what it still waits for, or nothing if those cannot go first."""
        found, pending = {reader}, [reader]
        while pending:
            op = pending.pop()
            if op.name in _IMMOVABLE or number[op] >= limit or len(found) > _FURTHEST_SEARCH:
                return []
            fresh = {x.op for x in op.inputs() if x.op in number and x.op not in ordered} - found
            found |= fresh
            pending += fresh
        return sorted(found, key=number.__getitem__)

    for op in ops:
        if op.name in ("update_slice", "scatter"):
            limit = effects[bisect.bisect(effects, number[op])]
            for reader in readers.pop(source_of(op.operands[0]), ()):
                if number[reader] > number[op] and reader not in ordered:
                    ordered.update(dict.fromkeys(needed_for(reader, limit)))
        ordered[op] = None
    return list(ordered)
