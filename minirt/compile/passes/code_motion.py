"""Passes that delete and reorder operations in place: dead code, loop invariants, collectives."""

import collections
from collections.abc import Hashable, Iterator

from minirt.compile import ir
from minirt.core.dtypes import KERNEL_DTYPES


def control_regions(region: ir.Region) -> Iterator[ir.Region]:
    """The regions of control flow, innermost first."""
    for op in region.ops:
        for inner in op.regions if op.name in ir.CONTROL else ():
            yield from control_regions(inner)
    yield region


def users_of(function: ir.Function) -> dict[ir.Value, set[ir.Op | None]]:
    """None stands for a region that returns the value."""
    users: dict[ir.Value, set[ir.Op | None]] = collections.defaultdict(set)
    for op in function.walk():
        for x in op.operands:
            users[x].add(op)
    for region in control_regions(function):
        for x in region.results:
            users[x].add(None)
    return users


def remove_dead_code(region: ir.Region) -> None:
    live = {*region.results, *(n for parameter in region.parameters for n in parameter.shape)}
    kept = []
    for op in reversed(region.ops):
        if not live.isdisjoint(op.results) or op.has_effect:
            for inner in op.regions:
                remove_dead_code(inner)
            live.update(op.inputs())
            kept.append(op)
    region.ops = kept[::-1]


def capture_constant_state(function: ir.Function) -> None:
    """Loop state that the body returns unchanged is replaced by its initial value, so that it is
    not copied and what depends on it can be hoisted. Only a rewrite may follow this pass: it
    removes the identities that are left in the state's place."""
    for region in control_regions(function):
        ops = []
        for op in region.ops:
            ops.append(op)
            if op.name == "while":
                ops += _drop_constant_state(op)
        region.ops = ops


def _drop_constant_state(op: ir.Op) -> list[ir.Op]:
    body, inits, results = op.regions[1], op.operands, op.results
    changing = [i for i, x in enumerate(body.parameters) if body.results[i] is not x]
    constant = [i for i in range(len(inits)) if i not in changing]
    for region in op.regions:
        region.ops[:0] = (_identity(inits[i], region.parameters[i]) for i in constant)
        region.parameters = [region.parameters[i] for i in changing]
    body.results = tuple(body.results[i] for i in changing)
    op.operands, op.results = (tuple(values[i] for i in changing) for values in (inits, results))
    return [_identity(inits[i], results[i]) for i in constant]


def _identity(source: ir.Value, target: ir.Value) -> ir.Op:
    attrs = {"axes": tuple(range(source.ndim))}
    target.op = ir.Op("broadcast_in_dim", (source,), attrs, (), (target,))
    return target.op


def hoist_invariants(function: ir.Function) -> None:
    """Move what is the same in every pass of a loop to before the loop."""
    for region in control_regions(function):
        ops = []
        for op in region.ops:
            for inner in op.regions if op.name == "while" else ():
                ops += _take_invariants(inner)
            ops.append(op)
        region.ops = ops


def _take_invariants(region: ir.Region) -> list[ir.Op]:
    varying, invariant, kept = set(region.parameters), [], []
    is_guarded = False  # A check may be what makes a later operation safe.
    for op in region.ops:
        is_guarded = is_guarded or op.has_effect
        stays = is_guarded or op.name in ir.COLLECTIVES or op.name in ir.CONTROL
        if stays or not varying.isdisjoint(op.inputs()):
            varying.update(op.results)
            kept.append(op)
        else:
            invariant.append(op)
    region.ops = kept
    return invariant


def builtin_reduction(op: ir.Op) -> str | None:
    """The runtime's name for the body of a collective, if it has its own code for that."""
    dtype, name = op.operands[0].dtype, ir.binary_name(op.regions[0])
    if dtype == ir.BOOL:
        return {"or": "max", "maximum": "max", "and": "min", "minimum": "min"}.get(name or "")
    if dtype not in KERNEL_DTYPES or (dtype.kind == "c" and name in ("maximum", "minimum")):
        return None
    return {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}.get(name or "")


def combine_collectives(function: ir.Function) -> None:
    """Delay all-reduces and permutes until nothing else can run, and let those with the same
    partners share one rendezvous. The first operand's body stands for those of the others."""
    for region in control_regions(function):
        if any(op.name in ir.COLLECTIVES for op in region.ops):
            region.ops = _in_rounds(region.ops)


def _partners(op: ir.Op) -> Hashable | None:
    """Equal for collectives that can share a rendezvous, and None for any other operation."""
    if op.name == "collective_permute":
        return op.attrs["pairs"]
    if op.name == "all_reduce" and (name := builtin_reduction(op)):
        return name, op.attrs["groups"]
    return None


def _in_rounds(ops: list[ir.Op]) -> list[ir.Op]:
    """A round has what needs only the collectives of earlier ones, and then its own."""
    local: dict[int, list[ir.Op]] = collections.defaultdict(list)
    delayed: dict[int, dict[Hashable, ir.Op]] = collections.defaultdict(dict)
    ready: dict[ir.Value, int] = {}
    first = last = 0
    for op in ops:
        first = last if op.has_effect else first  # Nothing passes an effect.
        number = max([first, *(ready.get(x, 0) for x in op.inputs())])
        if (partners := _partners(op)) is None:
            local[number].append(op)
        else:
            leader = delayed[number].setdefault(partners, op)
            if leader is not op:
                for result in op.results:
                    result.op = leader
                leader.operands += op.operands
                leader.results += op.results
            number += 1
        ready.update(dict.fromkeys(op.results, number))
        last = max(last, number)
    return [op for k in range(last + 1) for op in (*local[k], *delayed[k].values())]
